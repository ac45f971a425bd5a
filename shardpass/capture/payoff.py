"""Which calls are worth a trace.

A trace takes seconds, and saves milliseconds of the host's time in each call that it serves. A call
that runs uncaptured has the same results, and its gathers are planned all the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from shardpass.options import Settings
from shardpass.passes.ir.plan import Plan

#: About this many uncaptured calls cost as much more as a trace does.
CALLS_BEFORE_A_TRACE = 32
RARE = "calls of this kind or shape have been too few to repay a trace"
DECODING = "generate would need a trace for each block"


class Payoff:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        self.is_always_needed = bool(
            settings.fullgraph
            or settings.passes
            or plan.expert_units
            or settings.context_parallel > 1
            or settings.memory_budget
            or settings.backend != "eager"
            or any(unit.options.recompute for unit in plan.units)
        )
        self._traced: set[tuple[Hashable, tuple[int, ...]]] = set()
        self._trained: set[Hashable] = set()
        self._waited: Counter[Hashable] = Counter()

    def is_worth_tracing(self, kind: Hashable, shapes: tuple[int, ...], is_training: bool) -> bool:
        """The model's first call is, and the first of each kind that trains. Others wait."""
        if self.is_always_needed:
            return True
        if not self._traced or (is_training and kind not in self._trained):
            self.promise(kind, shapes, is_training)
        if ((kind, is_training), shapes) in self._traced:
            return True
        self._waited[kind, is_training] += 1
        return self._waited[kind, is_training] > CALLS_BEFORE_A_TRACE

    def promise(self, kind: Hashable, shapes: tuple[int, ...], is_training: bool) -> None:
        """Such calls will be traced, as when `explain` has shown their graphs."""
        self._traced.add(((kind, is_training), shapes))
        if is_training:
            self._trained.add(kind)
