"""Spend a memory budget on speed. Pure: the same graphs, sizes and hardware give the same plan.

A candidate is judged by running the real passes and both models on the result, so what a pass
does to memory is never estimated a second way.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from shardpass.passes.compat import storage_id
from shardpass.passes.errors import ShardpassError
from shardpass.passes.estimates.cost import operator_seconds
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.estimates.memory import Memory, format_bytes, predict_peak
from shardpass.passes.estimates.timeline import simulate
from shardpass.passes.ir import ops
from shardpass.passes.ir.modules import is_within, units_around
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.recording import GraphCall, Recording
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.pipeline import recompute_options
from shardpass.passes.step import Step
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


def leanest(plan: Plan) -> Plan:
    """The plan for a step that is not known yet: all that saves memory, at any cost in time."""
    plan = _decide(plan, 0, (), _may_recompute(plan), ())
    return split_units(plan) if plan.may_regroup else plan


class Search:
    """Finds the fastest plan that fits."""

    def __init__(
        self, recording: Recording, plan: Plan, hardware: Hardware, build: Callable[[Plan], Step]
    ) -> None:
        """`build` makes the step graphs under a candidate plan."""
        self._recording, self._plan, self._hardware, self._build = recording, plan, hardware, build
        in_forward = [name for piece in recording.pieces for name in piece.weights]
        self._to_keep = _in_line_to_keep(build(plan), in_forward)
        self._to_recompute = _in_line_to_recompute(recording, plan, hardware)
        self._neighbours = small_neighbours(plan, list(plan.group(in_forward)), hardware)
        self._outcomes: dict[Candidate, _Outcome] = {}

    def fastest(self, budget: int, may_bucket: bool = True) -> Plan:
        def fits(candidate: Candidate) -> bool:
            return required(self._outcome(candidate).memory) <= budget

        if fits(Candidate(0)):
            candidates = [
                Candidate(
                    ahead,
                    _furthest(0, len(self._to_keep), lambda n, a=ahead: fits(Candidate(a, n))),
                )
                for ahead in _PREFETCH_DISTANCES
                if fits(Candidate(ahead))
            ]
        else:
            can_split = self._plan.may_regroup and split_units(self._plan) != self._plan
            candidates, most = [], len(self._to_recompute)
            for is_split, ahead in product((False, True)[: 1 + can_split], (1, 0)):
                # Each of these is slower than the one before, unless it recomputes less.
                if found := self._recomputing(Candidate(ahead, is_split=is_split), most, fits):
                    candidates.append(found)
                    most = found.recomputed - 1
        if not candidates:
            raise refusal(budget, min((o.memory for o in self._outcomes.values()), key=required))
        best = candidates[0]
        for candidate in candidates[1:]:
            if self._beats(candidate, best):
                best = candidate
        if may_bucket and not best.is_split:
            best = self._with_buckets(best, fits)
        return self._carrying(self._outcome(best).plan, budget)

    def _beats(self, candidate: Candidate, other: Candidate) -> bool:
        return self._outcome(candidate).seconds < self._outcome(other).seconds * _CLEARLY_FASTER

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

    def _recomputing(
        self, start: Candidate, most: int, fits: Callable[[Candidate], bool]
    ) -> Candidate | None:
        """The candidate with the least recompute that fits, if any does."""

        def fits_with(count: int) -> bool:
            return fits(start._replace(recomputed=count))

        if most < 0 or not fits_with(most):
            return start if most > 0 and fits(start) else None
        return start._replace(recomputed=_furthest(most, 0, fits_with))

    def _carrying(self, plan: Plan, budget: int) -> Plan:
        """Let what is kept for backward stay for the next microbatch too, if that still fits."""
        if all(unit.options.reshard_after_forward is not False for unit in plan.units):
            return plan
        carrying = replace(plan, carried=self._build(plan).kept)
        conditions = replace(self._recording.conditions, has_gradients=True)
        peak = predict_peak(self._build(carrying), replace(self._recording, conditions=conditions))
        return carrying if required(peak) <= budget else plan

    def _outcome(self, candidate: Candidate) -> _Outcome:
        if candidate not in self._outcomes:
            kept, recomputed = (
                self._to_keep[: candidate.kept],
                self._to_recompute[: candidate.recomputed],
            )
            plan = _decide(self._plan, candidate.prefetch, kept, recomputed, self._to_keep)
            plan = split_units(plan) if candidate.is_split else plan
            plan = fill_buckets(plan, self._neighbours, candidate.bucket_size)
            step = self._build(plan)
            timeline = simulate(step, self._recording, self._hardware)
            memory = predict_peak(step, self._recording)
            self._outcomes[candidate] = _Outcome(
                plan, memory, timeline.seconds - timeline.optimizer_seconds
            )
        return self._outcomes[candidate]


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
    kept: Collection[str],
    recomputed: Collection[str],
    in_line: Collection[str],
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


def _in_line_to_keep(step: Step, in_forward: Sequence[str]) -> list[str]:
    """In backward's order: its first gathers have the least compute to hide behind."""
    if step.backward is None:
        return []
    # A recompute also reads weights that backward alone does not.
    read = [name for node in ops.compute_nodes(step.backward) for name in ops.weights_of(node)]
    units = step.plan.group([*read, *reversed(in_forward)])
    return [u for u in units if step.plan.by_name[u].options.reshard_after_forward is None]


def _may_recompute(plan: Plan) -> set[str]:
    declined = [unit.name for unit in plan.units if unit.name and unit.options.recompute is False]
    return {
        unit.name
        for unit in plan.units
        if unit.name
        and unit.options.recompute is None
        and not any(is_within(unit.name, outer) for outer in declined)
    }


def _in_line_to_recompute(recording: Recording, plan: Plan, hardware: Hardware) -> list[str]:
    """Units that would save memory, with the least time for each byte first."""
    open_units = _may_recompute(plan)
    recomputing = _decide(plan, 0, (), open_units, ())
    seconds, saved, known = defaultdict[str, float](float), Counter[str](), {}
    for call in recording.pieces:
        if isinstance(call, GraphCall) and not call.is_checkpointed:
            options = recompute_options(call.site, recomputing)
            key = call.site.captured, call.sizes, *options.items()
            if key not in known:
                known[key] = _gains(call, options, hardware)
            for inner, (time, nbytes) in known[key].items():
                module = f"{call.site.module}.{inner}".strip(".")
                for unit in units_around(module, open_units)[:1]:
                    seconds[unit] += time
                    saved[unit] += nbytes
    # Among equals the earliest goes first: the last one is needed again at once, and saves nothing.
    useful = [unit for unit in seconds if saved[unit]]
    return sorted(useful, key=lambda unit: float(f"{seconds[unit] / saved[unit]:.0e}"))


def _gains(
    call: GraphCall, options: dict[str, bool | None], hardware: Hardware
) -> dict[str, tuple[float, int]]:
    """For each unit in a trace: the seconds that its recompute takes, and the bytes saved."""
    halves = call.site.captured.halves
    repeatable, sizes = Repeatable(halves, options), Sizes(halves.forward, dict(call.sizes))
    units = {n: found.unit for n in halves.forward.nodes if (found := repeatable.call_of(n))}
    seconds, saved = defaultdict[str, float](float), Counter[str]()
    for node, unit in units.items():
        seconds[unit] += operator_seconds(node, sizes, hardware)
    kept = {storage_id(t): (units[n], t) for n in halves.saved if n in units for t in tensors_of(n)}
    for unit, tensor in kept.values():
        saved[unit] += sizes.allocated(tensor)
    return {unit: (seconds[unit], saved[unit]) for unit in seconds}
