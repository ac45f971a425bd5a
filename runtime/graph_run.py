"""One run of a rewritten graph: the runtime object that its inserted nodes call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Plan

from .collectives.gather_reduce import Gather
from .consensus.agreement import ALL_REDUCE, GATHER, REDUCE
from .residency import Residency

# With fewer collectives than this, asking for each costs no more than asking for all.
_SCRIPT_LENGTH = 3


class Collective(NamedTuple):
    kind: str
    unit: str
    names: tuple[str, ...]


def schedule_of(graph: fx.Graph, plan: Plan) -> list[Collective]:
    """A graph's collectives in order. Graphs for other shapes have the same schedule."""
    kinds: dict[Any, str] = dict.fromkeys(ops.GATHERS, GATHER)
    kinds |= {ops.reduce_scatter: REDUCE, ops.all_reduce: ALL_REDUCE}
    parents = {unit.name: unit.part_of for unit in plan.units if unit.part_of is not None}
    return [
        Collective(kinds[node.target], parents.get(unit, unit), ops.names_of(node))
        for node in ops.find(graph, *kinds)
        for unit in [ops.unit_of(node)]
    ]


class GraphRun:
    def __init__(
        self, residency: Residency, schedule: Sequence[Collective], shared: Collection[str] = ()
    ) -> None:
        """Units in `shared` get gradients from other code too, so this run does not reduce them."""
        self._residency, self._engine = residency, residency.engine
        self._schedule, self._shared = schedule, shared
        # A node may name a part of a unit. Its collective names the whole, as the engine needs.
        self._units = {collective.names: collective.unit for collective in schedule}
        self._gathers_left = sum(collective.kind == GATHER for collective in schedule)
        #: The whole gradients of the shared units, for the accumulator where all parts meet.
        self.unreduced: dict[str, Tensor] = {}
        #: Whether this is a forward graph that eager checkpointing runs again during backward.
        self.is_recompute = False

    def run(self, graph: Callable[[list[Any]], Any], args: list[Any]) -> Any:
        """Run a graph that empties `args`, so that each input dies after its last use."""
        group = self._engine.group
        self._engine.all_reduce_arrived()
        script = [self._engine.request(*c) for c in self._schedule if self._communicates(c)]
        if len(script) >= _SCRIPT_LENGTH and not self._shares_a_lease():
            group.agree_on_script(script)
        args.insert(0, self)
        try:
            return graph(args)
        except BaseException as error:
            if not group.failure and (isinstance(error, Exception) or len(group.ranks) == 1):
                group.finish_script()
                if not group.failure:
                    self._engine.release_all(but=list(self._residency.held))
            raise

    def _communicates(self, collective: Collective) -> bool:
        if collective.kind == GATHER:
            return self._residency.find(collective.unit, collective.names) is None
        if collective.kind == ALL_REDUCE and self._engine.is_deferring:
            return False
        return collective.unit not in self._shared

    def _shares_a_lease(self) -> bool:
        """Whether parts of a unit find the same gather, which the first of them may free."""
        found = [self._residency.find(c.unit, c.names) for c in self._schedule if c.kind == GATHER]
        return len(set(filter(None, found))) < sum(map(bool, found))

    def all_gather(self, unit: str, names: tuple[str, ...]) -> tuple[Gather, tuple[str, ...]]:
        return self._residency.acquire(self._units[names], names), names

    def reduce_scatter(self, unit: str, names: tuple[str, ...], grads: Sequence[Tensor]) -> None:
        unit, by_name = self._units[names], dict(zip(names, grads, strict=True))
        if unit in self._shared:
            self.unreduced.update(by_name)
        else:
            self._engine.reduce(unit, by_name)

    def all_reduce(self, unit: str, names: tuple[str, ...]) -> None:
        unit = self._units[names]
        if self._communicates(Collective(ALL_REDUCE, unit, names)):
            self._engine.all_reduce(unit, names)

    def all_reduce_later(self, unit: str, names: tuple[str, ...]) -> None:
        """The engine starts it before the next graph, or when it settles."""

    def wait(self, handle: tuple[Gather, tuple[str, ...]] | None) -> Sequence[Tensor]:
        if handle is None:
            self._engine.wait_reduce_scatters()
            return ()
        gather, names = handle
        self._engine.wait_gather(gather)
        self._gathers_left -= 1
        if not self._gathers_left and not self._engine.group.has_script:
            self._residency.prefetch()  # for whatever runs after this graph
        return [gather.wholes[name] for name in names]

    def wait_later(self, handle: None) -> None:
        """The engine holds the reduce, and finishes it before the next one or when it settles."""

    def free(self, handle: tuple[Gather, tuple[str, ...]]) -> None:
        if self.is_recompute and len(self._schedule) < _SCRIPT_LENGTH:
            self._residency.linger(handle[0])
        else:
            self._residency.free(handle[0])

    def keep(self, handle: tuple[Gather, tuple[str, ...]]) -> None:
        self._residency.keep(handle[0])
