"""What each rank has to save."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import Box, local_box, local_part

from .meta import refuse_meta
from .names import parameters_by_name, plain_name
from .nested import take_apart
from .objects import has_dtensor, to_bytes
from .optimizers import Optimizers, state_by_name
from .stored import host_copy
from .tree import EXTRA, LIKE, MODEL, OPTIMIZER, SHARDED, UNNAMED, KeyPath, flatten, key_of


class Part(NamedTuple):
    """What this rank holds of one value."""

    path: KeyPath
    value: Tensor | bytes
    shape: tuple[int, ...]
    box: Box
    #: Of a DTensor: its mesh and placements. `None` for a value that each rank holds for itself.
    layout: tuple[DeviceMesh, Any] | None = None

    @property
    def dtype(self) -> str | None:
        is_tensor = isinstance(self.value, Tensor)
        return str(self.value.dtype).removeprefix("torch.") if is_tensor else None  # type: ignore[union-attr]

    def snapshot(self) -> Part:
        if isinstance(self.value, Tensor):
            return self._replace(value=host_copy(self.value))
        return self


def parts_of(model: nn.Module, optimizer: Optimizers, extra: Any) -> list[Part]:
    weights = {plain_name(name): value for name, value in model.state_dict().items()}
    refuse_meta(weights)
    leaves = list(flatten(weights, (MODEL,)))
    unnamed: dict[int, Any] = {}
    if optimizer is not None:
        by_name, unnamed = state_by_name(model, optimizer)
        leaves += flatten(by_name, (OPTIMIZER,))
    parts = [part_of(path, value) for path, value in leaves]
    if has_dtensor((extra, unnamed)):
        params = parameters_by_name(model)
        if None in take_apart(extra, params).like:
            raise ShardpassError(
                "extra holds a DTensor that is split like none of the model's parameters, so it "
                "could not be split anew on loading. Save its full_tensor()."
            )
        (extra, unnamed), sharded, like = take_apart((extra, unnamed), params)
        parts += [part_of(path, value) for path, value in sharded]
        parts.append(object_part((SHARDED, LIKE), like))
    if unnamed:
        parts.append(object_part((OPTIMIZER, UNNAMED), unnamed))
    if extra is not None:
        parts.append(object_part((EXTRA,), extra))
    return parts


def part_of(path: KeyPath, value: Any) -> Part:
    if isinstance(value, DTensor):
        if any(placement.is_partial() for placement in value.placements):
            settled = [Replicate() if p.is_partial() else p for p in value.placements]
            value = value.redistribute(placements=settled)
        layout = value.device_mesh, tuple(value.placements)
        return Part(path, local_part(value), tuple(value.shape), local_box(value), layout)
    is_plain = type(value) in (Tensor, nn.Parameter)
    if is_plain and value.layout == torch.strided and not value.is_quantized:
        return Part(path, value.detach(), tuple(value.shape), Box.whole(value.shape))
    return object_part(path, value)


def object_part(path: KeyPath, value: Any) -> Part:
    return Part(path, to_bytes(value, key_of(path)), (), Box.whole(()))


def digest_of(value: Tensor | bytes) -> str:
    raw: Any = (
        host_copy(value).view(-1).view(torch.uint8).numpy() if isinstance(value, Tensor) else value
    )
    return hashlib.sha256(raw).hexdigest()
