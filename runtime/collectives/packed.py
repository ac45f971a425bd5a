"""Weights whose tensor subclass packs them for the gather: FSDP2's extension protocol.

`fsdp_pre_all_gather` gives the tensors that travel, and `fsdp_post_all_gather` makes the
unsharded weight of them. Modules compute on that as a plain tensor, like on any other weight.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardpass.errors import ShardpassError
from shardpass.runtime.shards import Shard
from shardpass.runtime.transport.buffers import Arena

from .gather_reduce import Gather
from .link import Link


class Float8Format(Protocol):
    """A tensor subclass that travels in one byte, with a scale that all ranks share."""

    def is_weight(self, tensor: Tensor) -> bool: ...

    def set_scales(self, link: Link, weights: Sequence[Any], timeout: float) -> None: ...

    def widen(self, gathered: Any) -> Tensor: ...


FLOAT8_FORMATS: list[Float8Format] = []


def float8_format_of(tensor: Tensor) -> Float8Format | None:
    return next((each for each in FLOAT8_FORMATS if each.is_weight(tensor)), None)


def pack(local: Any, shard: Shard) -> tuple[Sequence[Tensor], Any]:
    """Call `fsdp_pre_all_gather` in whichever of its two signatures the subclass has."""
    param: Any = shard.param
    mesh = param.device_mesh
    if mesh.ndim > 1 and mesh.mesh_dim_names:
        mesh = mesh[mesh.mesh_dim_names[-1]]
    if len(inspect.signature(local.fsdp_pre_all_gather).parameters) == 1:
        return local.fsdp_pre_all_gather(mesh)
    module = shard.holder() if shard.holder else None
    return local.fsdp_pre_all_gather(mesh, param.shape, param.stride(), module, shard.precision)


@dataclass
class _PackedShard:
    shard: Shard
    local: Any
    shapes: list[torch.Size]
    metadata: Any

    def unpack(self, tables: Sequence[Tensor]) -> Tensor:
        outputs = tuple(t.view(-1, *s[1:]) for t, s in zip(tables, self.shapes, strict=True))
        full, _ = self.local.fsdp_post_all_gather(outputs, self.metadata, self.shard.dtype)
        if float8 := float8_format_of(self.local):
            full = float8.widen(full)
        if type(full) is not Tensor:
            raise ShardpassError(
                f"fsdp_post_all_gather of parameter {self.shard.name!r} returned a "
                f"{type(full).__name__}. Return a plain tensor, or pass the parameter in ignore=."
            )
        return self.shard.unsharded_in(full.reshape(-1))


class PackedGather(Gather):
    """A gather of a unit that has such weights, and maybe plain ones too."""

    @torch.no_grad()
    def __init__(
        self,
        link: Link,
        unit: str,
        shards: Sequence[Shard],
        cast_to: torch.dtype | None,
        timeout: float,
    ) -> None:
        packed = [shard for shard in shards if shard.is_packed]
        self._packed: list[_PackedShard] = []
        rows: list[Tensor] = []
        # Here, or compute would wait for the scales, and so for every collective ahead of them.
        with link.streams.communicating():
            padded = [_padded(shard, link.pool.device) for shard in packed]
            for float8 in FLOAT8_FORMATS:
                if scaled := list(filter(float8.is_weight, padded)):
                    float8.set_scales(link, scaled, timeout)
            for shard, local in zip(packed, padded, strict=True):
                tensors, metadata = pack(local, shard)
                self._packed.append(
                    _PackedShard(shard, local, [t.shape for t in tensors], metadata)
                )
                rows += tensors

        super().__init__(link, unit, [shard for shard in shards if not shard.is_packed], cast_to)
        self._is_offloaded |= any(shard.local.device != link.pool.device for shard in packed)
        self._wire = Arena(link.pool, [(link.size * row.numel(), row.dtype) for row in rows])
        tables = [piece.view(link.size, -1) for piece in self._wire.pieces]
        with link.streams.communicating() as self._packed_done:
            for table, row in zip(tables, rows, strict=True):
                table[link.rank].copy_(row.reshape(-1))
            self._finish_packed = link.transport.all_gather(tables)
        link.bytes_gathered += sum(table[1:].nbytes for table in tables)
        self._unpacked = Arena(link.pool, [(shard.numel, shard.dtype) for shard in packed])
        for shard, piece in zip(packed, self._unpacked.pieces, strict=True):
            self.unsharded[shard.name] = shard.unsharded_in(piece)

    @torch.no_grad()
    def wait(self, timeout: float) -> None:
        super().wait(timeout)
        if not self._packed:
            return
        self._finish_packed(timeout)
        self._link.streams.compute_after(self._packed_done)
        pending, self._packed = self._packed, []
        tables = iter(self._wire.pieces)
        try:
            for each in pending:
                full = each.unpack([next(tables) for _ in each.shapes])
                self.unsharded[each.shard.name].copy_(full)
        finally:
            self._link.streams.after_compute()  # it made the scales, and gets their memory back
            self._wire.release()

    def release(self) -> None:
        super().release()
        self._unpacked.release()


def _padded(shard: Shard, device: torch.device) -> Any:
    """The shard on the device, still of its subclass, and with as many rows as on every rank."""
    if "fsdp_pre_all_gather" in vars(shard.local):
        raise ShardpassError(
            f"fsdp_pre_all_gather was set on the shard of parameter {shard.name!r}, and its padded "
            "copies would lack it. Define it in a wrapper subclass, before shard_compile."
        )
    local = shard.local.detach()
    # Without the float8 all-gather, too, the cast comes before the scaling.
    dtype = shard.dtype if float8_format_of(local) else local.dtype
    if (local.device, local.dtype) != (device, dtype):
        # Below autograd, where eager code fetches weights, `to` would lose the subclass.
        local = torch.ops.aten._to_copy(local, dtype=dtype, device=device, non_blocking=True)
    rows = shard.padded_shape[0]
    if local.shape[0] == rows:
        return local
    padded = local.new_zeros((rows, *local.shape[1:]))
    padded[: local.shape[0]].copy_(local)
    return padded
