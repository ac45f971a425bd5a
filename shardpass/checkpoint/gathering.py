"""Unsharded tensors from shards of any placement, on the host."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.compat import dtensor_like, dtensor_with
from shardpass.execution.model import sharded_models_in, state_of
from shardpass.runtime.collectives.gather_reduce import Gather
from shardpass.runtime.consensus.agreement import COPY, Request
from shardpass.runtime.shards import Shard
from shardpass.sharding.boxes import local_part
from shardpass.sharding.mesh import device_of
from shardpass.sharding.quantized import assemble_in
from shardpass.torch_patches.lone_reads import fetched, is_alone_with

from .coordinator import operation
from .division import divide
from .meta import refuse_meta
from .names import plain_name
from .shares import part_of


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's state as plain CPU tensors on the first rank, and `{}` on the others.

    A rank that calls this alone gets the state too. The tensors are copies; tied weights share one.
    """
    state_of(model, "full_state_dict")
    entries = model.state_dict(keep_vars=True)
    if is_alone_with("full_state_dict", entries.values()):
        return fetched_state(model, entries)
    return gathered_state(model) or {}


def fetched_state(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, Any]:
    """For a rank that has found itself alone. Nothing passes through its device."""
    refuse_meta(entries)
    with torch.no_grad():
        unsharded = {
            key: fetched(value, "cpu") if isinstance(value, DTensor) else _on_the_host(value)
            for key, value in {id(value): value for value in entries.values()}.items()
        }
    return _as_state(model, entries, unsharded)


def gathered_state(
    model: nn.Module, kept: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """Every rank calls this, and only the first gets the state, or the part of it in `kept`."""
    with operation(model, "full_state_dict") as coordinator:
        entries = model.state_dict(keep_vars=True) if kept is None else kept
        refuse_meta(entries)
        sharded = {name: value for name, value in entries.items() if isinstance(value, DTensor)}
        # Whatever can fail comes before the rounds, after which the ranks count on each other.
        values = {id(value): value for value in entries.values()}
        unsharded = {k: _on_the_host(v) for k, v in values.items()} if coordinator.is_leader else {}
        divide(coordinator, [part_of((name,), value) for name, value in sharded.items()])
        for tensor, full in Gatherer(model).unsharded({v: local_part(v) for v in sharded.values()}):
            if coordinator.is_leader:
                unsharded[id(tensor)].copy_(full)
    return _as_state(model, entries, unsharded) if coordinator.is_leader else None


def _as_state(model: nn.Module, entries: Any, unsharded: Mapping[int, Any]) -> dict[str, Any]:
    state = {name: unsharded[id(value)] for name, value in entries.items()}
    assemble_in(state, model)
    return {plain_name(name): value for name, value in state.items()}


def _on_the_host(value: Any) -> Any:
    """For a DTensor, only the memory."""
    if isinstance(value, DTensor):
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


class Gatherer:
    """Gathers a unit at a time, as training does. All ranks must ask for the same tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._shards = {
            id(shard.param): (state.engine.group, shard)
            for state in sharded_models_in(model)
            for shard in state.engine.shards.values()
        }

    def unsharded(self, parts: Mapping[Any, Tensor]) -> Iterator[tuple[DTensor, Tensor]]:
        """For DTensors and local values to put in them. A result is valid until the next."""
        units: dict[Any, list[DTensor]] = {}
        for tensor, part in parts.items():
            if id(tensor) in self._shards:
                group, shard = self._shards[id(tensor)]
                units.setdefault((group, shard.unit), []).append(tensor)
            else:
                moved = part.to(device_of(tensor.device_mesh))
                yield tensor, dtensor_like(moved, tensor).full_tensor()
        for (group, unit), tensors in units.items():
            shards = [
                self._stored(tensor, parts[tensor], str(n)) for n, tensor in enumerate(tensors)
            ]
            with group.awaiting(Request(COPY, unit=unit)) as timeout:
                gather = Gather(group.link, unit, shards)
                gather.wait(timeout)
            try:
                for tensor, shard in zip(tensors, shards, strict=True):
                    full = gather.unsharded[shard.name]
                    spec = shard.split_spec
                    yield tensor, dtensor_with(full, spec).full_tensor() if spec else full
            finally:
                gather.release()

    def _stored(self, tensor: DTensor, part: Tensor, name: str) -> Shard:
        shard = self._shards[id(tensor)][1].as_stored().with_all_experts()
        return replace(shard.with_values(dtensor_like(part, tensor)), name=name)
