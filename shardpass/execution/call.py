"""The state of one call of a model, and how its pieces find the graph that runs them.

A call follows its planned step graph for as long as its pieces are the expected ones. Without a
plan, or after leaving it, each piece runs in a small graph of its own, made by the same passes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar

from torch import Tensor

from shardpass.errors import log
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import GraphCall, Piece, Recording, SummedGradients
from shardpass.passes.ops.compute import unreduced_gradients
from shardpass.passes.planning.planner import Planner
from shardpass.passes.step import Step, computes_of
from shardpass.runtime.compat import graph_task_id
from shardpass.runtime.consensus.agreement import GATHER
from shardpass.runtime.engine import Engine
from shardpass.runtime.executor import Executable, Executor
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard

from .tracker import Tracker


class Phase(Enum):
    METHOD = "method"  # a method of the model, or eager code outside it that reads a weight
    GENERATE = "generate"
    FORWARD = "forward"  # the call of a module
    BACKWARD = "backward"  # with the forward code that checkpoints run again


@dataclass(eq=False)
class Call:
    phase: Phase
    planner: Planner
    session: Session
    engine: Engine
    for_hooks: Callable[[], AbstractContextManager[Any]]
    #: Whether the other ranks are being met, and whether the code of a module is running.
    has_joined: bool = False
    is_in_module: bool = False
    pieces: list[Piece] = field(default_factory=list)

    #: The earlier forward that this call should repeat or undo, and the step that is planned.
    expected: Recording | None = None
    step: Step | None = None
    #: The graph that is running, and whether it is the step's.
    executor: Executor | None = None
    is_planned: bool = False
    #: The graph of the piece before, whose last reduce overlaps with this piece.
    trailing: Executor | None = None
    #: The unsharded weights that the current eager piece has.
    reading: dict[str, Tensor] = field(default_factory=dict)

    #: In forward: what it does, what it allocates, and why none of it is captured, if so.
    recording: Recording | None = None
    tracker: Tracker | None = None
    obstacle: str = ""
    #: In `generate`: the plain weights that serve all its calls.
    decoding: Any = None
    #: In backward, under `create_graph`: the unsharded gradients that were reduced.
    differentiable: list[tuple[Shard, Tensor]] = field(default_factory=list)

    may_offload: ClassVar[bool] = True

    def begin(self, piece: Piece, inputs: Iterable[Any] = (), plan: Plan | None = None) -> Plan:
        """Find the next piece's graph, and return its plan. A backward names its forward's."""
        if self.tracker:
            self.tracker.begin(2 * len(self.pieces) + 1, inputs)
            self.tracker.is_paused = isinstance(piece, GraphCall)
        self.pieces.append(piece)
        self.reading = {}
        # Reentrant checkpoints run passes within the pass, and no one knows how many will follow.
        if (expected := self.engine.gradients.expected) and self._is_in_inner_pass:
            expected.subtract(dict.fromkeys(expected.keys() & piece.weights, 2**32))
        if len(self.pieces) == 1:
            self._follow_plan(piece, plan)
        if self.is_planned and (surprise := self._surprise(piece, plan)):
            place = "".join(piece.weights[:1])
            log.info("A %s left its plan at %r, since %s.", self.phase.value, place, surprise)
            self.leave()
        if self.is_planned and self.step:
            return plan or self.step.plan
        if plan is None and self.recording and self.tracker:
            plan = self.planner.fallback_for(self.recording.conditions, self.tracker.nbytes)
        self._fall_back(piece, plan or self.planner.fallback)
        return plan or self.planner.fallback

    def run(self, stops: int, payload: Any = None) -> Any:
        """Run the next compute nodes of the piece that has begun, and all nodes before them."""
        assert self.executor is not None
        return self.executor.run(stops, payload)

    def end_piece(self) -> None:
        """Its compute has run. An eager piece has no such end, and lasts until the next begins."""
        self._finish_trailing()
        if self.executor:
            self.executor.run_ahead()
        if self.tracker:
            self.tracker.begin(2 * len(self.pieces))

    def cancel_piece(self) -> None:
        """The piece that has begun will not run."""
        self.leave()
        self.pieces.pop()
        if self.tracker:
            self.tracker.is_paused = False

    def finish(self) -> Step | None:
        """No more pieces are coming. Returns the step, if the call has kept to it."""
        is_complete = self.is_planned and self.executor and not self.executor.has_stops_left
        if is_complete and self.executor:
            self.executor.finish()
        self.leave()
        return self.step if is_complete else None

    def leave(self) -> None:
        """Stop running the current graph, and lose nothing. The session serves what was agreed."""
        self._finish_trailing()
        if (executor := self.executor) and not (self.is_planned or executor.has_stops_left):
            executor.finish()
        self.abandon()
        for gradients in unreduced_gradients(executor) if executor else []:
            self._fall_back(SummedGradients("", tuple(gradients)), self.planner.fallback)
            self.run(1, gradients)
            self.leave()

    def abandon(self) -> None:
        """Let go of the graphs, and run nothing more of them."""
        if self.executor:
            self.executor.leave()
        self.executor, self.trailing, self.is_planned, self.reading = None, None, False, {}

    @property
    def _is_in_inner_pass(self) -> bool:
        return graph_task_id() != self.session.backward_task

    def _follow_plan(self, first: Piece, plan: Plan | None) -> None:
        if call := self.recording:
            earlier = self.expected and replace(self.expected, conditions=call.conditions)
            known = call if call.is_one_graph else earlier
            self.step = self.planner.step_for(known) if known else None
            if self.step and call.is_one_graph and self.planner.is_too_early(self.step, call):
                self.step = None
            graphs = self.step.executables[:1] if self.step else []
        else:
            is_steady = self.expected and self.planner.expects_backward(self.expected)
            graphs = self.step.executables[1:] if self.step and is_steady else []
        for graph in graphs:
            assert self.step is not None
            executor = self._executor_for(graph)
            if executor.expects(computes_of(first, plan or self.step.plan)):
                self._switch_to(self.step.plan)
                unit = self.engine.shard_of(first.weights[0]).unit
                if executor.agree_on_schedule(self.engine.request(GATHER, unit, ())):
                    self.executor, self.is_planned = executor, True
                else:
                    log.info("A %s left its plan, since another rank has none.", self.phase.value)
        if not self.is_planned:
            self._switch_to(self.planner.fallback)

    def _switch_to(self, plan: Plan) -> None:
        """Buffers that another plan needed would count against this one's budget."""
        if self.recording and self.planner.switch_to(plan):
            self.engine.weights.drop()
            self.engine.group.link.pool.trim()

    def _surprise(self, piece: Piece, plan: Plan | None) -> str:
        """Why the planned graph cannot run this piece, if it cannot."""
        assert self.executor is not None and self.step is not None
        if not self.executor.expects(computes_of(piece, plan or self.step.plan)):
            return "it took another path through the model"
        is_bounded = self.planner.budget is not None and self.recording is not None
        if is_bounded and self.expected and self.recording and not self.recording.is_one_graph:
            planned = self.expected.pieces[len(self.pieces) - 1 : len(self.pieces)]
            if not self.planner.is_within([piece], planned):
                return "a graph needs more memory than the one that was planned for"
        return "" if self.engine.weights.are_current() else "a weight was written to"

    def _fall_back(self, piece: Piece, plan: Plan) -> None:
        if self.executor:
            self.executor.run_ahead()
            self._finish_trailing()
            self.trailing = self.executor
        # One spare, so that eager code that alternates between two units does not thrash.
        has_spare = self.planner.budget is None and not isinstance(
            piece, (GraphCall, SummedGradients)
        )
        needed = () if isinstance(piece, SummedGradients) else piece.weights
        self.engine.weights.make_room(needed, spare=int(has_spare))
        phase = "backward" if self.phase is Phase.BACKWARD else "forward"
        may_keep = bool(self.recording and self.recording.is_training)
        self.executor = self._executor_for(self.planner.piece_graph(piece, plan, phase, may_keep))

    def _executor_for(self, graph: Executable) -> Executor:
        return Executor(graph, self.session, self.engine, self.for_hooks)

    def _finish_trailing(self) -> None:
        if trailing := self.trailing:
            self.trailing = None
            trailing.finish()
