"""What shares a budget with a model: other sharded models, and whatever the device shows."""

from __future__ import annotations

import gc
from weakref import WeakKeyDictionary, WeakSet, ref

import torch

from shardpass.passes.ir.recording import Others
from shardpass.passes.planning.budget import RESERVE
from shardpass.passes.planning.planner import Planner
from shardpass.runtime.engine import Engine
from shardpass.torch_patches.optimizers import live_optimizers

#: Of all sharded models. Weak at both ends, since a planner's graphs may lead to its engine.
PLANNERS: WeakKeyDictionary[Engine, ref[Planner]] = WeakKeyDictionary()


class Neighbours:
    def __init__(self, engine: Engine, planner: Planner, beside_budget: int) -> None:
        """`beside_budget` has the device's bytes that an automatic budget has left room for."""
        self._engine, self._planner, self._beside = engine, planner, beside_budget
        self._device = engine.group.link.pool.device
        self._seen: WeakSet[Engine] = WeakSet([engine])
        #: What steps have needed on the device beyond their prediction.
        self.unforeseen = 0
        self._peak_before: int | None = None
        self._has_stepped = False

    def others(self) -> Others:
        """Each counts with the most that its own calls have needed."""
        if self._planner.budget is None or len(PLANNERS) < 2:
            return Others()
        if any(engine not in self._seen for engine in PLANNERS):
            gc.collect()  # a model that was dropped is in a cycle
            self._seen.update(PLANNERS)
        nbytes, pool, are_known = 0, 0, True
        for engine, reference in list(PLANNERS.items()):
            theirs, planner = engine.group.link.pool, reference()
            if engine is self._engine or theirs.device != self._device or planner is None:
                continue
            need, is_shared = planner.most_needed(), theirs is self._engine.group.link.pool
            locals_ = (shard.local for shard in engine.shards.values())
            nbytes += sum(t.nbytes for t in locals_ if t.is_meta or t.device == self._device)
            nbytes += need.total - need.shards - need.gathered * is_shared
            pool = max(pool, need.gathered * is_shared)
            are_known &= planner.latest is not None
        return Others(nbytes, pool, are_known)

    def begin_step(self) -> None:
        """A forward that trains is about to run."""
        if self._peak_before is None and self._planner.budget is not None:
            self._peak_before = self._peak()

    def end_step(self) -> None:
        """The device's peak counts if it has risen since forward. To reset it is the user's."""
        before, self._peak_before = self._peak_before, None
        is_first, self._has_stepped = not self._has_stepped, True
        if before is None or (peak := self._peak()) <= before:
            return
        if (memory := self._planner.predicted()) is not None:
            has_state = not is_first or any(vars(each).get("state") for each in live_optimizers())
            predicted = memory.total - (0 if has_state else memory.optimizer)
            if (excess := peak - self._beside - predicted) > RESERVE * memory.total:
                self.unforeseen = memory.unforeseen + excess

    def _peak(self) -> int:
        module = torch.get_device_module(self._device.type)
        has_counter = hasattr(module, "max_memory_allocated")
        return module.max_memory_allocated(self._device) if has_counter else 0
