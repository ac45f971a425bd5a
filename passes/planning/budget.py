"""Spend a memory budget on speed. Pure: the same graphs, sizes and hardware give the same plan.

A candidate is judged by running the real passes and both models on the result, so what a pass
does to memory is never estimated a second way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from shardpass.passes.compat import storage_id
from shardpass.passes.errors import ShardpassError
from shardpass.passes.estimates import cost
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.estimates.memory import Conditions, Memory, Run, format_bytes, predict_peak
from shardpass.passes.estimates.timeline import simulate
from shardpass.passes.ir import ops
from shardpass.passes.ir.partition import Halves
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.pipeline import names_read
from shardpass.passes.transforms.recompute import Repeatable

from .buckets import fill_buckets, small_neighbours
from .split import split_units

# The default comes first, and stays unless another is clearly faster.
_PREFETCH_DISTANCES = (1, 2, 0)
_CLEARLY_FASTER = 0.99
#: The part of a budget that is left for what kernels allocate inside themselves.
RESERVE = 0.02


class BudgetTooSmall(ShardpassError):
    #: The smallest budget that the call would fit in.
    smallest: int


class Candidate(NamedTuple):
    prefetch: int
    #: How many units keep their weights, and how many recompute, of those in line for it.
    kept: int = 0
    recomputed: int = 0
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


class Search:
    """Finds the fastest plan that fits, for a call that is one pair of graphs."""

    def __init__(
        self,
        halves: Halves,
        names: Mapping[int, str],
        plan: Plan,
        sizes: Sizes,
        hardware: Hardware,
        conditions: Conditions,
        schedule: Callable[[Plan], Run],
    ) -> None:
        """`schedule` runs the passes on `halves` under a candidate plan."""
        self._plan, self._hardware = plan, hardware
        self._conditions, self._schedule = conditions, schedule
        self._to_keep = _in_line_to_keep(halves, names, plan)
        self._to_recompute = _in_line_to_recompute(halves, names, plan, sizes, hardware)
        in_forward = list(plan.group(names_read(halves.forward, names)))
        self._neighbours = small_neighbours(plan, in_forward, hardware)
        self._outcomes: dict[Candidate, _Outcome] = {}

    def fastest(self, budget: int, may_bucket: bool = True) -> Plan:
        def fits(choice: Candidate) -> bool:
            return required(self._outcome(choice).memory) <= budget

        if fits(Candidate(0)):
            choices = [
                Candidate(
                    ahead,
                    _furthest(0, len(self._to_keep), lambda n, a=ahead: fits(Candidate(a, n))),
                )
                for ahead in _PREFETCH_DISTANCES
                if fits(Candidate(ahead))
            ]
        else:
            can_split = self._plan.may_regroup and split_units(self._plan) != self._plan
            starts = [
                Candidate(ahead, is_split=is_split)
                for is_split in (False, True)[: 1 + can_split]
                for ahead in (1, 0)
            ]
            choices = [found for start in starts if (found := self._recomputing(start, fits))]
        if not choices:
            raise refusal(budget, min((o.memory for o in self._outcomes.values()), key=required))
        best = choices[0]
        for choice in choices[1:]:
            if self._beats(choice, best):
                best = choice
        if may_bucket and not best.is_split:
            best = self._with_buckets(best, fits)
        return self._carrying(self._outcome(best).plan, budget)

    def _beats(self, choice: Candidate, other: Candidate) -> bool:
        return self._outcome(choice).seconds < self._outcome(other).seconds * _CLEARLY_FASTER

    def _with_buckets(self, plain: Candidate, fits: Callable[[Candidate], bool]) -> Candidate:
        """Double the buckets while that fits and is faster, even if fewer units can be kept."""

        def keeping_most(start: Candidate) -> Candidate:
            kept = _furthest(0, plain.kept, lambda n: fits(start._replace(kept=n)))
            return start._replace(kept=kept)

        best, longest = plain, max(map(len, self._neighbours), default=0)
        while best.bucket_size < longest:
            size = 2 * best.bucket_size
            starts = (plain._replace(prefetch=n, kept=0, bucket_size=size) for n in (1, 0))
            start = next(filter(fits, starts), None)
            if start is None or not self._beats(larger := keeping_most(start), best):
                break
            best = larger
        return best

    def _recomputing(self, start: Candidate, fits: Callable[[Candidate], bool]) -> Candidate | None:
        """The choice with the least recompute that fits, if any does."""

        def fits_with(count: int) -> bool:
            return fits(start._replace(recomputed=count))

        if fits(start):
            return start
        most = len(self._to_recompute)
        return start._replace(recomputed=_furthest(most, 1, fits_with)) if fits_with(most) else None

    def _carrying(self, plan: Plan, budget: int) -> Plan:
        """Let what is kept for backward stay for the next microbatch too, if that still fits."""
        if all(unit.options.reshard_after_forward is not False for unit in plan.units):
            return plan
        run = self._schedule(plan)
        carrying = replace(
            plan, carried=frozenset(map(ops.unit_of, ops.find(run.forward, ops.keep)))
        )
        accumulating = replace(self._conditions, has_gradients=True)
        return carrying if required(predict_peak(carrying, [run], accumulating)) <= budget else plan

    def _outcome(self, choice: Candidate) -> _Outcome:
        if choice not in self._outcomes:
            kept, recomputed = self._to_keep[: choice.kept], self._to_recompute[: choice.recomputed]
            plan = _decide(self._plan, choice.prefetch, kept, recomputed, self._to_keep)
            plan = split_units(plan) if choice.is_split else plan
            plan = fill_buckets(plan, self._neighbours, choice.bucket_size)
            run = self._schedule(plan)
            timeline = simulate(plan, [run], self._conditions, self._hardware)
            memory = predict_peak(plan, [run], self._conditions)
            self._outcomes[choice] = _Outcome(
                plan, memory, timeline.seconds - timeline.optimizer_seconds
            )
        return self._outcomes[choice]


def plan_for_parts(plan: Plan, conditions: Conditions, budget: int) -> Plan:
    """For a call in several graphs or with eager code, whose activations no graph shows.

    The budget bounds shards, gradients, optimizer state and whole weights. Of the room that is
    then left, half goes to keeping units gathered, and half is left for the activations.
    """
    in_line = [u.name for u in reversed(plan.units) if u.options.reshard_after_forward is None]

    def candidate(prefetch: int, kept: int = 0) -> Plan:
        return _decide(plan, prefetch, in_line[:kept], (), in_line)

    def held(candidate: Plan) -> Memory:
        return predict_peak(candidate, [], conditions, eager=list(plan.by_name))

    ahead = next((n for n in (1, 0) if required(held(candidate(n))) <= budget), None)
    if ahead is None:
        raise refusal(budget, held(candidate(0)))
    limit = (required(held(candidate(ahead))) + budget) // 2
    kept = _furthest(0, len(in_line), lambda n: required(held(candidate(ahead, n))) <= limit)
    return candidate(ahead, kept)


def refusal(budget: int, least: Memory) -> BudgetTooSmall:
    error = BudgetTooSmall(
        f"memory_budget={budget} ({format_bytes(budget)}) is too small for this call. The smallest "
        f"that fits is {required(least)} bytes ({format_bytes(required(least))}): {least}, and "
        f"{RESERVE:.0%} in reserve. Raise the budget, or use a smaller batch, more ranks or "
        "smaller units. Options that you set, such as reshard_after_forward=False, are kept."
    )
    error.smallest = required(least)
    return error


def _furthest(fitting: int, wanted: int, fits: Callable[..., bool]) -> int:
    """By bisection, the number nearest to `wanted` that fits, given one that does."""
    if fits(wanted):
        return wanted
    while abs(wanted - fitting) > 1:
        middle = (wanted + fitting) // 2
        fitting, wanted = (middle, wanted) if fits(middle) else (fitting, middle)
    return fitting


def _decide(
    plan: Plan,
    prefetch: int,
    kept: Sequence[str],
    recomputed: Sequence[str],
    in_line: Sequence[str],
) -> Plan:
    def decide(unit: Unit) -> Unit:
        unit = unit.decide("prefetch", prefetch, "the fastest distance that fits the budget")
        if unit.name in kept:
            unit = unit.decide("reshard_after_forward", False, "the budget has room for it")
        elif unit.name in in_line:
            unit = unit.decide("reshard_after_forward", True, "the budget has no room for it")
        if unit.name in recomputed:
            unit = unit.decide("recompute", True, "the fastest way to fit the budget")
        return unit

    return replace(plan, units=tuple(map(decide, plan.units)))


def _in_line_to_keep(halves: Halves, names: Mapping[int, str], plan: Plan) -> list[str]:
    """In backward's order: its first gathers have the least compute to hide behind."""
    if halves.backward is None:
        return []
    # A recompute also reads weights that backward alone does not.
    read = [*names_read(halves.backward, names), *reversed(names_read(halves.forward, names))]
    return [u for u in plan.group(read) if plan.by_name[u].options.reshard_after_forward is None]


