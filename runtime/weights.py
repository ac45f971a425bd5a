"""The unsharded weights of one model that are alive, and whether they are still current."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch

from .collectives.gather_reduce import Gather
from .collectives.link import Link
from .collectives.packed import PackedGather
from .compat import storage_id
from .consensus.agreement import GATHER, Request
from .consensus.group import Group
from .shards import Shard, split_name
from .staleness import WeightWatch
from .waits import Waits, labelled


class Role(Enum):
    IN_USE = auto()  # by the graph that is running
    RECENT = auto()  # left by a graph, until another gather needs its room
    KEPT = auto()  # from forward for backward
    CARRIED = auto()  # from a backward under `no_sync` for the next microbatch


class _Fetched(Gather):
    """For a rank that reads alone. The weights come from the other ranks' threads."""

    def __init__(
        self, link: Link, unit: str, shards: Sequence[Shard], cast_to: Any, fetch: Any
    ) -> None:
        self.unit, self.cast_to, self.has_arrived = unit, cast_to, True
        with torch.inference_mode(False):
            self.unsharded = {
                shard.name: fetch(shard)
                .to(shard.on_the_wire(cast_to))
                .to(link.pool.device, shard.dtype)
                for shard in shards
            }

    def release(self) -> None:
        self.unsharded = {}


class UnshardedWeights:
    def __init__(self, group: Group, waits: Waits) -> None:
        self._group, self._waits = group, waits
        #: In the order of last use.
        self.roles: dict[Gather, Role] = {}
        self._outdated: set[Gather] = set()
        self._watch = WeightWatch()

    def start(self, request: Request, shards: Sequence[Shard]) -> Gather:
        link, unit = self._group.link, request.unit
        self._notice_writes()
        with labelled("all_gather", unit), self._group.awaiting(request) as timeout:
            if fetch := self._group.fetch:
                gather: Gather = _Fetched(link, unit, shards, request.dtype, fetch)
            elif any(shard.is_packed for shard in shards):
                gather = PackedGather(link, unit, shards, request.dtype, timeout)
            else:
                gather = Gather(link, unit, shards, request.dtype)
        self.roles[gather] = Role.IN_USE
        return gather

    def wait(self, gather: Gather) -> None:
        self._group.check()
        if not gather.has_arrived:
            waiting = self._waits.at("wait_all_gather", gather.unit)
            with waiting, self._group.awaiting(Request(GATHER, unit=gather.unit)) as timeout:
                gather.wait(timeout)

    def release(self, gather: Gather) -> None:
        self.wait(gather)
        gather.release()
        del self.roles[gather]
        self._outdated.discard(gather)

    def assign(self, gather: Gather, role: Role) -> None:
        del self.roles[gather]
        self.roles[gather] = role

    def find(
        self, names: Collection[str], cast_to: torch.dtype | None, but: Collection[object] = ()
    ) -> Gather | None:
        """A gather that has these weights as they now are, and that no graph is using."""
        self._notice_writes()
        wanted = set(names)
        for gather in [each for each in self.roles if each.unsharded.keys() >= wanted]:
            is_free = self.roles[gather] is not Role.IN_USE and gather not in but
            if is_free and gather.cast_to == cast_to and gather not in self._outdated:
                return gather
        return None

    def are_current(self) -> bool:
        """Whether no write has outdated the weights that the running graph has gathered."""
        self._notice_writes()
        return all(self.roles[gather] is not Role.IN_USE for gather in self._outdated)

    def is_used_in_place(self, shard: Shard) -> bool:
        """Whether a gather has the shard itself, as for experts that stay where they are."""
        unsharded = (
            g.unsharded[n] for g in self.roles for n in g.unsharded if split_name(n)[1] > 1
        )
        return any(storage_id(full) == storage_id(shard.local) for full in unsharded)

    @contextmanager
    def writing(self, names: Collection[str], but: Collection[Gather] = ()) -> Iterator[None]:
        """The body writes only to these shards, so the other weights stay current."""
        self._notice_writes()
        try:
            yield
        finally:
            self._watch.saw_a_write()  # which was the body's
            for gather in self.roles:
                if gather not in but and any(split_name(n)[0] in names for n in gather.unsharded):
                    self._outdated.add(gather)

    def set_aside(self, gathers: Iterable[Gather]) -> None:
        self.roles.update({gather: Role.RECENT for gather in gathers if gather in self.roles})

    def make_room(self, needed: Collection[str], spare: int) -> None:
        """Release the recent gathers that have none of these weights, but for the last `spare`."""
        recent = (gather for gather, role in self.roles.items() if role is Role.RECENT)
        idle = [g for g in recent if g in self._outdated or g.unsharded.keys().isdisjoint(needed)]
        for gather in idle[: max(len(idle) - spare, 0)]:
            self.release(gather)

    def drop(self, *but: Role) -> None:
        self._notice_writes()
        for gather, role in list(self.roles.items()):
            if role not in but or gather in self._outdated:
                self.release(gather)

    def _notice_writes(self) -> None:
        if self._watch.saw_a_write():
            self._outdated = set(self.roles)
