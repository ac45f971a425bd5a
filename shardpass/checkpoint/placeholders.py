"""Lets ordinary initialisation code run on a sharded model, a few unsharded tensors at a time.

Every tensor of the model is replaced by a placeholder, which becomes whole on the host when code
touches it. Afterwards the rank keeps its own part. All ranks run the same code on the same whole
tensors, so the values cannot depend on the number of ranks.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.compat import tree_map_only
from shardpass.errors import ShardpassError
from shardpass.execution.entries import lifted
from shardpass.execution.model import sharded_models_in
from shardpass.sharding.boxes import local_box, local_part

from . import compat
from .coordinator import Coordinator
from .gathering import Gatherer
from .meta import Allocator, Place

# Code that loops over all weights gets earlier ones put away once this much is unsharded.
_UNSHARDED_BYTES = 64 * 2**20
# Marks memory that nothing has written, in the dtypes that have no NaN.
_UNSET_BYTE = 0xA5
_SET_DATA = vars(Tensor.__base__)["data"].__set__


class Placeholder(nn.Parameter):
    materializer: Materializer
    original: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == _SET_DATA and isinstance(args[0], cls):
            func = Tensor.copy_
        args, kwargs = tree_map_only(
            cls, lambda held: held.materializer.unsharded(held.original), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class Materializer:
    def __init__(
        self,
        coordinator: Coordinator,
        model: nn.Module,
        places: list[Place],
        wanted: Collection[Tensor],
    ) -> None:
        #: This rank's part of each wanted tensor. Writes to other tensors are dropped.
        self.parts: dict[Tensor, Tensor] = {}
        #: The wanted tensors that have a value in every element.
        self.finished: set[Tensor] = set()
        self._coordinator, self._model, self._wanted = coordinator, model, set(wanted)
        self._allocate, self._gatherer = Allocator(model), Gatherer(model)
        self._names = {place.tensor: place.name for place in reversed(places)}
        self._placeholders = {tensor: self._placeholder(tensor) for tensor in self._names}
        self._places: dict[nn.Module, list[Place]] = {}
        for place in places:
            self._places.setdefault(place.module, []).append(place)
        self._unsharded: dict[Tensor, Tensor] = {}
        self._users_when_idle = compat.storage_users(torch.empty(1, device="cpu"))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        places = [place for own in self._places.values() for place in own]
        with ExitStack() as stack:
            for state in sharded_models_in(self._model):
                stack.enter_context(lifted(state.entries, []))
            try:
                for place in places:
                    place.holder[place.key] = self._placeholders[place.tensor]
                yield
            finally:
                for place in places:
                    place.holder[place.key] = place.tensor

    def unsharded(self, tensor: Tensor) -> Tensor:
        if tensor not in self._unsharded:
            if sum(full.nbytes for full in self._unsharded.values()) > _UNSHARDED_BYTES:
                for other in list(self._unsharded):
                    if compat.storage_users(self._unsharded[other]) == self._users_when_idle:
                        self._put_away(other)
            self._unsharded[tensor] = self._unshard(tensor)
        # An alias, so that the count of users tells whether the caller still has it.
        return self._unsharded[tensor].detach()

    def finish(self, module: nn.Module) -> None:
        """Keep what a module's initialisation wrote or assigned."""
        for inner in module.modules():
            for place in self._places.get(inner, ()):
                self._adopt_assignment(place)
        for tensor in list(self._unsharded):
            self._put_away(tensor)

    def _adopt_assignment(self, place: Place) -> None:
        value, placeholder = place.holder[place.key], self._placeholders[place.tensor]
        if value is placeholder:
            return
        place.holder[place.key] = placeholder
        if isinstance(value, Placeholder):
            raise ShardpassError(
                f"Initialisation tied {place.name!r} to {self._names[value.original]!r}. Tie "
                "weights before shard_compile."
            )
        if not isinstance(value, Tensor) or value.shape != place.tensor.shape:
            raise ShardpassError(
                f"Initialisation replaced {place.name!r} by something of another shape. Give it "
                "its final shape before shard_compile."
            )
        self.unsharded(place.tensor).copy_(value)

    def _unshard(self, tensor: Tensor) -> Tensor:
        local = self.parts.get(tensor, local_part(tensor))
        if local.is_meta:
            return _unset_like(tensor)
        if isinstance(tensor, DTensor):
            full = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._coordinator.require_same(self._names[tensor], "the tensor to gather")
            for _, gathered in self._gatherer.unsharded({tensor: local}):
                full.copy_(gathered)
            return full
        return local.to("cpu", copy=True)

    def _put_away(self, tensor: Tensor) -> None:
        full = self._unsharded.pop(tensor)
        if tensor in self._wanted:
            if tensor not in self.parts:
                self.parts[tensor] = self._allocate(tensor)
            self.parts[tensor].copy_(local_box(tensor).view(full))
            if _is_unset(full):
                self.finished.discard(tensor)
            else:
                self.finished.add(tensor)

    def _placeholder(self, tensor: Tensor) -> Placeholder:
        placeholder = Placeholder(torch.empty(0, device="meta"), requires_grad=False)
        vars(placeholder).update(vars(tensor), materializer=self, original=tensor)
        return placeholder


def _has_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _unset_like(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    # Not from the heap, which would keep the holes between the parts that stay.
    memory = mmap.mmap(-1, tensor.numel() * tensor.itemsize, access=mmap.ACCESS_COPY)
    full = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).detach()
    if _has_nan(full.dtype):
        return full.fill_(torch.nan)
    full.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return full


def _is_unset(full: Tensor) -> bool:
    if not full.numel():
        return False
    if full.is_floating_point() and full.itemsize > 1:
        return bool(full.amax().isnan())  # needs no mask of the tensor's size
    if _has_nan(full.dtype):
        return bool(full.isnan().any())
    marked = (full.reshape(-1, 1).view(torch.uint8) == _UNSET_BYTE).all(dim=1)
    # Among narrow integers the mark is also a likely value.
    is_narrow = full.itemsize < 4 and full.dtype != torch.bool
    return bool(marked.all() if is_narrow else marked.any())