def _in_line_to_recompute(
    halves: Halves, names: Mapping[int, str], plan: Plan, sizes: Sizes, hardware: Hardware
) -> list[str]:
    """Units that would save memory, with the least time for each byte first."""
    declined = [unit.name for unit in plan.units if unit.options.recompute is False]
    open_units = [
        unit.name
        for unit in plan.units
        if unit.name
        and unit.options.recompute is None
        and not any(unit.name.startswith(f"{outer}.") for outer in declined)
    ]
    repeatable = Repeatable(halves, names, _decide(plan, 0, (), open_units, ()))

    def unit_of(node: fx.Node) -> str | None:
        region = repeatable.region_of(node)
        return region.unit if region else None

    seconds, saved = dict[str | None, float](), Counter[str | None]()
    for node in halves.forward.nodes:
        unit = unit_of(node)
        seconds[unit] = seconds.get(unit, 0.0) + cost.operator_seconds(node, sizes, hardware)
    allocations = {storage_id(t): (unit_of(n), t) for n in halves.saved for t in tensors_of(n)}
    for unit, tensor in allocations.values():
        saved[unit] += sizes.allocated(tensor)
    # Among equals the earliest goes first: the last one is needed again at once, and saves nothing.
    useful = [unit for unit in seconds if unit is not None and unit in open_units and saved[unit]]
    return sorted(useful, key=lambda unit: float(f"{seconds[unit] / saved[unit]:.0e}"))
