"""Whole weights that outlive a single graph: leases, prefetches, and what eager code reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from enum import Enum, auto

from torch import Tensor

from shardpass.passes.estimates.memory import EAGER_UNITS
from shardpass.passes.ir.plan import Plan

from .collectives.gather_reduce import Gather
from .consensus.routine import Routine
from .engine import Engine
from .shards import Shard

_Demand = tuple[str, tuple[str, ...], int]  # unit, weights, how often it was asked for before


class Role(Enum):
    PREFETCHED = auto()
    LEASED = auto()  # kept from forward for backward
    CARRIED = auto()  # kept from a backward under `no_sync` for the next microbatch
    EAGER = auto()  # read by eager code, until newer units push it out


class Residency:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.engine, self.plan = engine, plan
        #: In the order of last use.
        self.held: dict[Gather, Role] = {}
        # What followed each demand the last time that the same kind of call ran.
        self._histories: dict[Hashable, dict[_Demand, _Demand]] = {}
        self._routines: dict[Hashable, Routine] = defaultdict(Routine)
        self._successors: dict[_Demand, _Demand] = {}
        self._seen: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._latest: _Demand | None = None
        self._is_backward = False

    def begin(self, call: Hashable, is_backward: bool) -> None:
        """Start a forward call or a backward pass; `call` picks the history to prefetch by."""
        # Writes through `.data` leave no trace, so nothing gathered earlier serves a new forward,
        # unless `no_sync` has said that the step is not over.
        for gather, role in list(self.held.items()):
            is_carried = role is Role.CARRIED and self._is_current(gather, gather.wholes)
            if not (is_carried or (is_backward and role is Role.LEASED)):
                self._evict(gather)
        self._successors = self._histories.setdefault((call, is_backward), {})
        kind = (call, is_backward, self.engine.is_deferring, self.engine.returns_gradients)
        self.engine.group.begin_call(self._routines[kind])
        self._seen.clear()
        self._latest, self._is_backward = None, is_backward

    def follow(self, plan: Plan) -> None:
        """Take up the planner's decisions for the call that begins."""
        if plan is not self.plan:
            self.plan = plan
            for gather in [g for g, role in self.held.items() if role is Role.CARRIED]:
                self._evict(gather)
            # Buffers that another plan needed would count against this one's budget.
            self.engine.group.link.pool.trim()

    def drop(self, keep_leases: bool = False) -> None:
        keeps = {
            Role.LEASED: keep_leases,
            Role.CARRIED: self.engine.group.phase == "backward" and self.engine.is_deferring,
        }
        for gather, role in list(self.held.items()):
            if not keeps.get(role):
                self._evict(gather)

    def find(self, unit: str, names: Iterable[str]) -> Gather | None:
        """A gather that holds these weights, and that no write to their shards has outdated."""
        names = tuple(names)
        return next((g for g in self.held if g.unit == unit and self._is_current(g, names)), None)

    def _is_current(self, gather: Gather, names: Iterable[str]) -> bool:
        return all(gather.versions.get(name) == self.engine.shards[name].version for name in names)

    def acquire(self, unit: str, names: tuple[str, ...]) -> Gather:
        """Weights for a graph, which calls `free` or `keep` when it is done with them."""
        self._note(unit, names)
        gather = self.find(unit, names)
        if gather is None:
            return self.engine.gather(unit, names)
        role = self.held[gather]
        if self._is_backward and role in (Role.LEASED, Role.CARRIED):
            if unit in self.plan.carried and self.engine.is_deferring:
                self.held[gather] = Role.CARRIED
            else:
                del self.held[gather]
        elif role in (Role.PREFETCHED, Role.CARRIED):
            del self.held[gather]
        return gather

    def free(self, gather: Gather) -> None:
        if gather not in self.held:
            self.engine.release(gather)

    def linger(self, gather: Gather) -> None:
        """Instead of `free` in a recompute, since the unit's backward comes next."""
        if gather not in self.held:
            self._make_room(())
            self.held[gather] = Role.EAGER

    def keep(self, gather: Gather) -> None:
        self.held[gather] = Role.LEASED

    def read(self, shard: Shard, in_use: list[Gather]) -> Tensor:
        """A whole weight for one eager op. `in_use` collects what that op must not lose."""
        gather = self.find(shard.unit, (shard.name,))
        role = self.held.pop(gather) if gather else None
        is_new = role in (None, Role.PREFETCHED) or (role is Role.LEASED and self._is_backward)
        if is_new:
            names = self.engine.units[shard.unit]
            self._note(shard.unit, names)
            self._make_room(in_use)
            gather = gather or self.engine.gather(shard.unit, names)
            options = self.plan.by_name[shard.unit].options
            is_kept = options.reshard_after_forward is False and not self._is_backward
            role = Role.LEASED if is_kept else Role.EAGER
        assert gather is not None and role is not None
        self.held[gather] = role
        in_use.append(gather)
        self.engine.wait_gather(gather)
        if is_new:
            self.prefetch()
        return gather.wholes[shard.name]

    def forget(self, shard: Shard, but: Collection[Gather]) -> None:
        """Stop handing out copies of a weight that has just been written to."""
        for gather in self.held:
            if gather not in but:
                gather.versions.pop(shard.name, None)

    def prefetch(self) -> None:
        """Start the gathers that followed the latest demand last time."""
        expected: list[Gather] = []
        demand = self._latest
        while demand in self._successors:
            demand = self._successors[demand]
            unit, names, _ = demand
            planned = self.plan.by_name.get(unit)  # a bucket may be one of an earlier plan
            if planned is None or planned.prefetch <= len(expected):
                break
            gather = self.find(unit, names)
            if gather is None:
                gather = self.engine.gather(unit, names)
                self.held[gather] = Role.PREFETCHED
            expected.append(gather)
        for gather, role in list(self.held.items()):
            if role is Role.PREFETCHED and gather not in expected:
                self._evict(gather)

    def _note(self, unit: str, names: tuple[str, ...]) -> None:
        demand = (unit, names, self._seen[unit, names])
        self._seen[unit, names] += 1
        if self._latest is not None:
            self._successors[self._latest] = demand
        self._latest = demand

    def _make_room(self, in_use: Collection[Gather]) -> None:
        eager = [gather for gather, role in self.held.items() if role is Role.EAGER]
        for gather in eager[: max(len(eager) - EAGER_UNITS + 1, 0)]:
            if gather not in in_use:
                self._evict(gather)

    def _evict(self, gather: Gather) -> None:
        del self.held[gather]
        self.engine.release(gather)
