"""The steps of one model: records what each call does, and runs it by its plan if it has one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from shardpass import compat
from shardpass.capture.lowering import Lowered, Lowering
from shardpass.options import Settings
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import (
    Collect,
    Conditions,
    EagerRead,
    GraphCall,
    Piece,
    Recording,
)
from shardpass.passes.ir.region import Region
from shardpass.passes.pipeline import bind
from shardpass.passes.planning.planner import Planner
from shardpass.passes.step import Step, compute_of
from shardpass.runtime.activations import Parcel
from shardpass.runtime.engine import Engine
from shardpass.runtime.executor import Executor
from shardpass.runtime.weight_cache import Role

from .outputs import shapes_in, tensors_in
from .tracker import Tracker

UNCAPTURED = "Dynamo did not capture the code that reads these weights"


class Steps:
    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        settings: Settings,
        hardware: Hardware,
        is_dry: bool = False,
    ) -> None:
        self._engine, self._settings, self._is_dry = engine, settings, is_dry
        self._lowering = Lowering(settings.passes, may_compile=not is_dry)
        budget, schedule = settings.memory_budget, self._lowering.schedule
        self.planner = Planner(plan, budget, hardware, schedule, bool(settings.passes))
        # One spare, so that eager code that alternates between two units does not thrash.
        self.executor = Executor(engine, self.planner.lean, spare=int(budget is None))
        self.run_region: Callable[[Lowered, list[Any], bool], Any] = Lowered.run
        #: `Conditions` of a job elsewhere, to plan for instead of this process's.
        self.assumed: dict[str, Any] = {}
        #: The latest forward call, and whether it ran by its plan.
        self.latest: Recording | None = None
        self.was_planned = False
        #: How many graphs have got to send their tokens. The same on all ranks.
        self.votes = 0
        self._one_graph: set[Hashable] = set()
        # The forward call that is under way, the earlier one that it should repeat, and its step.
        self._forward: tuple[Recording, Tracker] | None = None
        self._obstacle = ""
        self._expected: Recording | None = None
        self._step: Step | None = None
        # The latest forward that backward may come for, and the pieces of a running backward.
        self._trained: tuple[Recording, Step | None] | None = None
        self._backward: list[Piece] | None = None

    def replan(self, plan: Plan) -> None:
        """Between calls, with other options for the same units. Traces stay."""
        if plan != self.planner.plan:
            self.planner.start_over(plan)
            self.executor.lean, self._trained = self.planner.lean, None

    @property
    def carries_weights(self) -> bool:
        return bool(self._step and self._step.plan.carried)

    def conditions(self) -> Conditions:
        shards = self._engine.shards.values()
        with compat.without_subclasses():
            trainable = frozenset(shard.name for shard in shards if shard.param.requires_grad)
        found: dict[str, Any] = {
            "trainable": trainable,
            "optimizer_slots": self._settings.optimizer_slots,
            "has_gradients": any(shard.param.grad is not None for shard in shards),
            "has_whole_gradients": self._engine.adds_up,
            "device_type": self._engine.group.link.pool.device.type,
        }
        return Conditions(**found | self.assumed)

    def has_room_for_all_weights(self) -> bool:
        """For calls without gradients, whose cache and activations no plan knows."""
        if self.planner.budget is None:
            return False
        needed = sum(shard.numel * shard.dtype.itemsize for shard in self._engine.shards.values())
        return needed <= self.planner.half_the_room(self.conditions())

    def forward(
        self, kind: Hashable, inputs: Any, run: Callable[[Recording], Any], obstacle: str = ""
    ) -> Any:
        """Make a call of the model, and learn from it for the next of its `kind`.

        `obstacle` says why nothing of it will be captured, if that is so.
        """
        tensors, is_training = list(tensors_in(inputs)), torch.is_grad_enabled()
        kind, self._obstacle = (kind, is_training, obstacle), obstacle
        call = Recording(self.conditions(), kind, shapes_in(inputs), is_training)
        self.planner.may_bucket = not self._engine.buckets_differ
        self._expected, self._step = self.planner.expected(call), None
        is_unknown = not (self._expected or call.kind in self._one_graph)
        call.outside.has_eager = self._is_dry or (is_unknown and self.planner.budget is not None)
        tracker = Tracker(call.outside, self._engine.group.link.pool.device, is_training)
        tracker.note(tensors, is_lasting=True)
        self._forward, output = (call, tracker), None
        try:
            with tracker if call.outside.has_eager else nullcontext():
                output = run(call)
            with compat.outside_transforms():
                step = self._step if self.executor.finish() else None
        finally:
            self._forward = None
            self.executor.host.settle()
            self.executor.leave(succeeded=False)
            tracker.begin(2 * len(call.pieces))
            tracker.close(tensors_in(output))
        if call.pieces:
            self._learn(call, step)
        return output

    def _learn(self, call: Recording, step: Step | None) -> None:
        (self._one_graph.add if call.is_one_graph else self._one_graph.discard)(call.kind)
        self.planner.learn(call, was_planned=step is not None)
        self.latest, self.was_planned = call, step is not None
        if call.is_training:
            self._trained = call, step

    def begin_backward(self) -> None:
        self.executor.leave()
        self.executor.cache.drop(Role.KEPT, Role.CARRIED)
        self._backward = []
        if self._forward:
            self._forward[0].has_backward_inside = True

    def end_backward(self, succeeded: bool) -> None:
        pieces, self._backward = self._backward, None
        try:
            if succeeded:
                self.executor.finish()
        finally:
            self.executor.host.settle()
            self.executor.leave(succeeded=False)
        if succeeded and pieces and self._trained and not self._forward:
            self.planner.learn_backward(self._trained[0], pieces)

    def begin_graph(self, call: GraphCall, inputs: Iterable[Any], plan: Plan | None = None) -> Plan:
        """Returns the plan that the call runs under. A backward names its forward's."""
        self._begin(call, inputs, plan)
        return plan or (
            self._step.plan if self._step and self.executor.is_following else self.planner.lean
        )

    def vote(self, call: GraphCall, plan: Plan, is_willing: bool = True, undoing: int = 0) -> bool:
        """Whether all ranks have begun this graph. A backward names the vote of its forward."""
        bound = bind(call, plan)
        assert bound.vote is not None
        claim = f"{bound.claim} {undoing}"
        is_granted = is_willing and self.executor.vote(bound.vote, call.weights, claim)
        self.votes += is_granted
        if not is_granted:
            self.executor.leave()
            if self._backward is not None:
                self._backward.pop()
            elif self._forward:
                self._forward[0].pieces.pop()
                self._forward[1].is_paused = False
        return is_granted

    def is_offloading(self, call: GraphCall, plan: Plan) -> bool:
        """A call with no plan moves activations only once they take a good part of the budget."""
        if not self._forward or self._backward is not None or self._is_dry:
            return False
        recording, tracker = self._forward
        if plan is self.planner.lean and self.planner.budget is not None:
            plan = self.planner.lean_for(recording.conditions, tracker.nbytes)
        return call.is_offloaded_by(plan)

    def offload(self, module: str, tensors: Sequence[Tensor]) -> Parcel:
        assert self._forward is not None
        self._forward[1].note_moved(tensors)
        self.executor.host.add(parcel := Parcel(module, tensors))
        if not self.executor.is_following:
            self.executor.host.send()
        return parcel

    def run_graph(
        self,
        call: GraphCall,
        plan: Plan,
        values: dict[fx.Node, Any],
        on_outputs: Callable[[list[Any]], None] | None = None,
    ) -> list[Any]:
        """Run a captured graph's regions. This empties `values`, so that each dies when it can.

        `on_outputs` sees those before the step graph's nodes that follow the last region run.
        """
        bound, names = bind(call, plan), call.site.names
        shared: dict[int, Tensor] = {}
        for region, compute, read_later in bound.regions:
            wholes = self.executor.reach(compute, read_later, self._may_keep)
            arguments = [
                wholes[names[node.meta["input"]]] if "weight" in node.meta else values[node]
                for node in region.inputs
            ]
            for node in region.dead.difference(region.gradients.values()):
                values.pop(node, None)
            if exchange := region.exchange:
                results = self._exchange(compute.experts, call, exchange, region, arguments)
            else:
                lowered = self._lowering.lower(region, call.site.captured.constants)
                results = self.run_region(lowered, arguments, call.is_backward)
            values.update(zip(region.outputs, results, strict=True))
            del results
            gradients = {names[at]: values[node] for at, node in region.gradients.items()}
            shared |= {
                at: gradients.pop(names[at]) for at in region.gradients if names[at] in call.shared
            }
            for node in region.dead:
                values.pop(node, None)
            if on_outputs and region is bound.regions[-1].region:
                on_outputs(list(fx.map_arg(bound.half.outputs, values.__getitem__)))
            self.executor.complete(gradients, read_later)
        outputs = list(fx.map_arg(bound.half.outputs, values.__getitem__))
        values.clear()
        if self._forward and self._backward is None:
            tracker = self._forward[1]
            tracker.note(outputs[: len(call.site.captured.halves.results)])
            tracker.begin(2 * len(self._forward[0].pieces))
        return [shared.get(at, value) for at, value in enumerate(outputs)]

    def _exchange(
        self, unit: str, call: GraphCall, node: fx.Node, region: Region, arguments: list[Any]
    ) -> list[Tensor]:
        args = fx.map_arg(node.args, dict(zip(region.inputs, arguments, strict=True)).__getitem__)
        arguments.clear()
        results = self.executor.all_to_all(unit, call.weights, node, args)
        return [results[cast(int, picked.args[1])] for picked in region.outputs]

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Whole weights for one eager operator. Eager code gathers whole units."""
        reasons = self.note_eager(names, self._obstacle)
        if (wholes := self.executor.current(names)) is not None:
            return wholes
        plan = self.planner.plan
        weights = tuple(name for unit in plan.group(names) for name in plan.by_name[unit].params)
        if plan.expert_units:  # which stay where they are, unless the code reads one itself
            stacked = {w.name for unit in plan.group(names) for w in plan.by_name[unit].stacked}
            if stacked.isdisjoint(names):
                weights = tuple(name for name in weights if name not in stacked)
        piece = EagerRead(weights, reasons.get(names[0]) or UNCAPTURED)
        self._begin(piece)
        return self.executor.reach(compute_of(piece), (), self._may_keep)

    def note_eager(self, names: Iterable[str], reason: str) -> dict[str, str]:
        reasons = self._forward[0].eager_reads if self._forward and self._backward is None else {}
        for name in names:
            reasons.setdefault(name, reason)
        return reasons

    def collect(self, unit: str, gradients: dict[str, Tensor]) -> None:
        """Reduce the gradients that autograd has summed for a unit."""
        piece = Collect(unit, tuple(gradients))
        self._begin(piece)
        self.executor.reach(compute_of(piece), (), may_keep=False)
        self.executor.complete(gradients, ())

    @property
    def _may_keep(self) -> bool:
        return self._backward is None and bool(self._forward and self._forward[0].is_training)

    def _begin(self, piece: Piece, inputs: Iterable[Any] = (), plan: Plan | None = None) -> None:
        if self._backward is not None:
            self._backward.append(piece)
            if len(self._backward) == 1 and self._trained and not self._forward:
                call, self._step = self._trained
                if self._step and self.planner.expects_backward(call):
                    self._follow(self._step.backward, piece, plan or self._step.plan)
        elif self._forward:
            call, tracker = self._forward
            tracker.begin(2 * len(call.pieces) + 1, inputs)
            tracker.is_paused = isinstance(piece, GraphCall)
            call.pieces.append(piece)
            if len(call.pieces) == 1:
                earlier = self._expected and replace(self._expected, conditions=call.conditions)
                expected = call if call.is_one_graph else earlier
                self._step = step = self.planner.step_for(expected) if expected else None
                if step:
                    self.executor.switch_to(step.plan)
                if not (step and self._follow(step.forward, piece, step.plan)):
                    self.executor.switch_to(self.planner.lean)
            if self._expected and self.planner.budget is not None and not call.is_one_graph:
                planned = self._expected.pieces[len(call.pieces) - 1 : len(call.pieces)]
                if not self.planner.is_within([piece], planned):
                    self.executor.leave()

    def _follow(self, graph: fx.Graph | None, piece: Piece, plan: Plan) -> bool:
        if isinstance(piece, GraphCall):
            beginning = bind(piece, plan).computes
        else:
            beginning = [compute_of(piece)]
        return graph is not None and self.executor.follow(graph, beginning)
