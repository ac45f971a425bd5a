"""Spend a memory budget on speed. Pure: the same graphs, sizes and hardware give the same plan.

A candidate is judged by running the real passes and both models on the result, so what a pass
does to memory is never estimated a second way.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardpass.errors import ShardpassError
from shardpass.passes import ops
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.estimates.memory import Memory, format_bytes
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.recording import Recording
from shardpass.passes.step import Step

from .buckets import fill_buckets, small_neighbours
from .savings import Saving, all_savings, in_line, with_savings
from .split import split_units

# The default comes first, and stays unless another is clearly faster.
_PREFETCH_DISTANCES = (1, 2, 0)
_CLEARLY_FASTER = 0.99
#: The part of a budget that is left for what kernels allocate inside themselves.
RESERVE = 0.02


class BudgetTooSmall(ShardpassError):
    #: The smallest budget that the call would fit in.
    smallest: int
    #: The plan that needs the least.
    plan: Plan


class Candidate(NamedTuple):
    prefetch: int
    #: How many units keep their weights, and how many savings apply, of those in line for it.
    kept: int = 0
    saved: int = 0
    is_split: bool = False
    #: How many small units share a collective.
    bucket_size: int = 1


class _Outcome(NamedTuple):
    plan: Plan
    memory: Memory
    seconds: float


def required(memory: Memory) -> int:
    """The smallest budget that a predicted peak fits in."""
    return memory.total + int(memory.total * RESERVE)


def least_memory(plan: Plan, budget: int) -> Plan:
    """The plan for a step that is not known yet: all that saves memory, at any cost in time."""
    plan = with_savings(_decide(plan, 0, (), ()), all_savings(plan, budget))
    return split_units(plan) if plan.may_regroup else plan


class Search:
    """Finds the fastest plan that fits."""

    def __init__(
        self,
        recording: Recording,
        plan: Plan,
        hardware: Hardware,
        build: Callable[[Plan], Step],
        budget: int,
    ) -> None:
        """`build` makes the step graphs under a candidate plan."""
        self._recording, self._plan, self._hardware = recording, plan, hardware
        self._build, self._budget = build, budget
        in_forward = recording.weights
        self._to_keep = _in_line_to_keep(build(plan), in_forward)
        self._savings: list[Saving] = []
        self._neighbours = small_neighbours(plan, list(plan.group(in_forward)), hardware)
        self._outcomes: dict[Candidate, _Outcome] = {}

    def fastest(self, may_bucket: bool = True) -> Plan:
        if self._fits(Candidate(0)):
            starts = filter(self._fits, map(Candidate, _PREFETCH_DISTANCES))
            candidates = [self._keeping_most(start, len(self._to_keep)) for start in starts]
        else:
            candidates = self._with_savings()
        if not candidates:
            least = min(self._outcomes.values(), key=lambda outcome: outcome.memory.total)
            raise _refusal(self._budget, least, self._recording.conditions.forwards)
        best = candidates[0]
        for candidate in candidates[1:]:
            if self._beats(candidate, best):
                best = candidate
        if may_bucket and not best.is_split:
            best = self._with_buckets(best)
        return self._carrying(self._outcome(best).plan)

    def _fits(self, candidate: Candidate) -> bool:
        return required(self._outcome(candidate).memory) <= self._budget

    def _beats(self, candidate: Candidate, other: Candidate) -> bool:
        return self._outcome(candidate).seconds < self._outcome(other).seconds * _CLEARLY_FASTER

    def _keeping_most(self, start: Candidate, most: int) -> Candidate:
        return start._replace(kept=_furthest(0, most, lambda n: self._fits(start._replace(kept=n))))

    def _with_buckets(self, plain: Candidate) -> Candidate:
        """Double the buckets while that fits and is faster, even if fewer units can be kept."""
        best, longest = plain, max(map(len, self._neighbours), default=0)
        while best.bucket_size < longest:
            size = 2 * best.bucket_size
            starts = (plain._replace(prefetch=n, kept=0, bucket_size=size) for n in (1, 0))
            start = next(filter(self._fits, starts), None)
            if not start or not self._beats(larger := self._keeping_most(start, plain.kept), best):
                break
            best = larger
        return best

    def _with_savings(self) -> list[Candidate]:
        self._savings = in_line(self._recording, self._plan, self._hardware, self._budget)
        starts = [Candidate(1), Candidate(0)]
        if self._plan.may_regroup and split_units(self._plan) != self._plan:
            starts += [Candidate(1, is_split=True), Candidate(0, is_split=True)]
        candidates, most = [], len(self._savings)
        for start in starts:  # each is slower than the one before, unless it needs fewer savings
            if found := self._saving_least(start, most):
                candidates.append(found)
                most = found.saved - 1
        return candidates

    def _saving_least(self, start: Candidate, most: int) -> Candidate | None:
        def fits_with(count: int) -> bool:
            return self._fits(start._replace(saved=count))

        if most < 0 or not fits_with(most):
            return start if most > 0 and self._fits(start) else None
        return start._replace(saved=_furthest(most, 0, fits_with))

    def _carrying(self, plan: Plan) -> Plan:
        """Spend what is left on microbatches: gather once for all of them, then reduce once."""
        if all(unit.options.reshard_after_forward is not False for unit in plan.units):
            return plan
        for accumulates in (True, False):
            carrying = replace(plan, carried=self._build(plan).kept, accumulates=accumulates)
            later = replace(
                self._recording.conditions, has_gradients=True, has_unsharded_gradients=accumulates
            )
            peak = self._build(carrying).peak(replace(self._recording, conditions=later))
            if required(peak) <= self._budget:
                return carrying
        return plan

    def _outcome(self, candidate: Candidate) -> _Outcome:
        if candidate not in self._outcomes:
            kept = self._to_keep[: candidate.kept]
            plan = _decide(self._plan, candidate.prefetch, kept, self._to_keep)
            plan = with_savings(plan, self._savings[: candidate.saved])
            plan = split_units(plan) if candidate.is_split else plan
            plan = fill_buckets(plan, self._neighbours, candidate.bucket_size)
            step = self._build(plan)
            timeline = step.timeline(self._recording, self._hardware)
            memory = step.peak(self._recording)
            self._outcomes[candidate] = _Outcome(
                plan, memory, timeline.seconds - timeline.optimizer_seconds
            )
        return self._outcomes[candidate]


def _refusal(budget: int, outcome: _Outcome, forwards: float) -> BudgetTooSmall:
    least = outcome.memory
    call = "this call" if forwards == 1 else f"{forwards:g} such forwards before one backward"
    smallest = f"{required(least)} bytes ({format_bytes(required(least), rounds_up=True)})"
    error = BudgetTooSmall(
        f"memory_budget={budget} ({format_bytes(budget)}) is too small for {call}. The smallest "
        f"that fits is {smallest}: {least}, and "
        f"{RESERVE:.0%} in reserve. Raise the budget, or use a smaller batch, more ranks or "
        "smaller units. Options that you set, such as reshard_after_forward=False, are kept."
    )
    error.smallest, error.plan = required(least), outcome.plan
    return error


def _furthest(fitting: int, wanted: int, fits: Callable[[int], bool]) -> int:
    """By bisection, the number nearest to `wanted` that fits, given one that does."""
    if fits(wanted):
        return wanted
    while abs(wanted - fitting) > 1:
        middle = (wanted + fitting) // 2
        fitting, wanted = (middle, wanted) if fits(middle) else (fitting, middle)
    return fitting


def _decide(plan: Plan, prefetch: int, kept: Collection[str], considered: Collection[str]) -> Plan:
    def decide(unit: Unit) -> Unit:
        unit = unit.decide("prefetch", prefetch, "the fastest distance that fits the budget")
        if unit.name in kept:
            unit = unit.decide("reshard_after_forward", False, "the budget has room for it")
        elif unit.name in considered:
            unit = unit.decide("reshard_after_forward", True, "the budget has no room for it")
        return unit

    return replace(plan, units=tuple(map(decide, plan.units)))


def _in_line_to_keep(step: Step, in_forward: Sequence[str]) -> list[str]:
    """In backward's order: its first gathers have the least compute to hide behind."""
    if step.backward is None:
        return []
    # A recompute also reads weights that backward alone does not.
    read = [name for node in ops.compute_nodes(step.backward) for name in ops.weights_of(node)]
    units = step.plan.group([*read, *reversed(in_forward)])
    return [u for u in units if step.plan.by_name[u].options.reshard_after_forward is None]
