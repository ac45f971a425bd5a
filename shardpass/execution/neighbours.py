"""What shares a budget with a model: other sharded models, and whatever the device shows."""

from __future__ import annotations

import gc
from weakref import WeakSet

import torch

from shardpass.passes.ir.recording import Others
from shardpass.passes.planning.budget import RESERVE
from shardpass.passes.planning.planner import Planner
from shardpass.runtime.engine import Engine
from shardpass.torch_patches.optimizers import live_optimizers

#: Of all sharded models in the process.
EVERYONE: WeakSet[Neighbours] = WeakSet()


class Neighbours:
    """One model's view of the others."""

    def __init__(self, engine: Engine, planner: Planner, beside_budget: int) -> None:
        """`beside_budget` has the device's bytes that an automatic budget has left room for."""
        self.engine, self._planner, self._beside = engine, planner, beside_budget
        self._device = engine.group.link.pool.device
        self._seen: WeakSet[Neighbours] = WeakSet([self])
        #: Those that have been called while this one waited for its backward, or the other way.
        self._overlapping: WeakSet[Neighbours] = WeakSet()
        #: What steps have needed on the device beyond their prediction.
        self.unforeseen = 0
        #: Between a forward that trains and its backward: the device's peak before them.
        self._peak_before: int | None = None
        self._has_stepped = False
        EVERYONE.add(self)

    @property
    def is_under_a_budget(self) -> bool:
        """Its own, or another model's, against which it counts."""
        return any(each._planner.budget for each in (self, *self._on_the_device()))

    def others(self) -> Others:
        """Each counts with the most that its own calls have needed."""
        if self._planner.budget is None:
            return Others()
        if not self._seen >= EVERYONE:
            gc.collect()  # a model that was dropped is in a cycle
            self._seen |= EVERYONE
        nbytes, pool, are_known = 0, 0, True
        for other in self._on_the_device():
            planner, shards = other._planner, other.engine.shards.values()
            need = planner.most_needed()
            here = [shard for shard in shards if shard.local.device == self._device]
            nbytes += sum(shard.local.nbytes for shard in here)
            # The loop may keep a teacher's outputs, whenever it calls it.
            if other in self._overlapping or not planner.trained:
                nbytes += need.gradients + need.optimizer + need.activations
            else:
                copies = 1 + planner.trained[0].conditions.optimizer_slots
                nbytes += copies * sum(s.local.nbytes for s in here if s.param.requires_grad)
            if other.engine.group is self.engine.group:
                pool = max(pool, need.gathered)
            else:
                nbytes += need.gathered
            are_known &= planner.latest is not None
        return Others(nbytes, pool, are_known)

    def begin_call(self, is_training: bool) -> None:
        for other in self._on_the_device():
            if other._peak_before is not None:
                self._overlapping.add(other)
                other._overlapping.add(self)
        if is_training and self._peak_before is None:
            self._peak_before = self._peak()

    def end_step(self) -> None:
        """The device's peak counts if it has risen since forward. To reset it is the user's."""
        before, self._peak_before = self._peak_before, None
        is_first, self._has_stepped = not self._has_stepped, True
        module = torch.get_device_module(self._device.type)
        if is_first and self._planner.budget is not None and hasattr(module, "empty_cache"):
            # Or the next plan's buffers would each keep a segment of activations from being freed.
            module.empty_cache()
        if before is None or (peak := self._peak()) <= before:
            return
        if (memory := self._planner.predicted()) is not None:
            has_state = not is_first or any(vars(each).get("state") for each in live_optimizers())
            predicted = memory.total - (0 if has_state else memory.optimizer)
            if (excess := peak - self._beside - predicted) > RESERVE * memory.total:
                self.unforeseen = memory.unforeseen + excess

    def _on_the_device(self) -> list[Neighbours]:
        """Without those that were refused, which the error keeps alive during a retry."""
        here = (each for each in EVERYONE if each is not self and each._device == self._device)
        return [each for each in here if not each._planner.was_refused]

    def _peak(self) -> int:
        module = torch.get_device_module(self._device.type)
        has_counter = self._planner.budget is not None and hasattr(module, "max_memory_allocated")
        return module.max_memory_allocated(self._device) if has_counter else 0
