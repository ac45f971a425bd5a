"""Picks the program for each call of a captured graph: under a budget, one that fits its sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardpass import compat
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.estimates.memory import Conditions, Run, predict_peak
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.sizes import Sizes, size_inputs
from shardpass.passes.planning.budget import Search, plan_for_parts, required

from .inductor import Stretches
from .program import Program, draft
from .trace import Trace

if TYPE_CHECKING:
    from shardpass.execution.model import ShardedModel


def conditions_of(model: ShardedModel) -> Conditions:
    shards = model.engine.shards.values()
    conditions = Conditions(
        frozenset(shard.name for shard in shards if shard.param.requires_grad),
        model.settings.optimizer_slots,
        any(shard.param.grad is not None for shard in shards),
        model.engine.group.link.pool.device.type,
        is_compiled=model.settings.backend != "eager",
    )
    return replace(conditions, **model.planner.assumed)


class Planner:
    """What the graphs of one model share."""

    def __init__(self, hardware: Hardware | None, backend: str, **assumed: Any) -> None:
        """`assumed` has `Conditions` of a job elsewhere, to plan for instead of this process's."""
        self.hardware, self.assumed = hardware or Hardware(), assumed
        self.stretches = Stretches() if backend == "inductor" else None
        self._for_parts: dict[Conditions, Plan] = {}

    def plan_for_parts(self, model: ShardedModel) -> Plan:
        """The plan for a call that is not one pair of graphs."""
        budget = model.settings.memory_budget
        if budget is None:
            return model.plan
        # Gradients come to exist during any backward, so one plan serves all microbatches.
        conditions = replace(_conditions_of_call(model), has_gradients=True)
        if conditions not in self._for_parts:
            self._for_parts[conditions] = plan_for_parts(model.plan, conditions, budget)
        return self._for_parts[conditions]

    def before_eager_read(self, model: ShardedModel) -> None:
        if model.record and model.record.plan is None:
            _follow(model, self.plan_for_parts(model))


def _conditions_of_call(model: ShardedModel) -> Conditions:
    record = model.record
    if record is None:
        return conditions_of(model)
    record.conditions = record.conditions or conditions_of(model)
    return record.conditions


def _follow(model: ShardedModel, plan: Plan) -> None:
    assert model.record is not None
    _conditions_of_call(model)
    model.record.plan = plan
    model.residency.follow(plan)


class Programs:
    """One captured graph, bound to the weights of one place in the model."""

    def __init__(self, trace: Trace, names: Mapping[int, str], model: ShardedModel) -> None:
        self._trace, self._names = trace, names
        self._size_inputs = list(size_inputs(trace.halves.forward))
        is_first = not (model.record and (model.record.runs or model.record.eager_reads))
        has_all_weights = len(names) == len(model.plan.owner)
        self._is_whole_call = is_first and (has_all_weights or not model.compiler.log.breaks)
        self._program: Program | None = None
        self._may_bucket = True
        #: Calls for which the program is known to fit the budget.
        self._fitting: list[tuple[Conditions, list[int]]] = []

    def choose(self, model: ShardedModel, inputs: Sequence[Any]) -> Program:
        is_in_backward = compat.graph_task_id() != -1
        if is_in_backward and self._program:
            return self._program  # checkpointing needs the tensors saved that forward saved
        numbers = {index: int(inputs[index]) for index in self._size_inputs}
        if model.settings.memory_budget is not None and self._is_whole_call:
            program = self._within_budget(model, numbers, model.settings.memory_budget)
        else:
            program = self._under(model.planner.plan_for_parts(model), model)
        if model.record and not is_in_backward:
            model.record.runs.append((program, numbers))
            if model.record.plan is None:
                _follow(model, program.plan)
        return program

    def _under(self, plan: Plan, model: ShardedModel) -> Program:
        if self._program is None or self._program.plan is not plan:
            self._program = Program(self._trace, self._names, plan, model.planner.stretches)
            self._fitting.clear()
        return self._program

    def _within_budget(self, model: ShardedModel, numbers: dict[int, int], budget: int) -> Program:
        """A plan stays while it fits. To go back and forth would cost more than it gains."""
        conditions, values = _conditions_of_call(model), list(numbers.values())
        if self._may_bucket and model.engine.buckets_differ:
            # Ranks that serve each other's buckets move those weights twice. All plan anew.
            self._may_bucket, self._program = False, None
        program = self._program
        if program and any(
            known == conditions and all(map(int.__le__, values, largest))
            for known, largest in self._fitting
        ):
            return program
        halves, names = self._trace.halves, self._names
        sizes = Sizes(halves.forward, numbers)

        def schedule(plan: Plan) -> Run:
            return draft(self._trace, names, plan, sizes)

        if program is None or budget < required(
            predict_peak(program.plan, [program.run(sizes)], conditions)
        ):
            hardware = model.planner.hardware
            search = Search(halves, names, model.plan, sizes, hardware, conditions, schedule)
            program = self._under(search.fastest(budget, self._may_bucket), model)
        self._fitting.insert(0, (conditions, values))
        return program
