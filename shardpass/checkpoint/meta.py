"""A model's tensors on the meta device, and giving them memory without replacing the objects.

Ties, hooks and an optimizer that was built early all refer to those objects.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.compat import dtensor_like, parameter_table, swap_contents
from shardpass.errors import ShardpassError
from shardpass.execution.model import sharded_models_in
from shardpass.runtime.pinned import PinnedArena
from shardpass.sharding.boxes import local_part
from shardpass.sharding.mesh import device_of
from shardpass.sharding.parameters import slots_of

from . import compat
from .names import listed


class Place(NamedTuple):
    """Where a module holds a tensor."""

    name: str
    module: nn.Module
    holder: Any
    key: Any
    tensor: Tensor

    @property
    def is_saved(self) -> bool:
        is_parameter = self.holder is parameter_table(self.module)
        return is_parameter or compat.is_saved_buffer(self.module, self.key)


def places_in(model: nn.Module) -> list[Place]:
    """Parameters, buffers and plain tensor attributes. A tied tensor has several places."""
    places = []
    for prefix, module in model.named_modules():
        tables = compat.buffer_table(module), vars(module)
        for holder, key in [*slots_of(module), *((t, key) for t in tables for key in t)]:
            value = holder[key]
            # One with a history is derived from weights anew in each call, as by weight_norm.
            if isinstance(value, Tensor) and value.grad_fn is None:
                places.append(Place(f"{prefix}.{key}".lstrip("."), module, holder, key, value))
    return places


def refuse_meta(entries: Mapping[str, Any]) -> None:
    names = [name for name, value in entries.items() if isinstance(value, Tensor) and value.is_meta]
    if names:
        raise ShardpassError(
            f"Still on the meta device: {listed(names)}. Give the model values first, with "
            "shardpass.materialize(model) or shardpass.load(path, model)."
        )


class Allocator:
    """Makes this rank's part of a meta tensor, on the device where the model would have it."""

    def __init__(self, model: nn.Module) -> None:
        states = sharded_models_in(model)
        self._device = device_of(states[0].mesh)
        self._offloaded = {
            id(shard.param): shard.local.nbytes
            for state in states
            for shard in state.engine.shards.values()
            if state.plan.by_name[shard.unit].options.offload
            if shard.local.is_meta and self._device.type != "cpu"
        }
        self._pinned = PinnedArena(sum(self._offloaded.values()))

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._offloaded:
            return torch.empty_like(local_part(tensor), device=self._device)
        return self._pinned.copy_of(torch.empty_like(local_part(tensor), device="cpu"))


def install(parts: Mapping[Tensor, Tensor], undo: ExitStack) -> None:
    """Give each meta tensor its local part."""
    for tensor, part in parts.items():
        other = dtensor_like(part, tensor) if isinstance(tensor, DTensor) else part.detach()
        swap_contents(tensor, other.requires_grad_(tensor.requires_grad))
        undo.callback(swap_contents, tensor, other)
