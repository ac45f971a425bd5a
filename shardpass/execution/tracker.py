"""Measures the memory that no region graph shows: what passes between them, and eager code's."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.capture.compat import FakeTensor, TorchDispatchMode, checkpoint_region, may_run_again
from shardpass.capture.deferred import Deferred
from shardpass.capture.stand_in import StandIn
from shardpass.passes.compat import storage_id
from shardpass.passes.ir.recording import Outside
from shardpass.sharding.tensor_parallel import own_part

# Backward cannot be watched. That of an operator is taken to hold the gradient that it gets, the
# one that it makes, and one more that autograd adds to it.
_TENSORS_IN_BACKWARD = 3


@dataclass
class _Allocation:
    nbytes: int
    born: int
    #: It was there before the call, or the caller gets it.
    is_lasting: bool
    watcher: weakref.ref[Any]
    #: The latest moment at which a graph took it that will make a gradient for it.
    last_read: int = 0
    reads: int = 0
    #: It has gone to the host, and still counts, since another plan may leave it where it was.
    is_moved: bool = False


class Tracker(TorchDispatchMode):
    """Fills in `outside` during a forward call. As a mode, it sees eager operators too."""

    supports_higher_order_operators = True

    def __init__(self, outside: Outside, device: torch.device, is_training: bool) -> None:
        super().__init__()
        self._outside, self._device_type, self._is_training = outside, device.type, is_training
        self._alive: dict[int, _Allocation] = {}
        self._moved: list[_Allocation] = []
        self._bytes = self._at_begin = self._largest = self._made_again = self._in_function = 0
        #: Regions account for their own memory.
        self.is_paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would capture nothing under this mode

    @torch.compiler.disable
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not (self.is_paused or compat.is_tracing()):
            inputs = [v for v in compat.tree_leaves((args, kwargs)) if isinstance(v, Tensor)]
            self.note(inputs, is_lasting=True)
            made = self.note(compat.tree_leaves(result))
            if self._is_training and any(tensor.requires_grad for tensor in inputs):
                self._largest = max([self._largest, *made])
            if self._is_training:
                self._note_backward(sum(made))
            self._outside.peaks[-1] = max(self._outside.peaks[-1], self._bytes)
        return result

    def _note_backward(self, made: int) -> None:
        # What a checkpoint does not keep, its recompute will. A reentrant one has no gradients.
        if checkpoint_region()[0] or (not torch.is_grad_enabled() and may_run_again()):
            self._made_again += made
        elif not torch.is_grad_enabled():  # a Function's backward needs about what its forward does
            self._in_function = max(self._in_function, self._bytes - self._at_begin)
        temporary = _TENSORS_IN_BACKWARD * self._largest + self._made_again + self._in_function
        self._outside.temporary[-1] = temporary

    def note(self, values: Iterable[Any], is_lasting: bool = False) -> list[int]:
        """Returns the sizes of the allocations that are new."""
        return self._note(self._tensors(values), is_lasting)

    def _note(self, tensors: list[Tensor], is_lasting: bool) -> list[int]:
        new = []
        for tensor in tensors:
            if (key := storage_id(tensor)) not in self._alive:
                storage, moment = tensor.untyped_storage(), len(self._outside.peaks) - 1
                watcher = weakref.ref(storage, partial(self._forget, key))
                self._alive[key] = _Allocation(storage.nbytes(), moment, is_lasting, watcher)
                self._bytes += storage.nbytes()
                new.append(storage.nbytes())
        return new

    def begin(self, moment: int, inputs: Iterable[Any] = ()) -> None:
        """A piece begins, or the code after one."""
        tensors = self._tensors(inputs)
        # Had eager code made them, a mode would have seen it.
        self._note(tensors, is_lasting=self._outside.has_eager)
        for tensor in tensors:
            if tensor.requires_grad:
                allocation = self._alive[storage_id(tensor)]
                allocation.reads += allocation.last_read != moment
                allocation.last_read = moment
        while len(self._outside.peaks) <= moment:
            self._outside.peaks.append(self._bytes)
            self._outside.temporary.append(0)
        self._largest = self._made_again = self._in_function = 0
        self._at_begin, self.is_paused = self._bytes, False

    @property
    def nbytes(self) -> int:
        return self._bytes

    def note_moved(self, tensors: Iterable[Tensor]) -> None:
        for key in self._alive.keys() & map(storage_id, tensors):
            self._alive[key].is_moved = True

    def close(self, outputs: Iterable[Any]) -> None:
        outputs = list(outputs)
        for origin in {each.memory.origin for each in outputs if isinstance(each, Deferred)}:
            self._outside.deferrable += origin.spared
            self._outside.logits_made_by = origin.made_by
        returned = set(map(storage_id, self._tensors(outputs)))
        self._outside.largest_output = max(map(Tensor.numel, self._tensors(outputs)), default=0)
        alive, self._alive, outside = self._alive, {}, self._outside
        changes, private = [0] * (len(outside.peaks) + 1), Counter[int]()
        for key, allocation in [*alive.items(), *((0, each) for each in self._moved)]:
            if allocation.is_lasting or key in returned:
                outside.lasting += allocation.nbytes
            else:
                changes[allocation.born] += allocation.nbytes
                if allocation.reads == 1:
                    private[allocation.last_read] += allocation.nbytes
            if allocation.last_read > allocation.born:  # its gradient waits for backward to return
                changes[allocation.born + 1] += allocation.nbytes
                changes[allocation.last_read] -= allocation.nbytes
        outside.private_inputs = private
        outside.held = [outside.lasting + held for held in accumulate(changes[:-1])]

    def _forget(self, key: int, _: Any) -> None:
        if (allocation := self._alive.pop(key, None)) and allocation.is_moved:
            self._moved.append(allocation)
        elif allocation:
            self._bytes -= allocation.nbytes

    def _tensors(self, values: Iterable[Any]) -> list[Tensor]:
        found: list[Tensor] = []
        for value in values:
            if type(value) is StandIn:
                continue
            value = value if type(value) is Tensor else own_part(value)
            if type(value) in (Tensor, torch.nn.Parameter, FakeTensor):
                if compat.has_storage(value) and value.device.type == self._device_type:
                    found.append(value)
            elif isinstance(value, Deferred):
                found += value.memory.origin.counted
        return found
