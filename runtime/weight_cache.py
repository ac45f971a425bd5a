"""Whole weights that no running step graph holds."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, auto

from .collectives.gather_reduce import Gather
from .engine import Engine
from .shards import versions


class Role(Enum):
    RECENT = auto()  # gathered without a plan, until newer units push it out
    KEPT = auto()  # from forward for backward
    CARRIED = auto()  # from a backward under `no_sync` for the next microbatch


class WeightCache:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: In the order of last use.
        self.held: dict[Gather, Role] = {}

    def is_current(self, gather: Gather, names: Collection[str]) -> bool:
        """Whether a gather has these weights, and no write to their shards has outdated it."""
        had = list(map(gather.versions.get, names))
        return all(had) and had == versions(map(self._engine.shard_of, names))

    def find(self, names: Collection[str], but: Collection[Gather] = ()) -> Gather | None:
        return next((g for g in self.held if g not in but and self.is_current(g, names)), None)

    def take(self, unit: str, names: Collection[str]) -> Gather:
        """From the cache, or else newly started. The caller releases it or puts it back."""
        if (gather := self.find(names)) is None:
            return self._engine.gather(unit, names)
        del self.held[gather]
        return gather

    def make_room(self, needed: Collection[str], spare: int = 0) -> None:
        """Release the recent gathers that have none of these weights, but for the last `spare`."""
        recent = (gather for gather, role in self.held.items() if role is Role.RECENT)
        idle = [gather for gather in recent if gather.wholes.keys().isdisjoint(needed)]
        for gather in idle[: max(len(idle) - spare, 0)]:
            self._evict(gather)

    def drop(self, *but: Role) -> None:
        for gather, role in list(self.held.items()):
            if role not in but or not self.is_current(gather, gather.wholes):
                self._evict(gather)

    def _evict(self, gather: Gather) -> None:
        del self.held[gather]
        self._engine.release(gather)
