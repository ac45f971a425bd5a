"""Which step a call is expected to take, and the planned graphs for it."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from cachetools import LRUCache

from shardpass.errors import log
from shardpass.passes.estimates.footprint import footprint_of
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.estimates.memory import Memory, peak_of
from shardpass.passes.estimates.traffic import shard_bytes
from shardpass.passes.ir.plan import Context, Plan
from shardpass.passes.ir.recording import (
    Beside,
    Conditions,
    GraphCall,
    Piece,
    Recording,
    covers,
    path_of,
)
from shardpass.passes.pipeline import bind
from shardpass.passes.step import Schedule, Step, build_step, draft, likely_backward, piece_graph
from shardpass.runtime.executor import Executable

from .buckets import default_buckets
from .budget import BudgetTooSmall, Search, least_memory, required
from .savings import offloads, with_savings

# Of paths and plans, for a model that takes ever new ones.
_MOST_REMEMBERED = 32
_MOST_PIECES, _MOST_CALLS = 2**14, 2**8
#: The backward that last followed a forward, and whether that is to be expected again.
_Backward = tuple[tuple[Piece, ...], bool | None]
_TOO_LATE = (
    "That counts what the step's other calls hold, and as unforeseen the tensors that no graph of "
    "this model shows. The call goes on over the budget, with the plan that needs the least."
)


@dataclass
class _History:
    """The calls of one kind. After two that differ, it takes two alike to expect a third."""

    path: Hashable = None
    #: Dynamo may take another way through code once it has seen all of it.
    was_captured: bool = True
    #: The latest first. Under a budget, each serves only inputs up to its own sizes.
    expected: list[Recording] = field(default_factory=list)


@dataclass
class _Planned:
    step: Step
    #: The sizes of the calls for which the step is known to fit the budget, the latest first.
    fitting: dict[Conditions, list[tuple[int, ...]]]


class _Need(NamedTuple):
    sizes: tuple[int, ...]
    #: The elements of the call's inputs, if they are known.
    size: int
    peak: Memory
    #: The activations at the end of forward.
    left: int


class Planner:
    def __init__(
        self,
        plan: Plan,
        budget: int | None,
        hardware: Hardware,
        schedule: Schedule,
        has_passes: bool,
    ) -> None:
        """`schedule` runs all passes on a graph, with the user's, and makes it ready to run."""
        self.budget, self.hardware = budget, hardware
        self._schedule, self._has_passes = schedule, has_passes
        self._set_plan(plan)
        self._in_effect, self.may_bucket = self.fallback, True
        #: For training and for evaluation, whose graphs a pass of the user's may each fail on.
        self._has_tried_passes: set[bool] = set()
        most = _MOST_REMEMBERED + len(plan.units)  # a loop may call each block itself
        self._histories: LRUCache[Hashable, _History] = LRUCache(most)
        self._backwards: LRUCache[Hashable, _Backward] = LRUCache(most)
        self._planned: LRUCache[Hashable, _Planned] = LRUCache(most)
        self._plan_for_path: LRUCache[Hashable, Plan] = LRUCache(most)
        self._piece_graphs: LRUCache[Hashable, tuple[Plan, Executable]] = LRUCache(_MOST_PIECES)
        self._one_graph: set[Hashable] = set()
        self._needs: LRUCache[Hashable, _Need] = LRUCache(_MOST_CALLS)
        self._most = Memory()
        self.has_seen_backward = False
        #: Whether the budget was too small for the latest call.
        self.was_refused = False
        #: The latest forward call, and whether it ran by its plan.
        self.latest: Recording | None = None
        self.was_planned = False
        #: The latest one that a backward may come for, with the step that it kept to.
        self.trained: tuple[Recording, Step | None] | None = None

    @property
    def latest_plan(self) -> Plan:
        """The one that the latest training call ran by."""
        return self.trained[1].plan if self.trained and self.trained[1] else self.fallback

    def start_over(self, plan: Plan) -> None:
        """Between calls, with other options for the same units. Traces stay."""
        if plan == self.plan:
            return
        self._set_plan(plan)
        self.trained = None
        for table in (self._planned, self._plan_for_path, self._piece_graphs):
            table.clear()

    def _set_plan(self, plan: Plan) -> None:
        self.plan = plan
        #: The decisions for a step that is not known yet, and the same with activations offloaded.
        self.fallback = self._offloading = plan
        if self.budget is not None:
            self.fallback = least_memory(plan, self.budget)
            self._offloading = with_savings(self.fallback, offloads(self.fallback))

    @cached_property
    def _shard_bytes(self) -> Counter[str]:
        weights = (weight for unit in self.plan.units for weight in unit.weights)
        return Counter({w.name: shard_bytes(w, self.plan.world_size) for w in weights})

    def half_the_room(self, conditions: Conditions) -> int:
        """Of what the budget leaves beside shards, gradients and the optimizer's state."""
        assert self.budget is not None
        trainable = sum(map(self._shard_bytes.__getitem__, conditions.trainable))
        state = self._shard_bytes.total() + (1 + conditions.optimizer_slots) * trainable
        return (self.budget - state) // 2

    def fallback_for(self, conditions: Conditions, activations: int) -> Plan:
        """With activations moved to the host, once they take half of the room."""
        if self.budget is None or conditions.device_type == "cpu":
            return self.fallback
        return self._offloading if activations > self.half_the_room(conditions) else self.fallback

    def piece_graph(self, piece: Piece, plan: Plan, phase: str, may_keep: bool) -> Executable:
        """For a piece that no step graph expects. A captured one keeps the regions of `plan`."""
        key = piece, id(plan), phase, may_keep  # to compare plans would take longer than the piece
        if key not in self._piece_graphs:
            used, kept = plan if plan is self._offloading else self.fallback, []
            if may_keep:
                units = map(used.by_name.__getitem__, used.group(piece.weights))
                kept = [unit.name for unit in units if unit.options.reshard_after_forward is False]
            context = Context(used, phase, frozenset(kept), is_planned=False)
            self._piece_graphs[key] = plan, piece_graph(piece, plan, context, self._schedule)
        return self._piece_graphs[key][1]

    def switch_to(self, plan: Plan) -> bool:
        """A forward is about to run by this plan. Returns whether the last one had another."""
        earlier, self._in_effect = self._in_effect, plan
        return plan is not earlier and plan != earlier

    def is_known(self, call: Recording) -> bool:
        """Whether a call's way through the model can be told before it has run."""
        return call.kind in self._one_graph or self.expected(call) is not None

    def expected(self, call: Recording) -> Recording | None:
        """An earlier call that one with this kind and these shapes is likely to repeat."""
        if history := self._histories.get(call.kind):
            for earlier in history.expected:
                if self.budget is None or covers(earlier.shapes, call.shapes):
                    return earlier
        return None

    def learn(self, call: Recording, step: Step | None) -> None:
        """Take note of a finished forward, and of the step graph that it kept to, if any.

        Raises if the budget or a pass is bound to fail.
        """
        self.was_refused = False
        if call.is_one_graph:
            self._one_graph.add(call.kind)
        else:
            self._one_graph.discard(call.kind)
            self._learn_path(call, was_planned=step is not None)
        self.latest, self.was_planned = call, step is not None
        if call.is_training:
            self.trained = call, step

    def _learn_path(self, call: Recording, was_planned: bool) -> None:
        path, expected = path_of(call.pieces), self.expected(call)
        history = self._histories.setdefault(call.kind, _History())
        is_steady = (history.path == path or history.was_captured) and not call.has_backward_inside
        if history.path != path or not is_steady:
            history.expected.clear()
        history.path, history.was_captured = path, call.has_new_graphs
        if expected and was_planned:
            if self.budget:
                call.outside = replace(expected.outside, logits_made_by=call.outside.logits_made_by)
            if self.budget and call.shapes != expected.shapes:
                return
        elif self._has_passes and call.is_training not in self._has_tried_passes:
            self.step_for(call)
            self._has_tried_passes.add(call.is_training)
        elif (
            self.budget is not None and required(self._as_run(call, None).peak(call)) > self.budget
        ):
            self.step_for(call)
        others = [earlier for earlier in history.expected if earlier is not expected]
        if is_steady and (self.budget is None or call.outside.has_eager):
            history.expected = [call, *others][:_MOST_REMEMBERED]
        elif expected and not self.is_within(call.pieces, expected.pieces):
            history.expected = others

    def is_within(self, pieces: Sequence[Piece], planned: Sequence[Piece]) -> bool:
        """Whether no piece has a trace that needs more memory than the one that was planned for."""
        return all(
            _is_same(ours, theirs) or _bytes_left(ours, self.plan) <= _bytes_left(theirs, self.plan)
            for ours, theirs in zip(pieces, planned, strict=False)
        )

    def learn_backward(self, call: Recording, pieces: Sequence[Piece]) -> None:
        earlier, was_seen = self._backwards.get(tuple(call.pieces), ((), None))
        is_steady = was_seen is None or path_of(earlier) == path_of(pieces)
        self._backwards[tuple(call.pieces)] = tuple(pieces), is_steady

    def expects_backward(self, call: Recording) -> bool:
        return self._backwards.get(tuple(call.pieces), ((), None))[1] is not False

    def step_for(self, call: Recording) -> Step:
        """A plan stays while it fits. To go back and forth would cost more than it gains."""
        backward = self._backward_of(call)
        key = tuple(call.pieces), call.is_one_graph, backward, self.may_bucket
        planned = self._planned.get(key)
        if planned is None or not self._fits(planned, call):
            start = time.monotonic()
            planned = _Planned(self._plan(call, backward), {call.conditions: [call.sizes]})
            self._planned[key] = planned
            log.info("Planned a step in %.2f s.", time.monotonic() - start)
        return planned.step

    def is_too_early(self, step: Step, call: Recording) -> bool:
        """Until a backward has come, more may follow a forward than the step has room for."""
        conditions = call.conditions
        if self.budget is None or self.has_seen_backward or not step.backward:
            return False
        # A call of a part of the model is likely to be followed by calls of the rest.
        read = step.plan.group(call.weights)
        parts = len({unit.travels_as for unit in step.plan.units if unit.weights}) // len(read)
        forwards = (conditions.forwards + 1) * max(parts, 1)
        more = replace(call, conditions=replace(conditions, forwards=forwards))
        if required(peak := step.peak(more)) <= self.budget and conditions.others.are_known:
            return False
        return self._as_run(call, None).peak(more).total < peak.total

    def predicted(self) -> Memory | None:
        """The peak of the latest step, by the graphs that it ran."""
        call, step = self.trained or (None, None)
        return self._as_run(call, step).peak(call) if call else None

    def most_needed(self) -> Memory:
        """For other models to leave room for: the highest peak of any call so far."""
        calls = [self.trained] if self.trained else []
        if self.latest and not self.latest.is_training:  # which can always do with the least
            calls.append((self.latest, None))
        for call, step in calls:
            peak = self._need(call, step).peak
            self._most = peak_of([self._most, peak if self.trained else replace(peak, optimizer=0)])
        return self._most

    def activations_of(self, call: Recording, step: Step | None, size: int) -> tuple[int, int]:
        """What a call leaves for backward, and the most that it needs on top of that."""
        need = self._need(call, step, size)
        share = min(size / need.size, 1) if need.size else 1
        left = need.left if call.is_training else 0
        return int(left * share), int(max(need.peak.activations - left, 0) * share)

    def _need(self, call: Recording, step: Step | None, size: int = 0) -> _Need:
        """Of the largest call with these pieces and this plan."""
        key = tuple(call.pieces), step
        known = self._needs.get(key)
        if known is None or not covers(known.sizes, call.sizes):
            built = self._as_run(call, step)
            course = built.memory_course(replace(call, conditions=call.conditions.alone))
            left = course[len(built.forward.nodes) - 1].activations
            known = self._needs[key] = _Need(call.sizes, size, peak_of(course), left)
        return known

    def _as_run(self, call: Recording, step: Step | None) -> Step:
        """By a step's plan, or else unplanned. The step itself may be for other traces."""
        return build_step(call, self._backward_of(call), step.plan if step else self.fallback)

    def _backward_of(self, call: Recording) -> tuple[Piece, ...]:
        key = tuple(call.pieces)
        if key not in self._backwards:
            self._backwards[key] = likely_backward(call, self.plan), None
        return self._backwards[key][0]

    def _fits(self, planned: _Planned, call: Recording) -> bool:
        if self.budget is None:
            return True
        known = planned.fitting.setdefault(call.conditions, [])
        if not any(covers(sizes, call.sizes) for sizes in known):
            if required(planned.step.peak(call)) > self.budget:
                return False
            known.insert(0, call.sizes)
        return True

    def _plan(self, call: Recording, backward: Sequence[Piece]) -> Step:
        build = partial(build_step, call, backward)
        if self.budget is None:
            plan = self.plan
            if self.may_bucket:
                plan = default_buckets(plan, list(plan.group(call.weights)), self.hardware)
            if plan.carried:  # the user's wish, which holds for the buckets too
                plan = replace(plan, carried=frozenset(plan.by_name))
            return build(plan, self._schedule)
        # Other traces on the same path first try its plan. The user's passes join the search only
        # if they take its result over the budget.
        path = path_of(call.pieces), call.is_training, self.may_bucket
        if known := self._plan_for_path.get(path):
            step = build(known, self._schedule)
            if required(step.peak(call)) <= self.budget:
                return step
        for schedule in (draft, self._schedule):
            measured = partial(build, schedule=schedule)
            search = Search(call, self.plan, self.hardware, measured, self.budget)
            try:
                plan = search.fastest(self.may_bucket)
            except BudgetTooSmall as error:
                if schedule is draft and self._has_passes:  # they change what the smallest is
                    continue
                step = build(error.plan, self._schedule)
                foreseen = replace(call.conditions, beside=Beside(), unforeseen=0)
                if required(step.peak(replace(call, conditions=foreseen))) > self.budget:
                    self.was_refused = True
                    raise
                warnings.warn(f"{error} {_TOO_LATE}", stacklevel=1)
                return step
            self._plan_for_path[path] = plan
            step = build(plan, self._schedule)
            if required(step.peak(call)) <= self.budget:
                break
        return step


def _is_same(ours: Piece, theirs: Piece) -> bool:
    return ours == theirs and getattr(ours, "sizes", ()) == getattr(theirs, "sizes", ())


def _bytes_left(piece: Piece, plan: Plan) -> int:
    if not isinstance(piece, GraphCall):
        return 0
    footprint = footprint_of(bind(piece, plan).program, piece.sizes)
    return footprint.saved + footprint.results
