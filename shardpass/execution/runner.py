"""Begins and ends the calls of one model. Stand-ins, graphs and autograd nodes all enter here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from shardpass import compat
from shardpass.capture.compat import checkpoint_region
from shardpass.capture.compiler import not_one_graph
from shardpass.capture.lowering import Lowering
from shardpass.capture.stand_in import Source
from shardpass.options import Settings
from shardpass.passes.compat import has_values
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import (
    Conditions,
    EagerRead,
    GraphCall,
    Others,
    Recording,
    SummedGradients,
)
from shardpass.passes.ir.region import Region
from shardpass.passes.planning.planner import Planner
from shardpass.runtime.compat import grad_of, is_exposed, with_hooks
from shardpass.runtime.consensus.agreement import GATHER, SETTLE, WRITE, Request
from shardpass.runtime.engine import Engine
from shardpass.runtime.gradients import Mode
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard
from shardpass.runtime.signals import SIGNALS
from shardpass.runtime.staleness import WeightWatch
from shardpass.runtime.weights import Role
from shardpass.sharding.slots import Slots
from shardpass.sharding.tensor_parallel import own_part, refuse_double_backward
from shardpass.torch_patches.owners import Tracing
from shardpass.torch_patches.unsharded_values import is_watched

from .call import Call, Phase
from .forwards import Forward, Forwards
from .neighbours import Neighbours
from .outputs import shapes_in, tensors_in
from .tracker import Tracker

UNCAPTURED = "Dynamo did not capture the code that reads these weights"
_IGNORED, _WORTH_SKIPPING = -100, 0.1


class Runner:
    #: Whether its calls only run on fake tensors.
    is_dry = False

    def __init__(
        self,
        root: nn.Module,
        ignored: list[Tensor],
        engine: Engine,
        session: Session,
        plan: Plan,
        settings: Settings,
        hardware: Hardware,
    ) -> None:
        self._root, self._ignored = root, ignored
        self.engine, self.session, self.settings = engine, session, settings
        self.lowering = Lowering(settings.passes)
        budget, has_passes = settings.memory_budget, bool(settings.passes)
        self.planner = Planner(plan, budget, hardware, self.lowering.schedule, has_passes)
        self.neighbours = Neighbours(engine, self.planner, settings.beside_budget)
        #: Those that are under way, the innermost last.
        self.calls: list[Call] = []
        #: The autograd nodes that sum a unit's gradients, for all forwards that are still alive.
        self.collectors: WeakSet[Any] = WeakSet()
        #: The newest node through which they reach the parameters, and all that are alive.
        #: Forwards share one until a backward.
        self.link: tuple[list[int], Tensor] | None = None
        self.deliverers: WeakSet[Any] = WeakSet()
        self._watch, self._forwards = WeightWatch(), Forwards()
        #: Whether a later forward might reuse weights that were left. The same on all ranks.
        self._has_left_weights = False
        #: How many graphs have got to send their tokens. The same on all ranks.
        self.votes = 0
        #: From FSDP2's method. `None` keeps the weights that a plan carries, under `no_sync`.
        self.keeps_after_backward: bool | None = None
        #: `Conditions` of a job elsewhere, to plan for instead of this process's.
        self.assumed: dict[str, Any] = {}

    @cached_property
    def slots(self) -> Slots:
        """Made on first use, since in the middle of a deepcopy the modules are still empty."""
        return Slots(self._root, self.engine.shards.values(), self._ignored)

    @property
    def call(self) -> Call:
        return self.calls[-1]

    @property
    def is_in_module(self) -> bool:
        return any(call.is_in_module for call in self.calls)

    def conditions(self) -> Conditions:
        shards = self.engine.shards.values()
        with compat.without_subclasses():
            trainable = frozenset(shard.name for shard in shards if shard.param.requires_grad)
        sums = self.engine.gradients.sums
        has_sums = bool(sums.of_replica or sums.averages)
        others = Others() if "others" in self.assumed else self.neighbours.others()
        # A reference model or a teacher need not be frozen, and still has no optimizer.
        is_aside = others.nbytes and not (torch.is_grad_enabled() or self.planner.trained)
        found: dict[str, Any] = {
            "trainable": trainable,
            "optimizer_slots": 0 if is_aside else self.settings.optimizer_slots,
            "ignored": sum(own_part(t).nbytes for t in self._ignored if t.requires_grad),
            "others": others,
            "unforeseen": self.neighbours.unforeseen,
            "has_gradients": has_sums or any(grad_of(s.param) is not None for s in shards),
            "has_unsharded_gradients": bool(sums.unsharded),
            "device_type": self.engine.group.link.pool.device.type,
        }
        return Conditions(**found | self.assumed)

    def scope(self, phase: Phase = Phase.METHOD) -> AbstractContextManager[Any]:
        """The span of an entry. Ranks meet at the end of the outermost, if it needed weights."""
        self.session.notice_failed_backward()
        if compat.graph_task_id() != -1 or (self.calls and phase is Phase.METHOD):
            return nullcontext()
        if not self.calls:
            SIGNALS.before_call()
        return self._running(self.new_call(phase))

    def join(self, drops_weights: bool = False) -> bool:
        """Make sure that the other ranks are being met. Returns whether this is backward."""
        if compat.graph_task_id() != -1:
            self.join_backward()
            return True
        if not self.calls[0].has_joined:
            kind = self.calls[0].phase.value
            self.session.begin_forward(self.engine, kind, self.settings.timeout)
            self.calls[0].has_joined = True
            self.engine.waits.clear()
            self._drop_stale_weights(asks_others=self.session.depth == 1)
        elif drops_weights:
            self._drop_stale_weights(asks_others=False)
        if self.session.is_alone and torch.is_grad_enabled() and not self.is_in_module:
            self.session.rejoin()
        return False

    def _drop_stale_weights(self, asks_others: bool) -> None:
        """Nothing gathered earlier serves a new forward, unless a step has several of those.

        Even then no rank may have written to a shard, or hold a tensor through which it could.
        """
        engine, trained = self.engine, self.planner.trained
        for call in self.calls:
            call.leave()
        keeps = trained and trained[1] and trained[1].plan.carried  # as a pipeline does
        is_current = not self._watch.saw_a_write()
        engine.weights.drop(Role.CARRIED, *([Role.KEPT] if keeps else []))
        may_carry = self.settings.memory_budget is not None or self.planner.plan.carried
        if may_carry and self._has_left_weights:
            exposed = (shard for shard in engine.shards.values() if is_exposed(shard.param))
            is_current &= all(map(engine.weights.is_used_in_place, exposed))
            if asks_others:
                request = Request(SETTLE, model=engine.model, note="" if is_current else "stale")
                is_current = not self.session.agree(request).note
        if not (is_current and self._has_left_weights):
            engine.weights.drop()

    def forward(
        self, kind: Hashable, inputs: Any, run: Callable[[Recording], Any], obstacle: str = ""
    ) -> Any:
        """Make a call of a module, and learn from it for the next of its `kind`.

        `obstacle` says why nothing of it will be captured, if that is so.
        """
        planner, is_training = self.planner, torch.is_grad_enabled()
        kind = kind, is_training, obstacle
        if not self.is_dry:
            self.neighbours.begin_call(is_training)
        if is_training and planner.budget and not planner.trained and _ignores_labels(inputs):
            planner.start_over(replace(planner.plan, skips_rows=True))
        conditions, waiting = self.conditions(), None
        if planner.budget is not None and not checkpoint_region()[0]:
            waiting = Forward(kind, sum(each.numel() for each in tensors_in(inputs)), is_training)
            conditions = self._forwards.around(waiting, conditions, planner.budget)
        recording = Recording(conditions, kind, shapes_in(inputs), is_training)
        planner.may_bucket = not self.engine.buckets_differ
        recording.outside.has_eager = self.measures_eager_code(recording)
        tracker = Tracker(recording.outside, self.engine.group.link.pool.device, is_training)
        tracker.note(tensors_in(inputs), is_lasting=True)
        call, output = self.new_call(Phase.FORWARD), None
        call.recording, call.pieces, call.tracker = recording, recording.pieces, tracker
        call.expected, call.obstacle = planner.expected(recording), obstacle
        try:
            with self._running(call):
                with tracker if recording.outside.has_eager else nullcontext():
                    output = run(recording)
                with compat.outside_transforms():
                    step = call.finish()
        except Exception:
            self._forwards.forget_last_step()  # or a refusal that it caused would repeat for good
            raise
        finally:
            tracker.begin(2 * len(recording.pieces))
            tracker.close(tensors_in(output))
        self._has_left_weights = is_training or self.engine.is_carrying
        if waiting:
            if recording.pieces:
                waiting.measure = partial(planner.activations_of, recording, step, waiting.size)
            self._forwards.add(waiting, output)
        if recording.pieces:
            planner.learn(recording, step)
        return output

    def measures_eager_code(self, recording: Recording) -> bool:
        return self.neighbours.is_under_a_budget and not self.planner.is_known(recording)

    def join_backward(self) -> Call:
        if self.calls and self.call.phase is Phase.BACKWARD:
            return self.call
        with compat.outside_transforms():
            closers = self.session.join_backward(self.settings.timeout)
            call, engine = self.new_call(Phase.BACKWARD), self.engine
            for outer in self.calls:
                outer.leave()
                if outer.recording:
                    outer.recording.has_backward_inside = True
            if self.planner.trained and not any(outer.recording for outer in self.calls):
                call.expected, call.step = self.planner.trained
            self.calls.append(call)
            closers.push(partial(self._end_backward, call))
            self._forwards.end_step()
            self.planner.has_seen_backward = True
            refuse_double_backward(engine.shards.values())
            if engine.gradients.mode is not Mode.RETURN:
                self._begin_gradients()
            keeps, is_holding = self.keeps_after_backward, engine.gradients.is_holding
            self._has_left_weights = engine.is_carrying = is_holding if keeps is None else keeps
            engine.weights.drop(Role.KEPT, Role.CARRIED)
        return call

    def run_region(self, call: GraphCall, region: Region, arguments: list[Any]) -> Any:
        lowered = self.lowering.lower(region, call.site.captured.constants)
        return lowered.run(arguments, call.is_backward)

    def read(self, sources: Sequence[Source]) -> dict[str, Tensor]:
        """Unsharded weights for one eager operator."""
        is_backward = self.join()
        for source in sources:
            if is_backward:
                source.check_unchanged()
            elif self.settings.fullgraph and self.is_in_module:
                name = source.shard.name
                raise not_one_graph(f"eager code reads {name!r}. Is Dynamo switched off?")
            elif source.shard.param.requires_grad:
                source.uses.eager.add(source.shard.unit)
        return self._read(list(dict.fromkeys(source.shard.name for source in sources)))

    def _read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Eager code gathers entire units."""
        call, plan = self.call, self.planner.plan
        reasons = self.note_eager(names, call.obstacle)
        if all(name in call.reading for name in names) and self.engine.weights.are_current():
            return call.reading
        units = [plan.by_name[unit] for unit in plan.group(names)]
        weights = tuple(name for unit in units for name in unit.params)
        if plan.expert_units:  # which stay where they are, unless the code reads one itself
            stacked = {weight.name for unit in units for weight in unit.stacked}
            if stacked.isdisjoint(names):
                weights = tuple(name for name in weights if name not in stacked)
        call.begin(EagerRead(weights, reasons.get(names[0]) or UNCAPTURED))
        call.reading = call.run(1)
        return call.reading

    def note_eager(self, names: Iterable[str], reason: str) -> dict[str, str]:
        recording = self.call.recording if self.calls else None
        reasons = recording.eager_reads if recording else {}
        for name in names:
            reasons.setdefault(name, reason)
        return reasons

    def write(self, unsharded: dict[str, Tensor]) -> None:
        """Carry changes to unsharded weights over to the shards."""
        for unit, names in self.engine.by_unit(unsharded).items():
            request = self.session.agree(self.engine.request(WRITE, unit, names))
            self.engine.write(request, {name: unsharded[name] for name in names})

    def collect(self, unit: str, gradients: dict[str, Tensor]) -> None:
        """Reduce the gradients that autograd has summed for a unit."""
        self.call.begin(SummedGradients(unit, tuple(gradients)))
        self.call.run(1, gradients)
        self.call.end_piece()

    def copies(self, kind: str, shards: Iterable[Shard]) -> dict[Shard, Tensor]:
        """Unsharded weights in memory of their own. `kind` is that of the request."""
        engine, copies = self.engine, {}
        for unit, names in engine.by_unit(shard.name for shard in shards).items():
            cast_to = engine.shards[names[0]].precision.param_dtype if kind == GATHER else None
            gather = engine.gather(self.session.agree(engine.request(kind, unit, names, cast_to)))
            engine.weights.wait(gather)
            with torch.inference_mode(False):
                copies.update({engine.shards[n]: gather.unsharded[n].clone() for n in names})
            engine.weights.release(gather)
        return copies

    def uninstall(self) -> None:
        """The user's hooks and code see the parameters again, unless a module is still running."""
        if not self.is_in_module:
            self.slots.install(None)

    def new_call(self, phase: Phase) -> Call:
        return Call(phase, self.planner, self.session, self.engine, self._for_hooks)

    @contextmanager
    def _running(self, call: Call) -> Iterator[Call]:
        self.calls.append(call)
        error = None
        try:
            yield call
            if call.executor:
                with compat.outside_transforms():
                    call.finish()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.session.notice_failed_backward()
            self._close(call)
            if not self.calls:
                self.uninstall()
            if call.has_joined:
                self.session.end(error)
            del error  # its traceback refers to this frame

    def _close(self, call: Call) -> None:
        self.calls.remove(call)
        call.abandon()
        if call.pieces:
            self.engine.activations.settle()

    @contextmanager
    def _for_hooks(self) -> Iterator[None]:
        """Hooks find the parameters in the modules. A call that they make stands apart."""
        installed = self.slots.installed
        self.slots.install(None)
        try:
            with self._running(self.new_call(Phase.BACKWARD)):
                yield
        finally:
            self.slots.install(installed)

    def _begin_gradients(self) -> None:
        gradients = self.engine.gradients
        hooked = {shard.name for shard in with_hooks(self.engine.shards.values())}
        SIGNALS.has_hooks |= bool(hooked)
        may_add_up = self.settings.memory_budget is not None or self.planner.plan.accumulates
        if not self.engine.is_deferring:
            gradients.begin(Mode.SYNC)
        else:  # a hook has to see each microbatch's gradient
            gradients.begin(Mode.HOLD_UNSHARDED if may_add_up and not hooked else Mode.HOLD)
        # Compiled autograd reads `.grad` when it starts, and overwrites it at its end.
        gradients.fills_grad = not compat.is_autograd_compiled()
        # What compiled code adds to a gradient, nobody can tell.
        if hooked and not (compat.is_autograd_compiled() or Tracing.has_seen_a_shard):
            nodes = filter(compat.will_execute, list(self.collectors))
            shards = (shard for node in nodes for shard in node.shards if shard.name in hooked)
            gradients.expected = Counter(s.name for s in shards if not is_watched(s.param))

    def _end_backward(self, call: Call, kind: Any, error: Any, traceback: Any) -> None:
        group = self.session.group
        try:
            if error is None and not group.failure:
                call.finish()
                if call.pieces and call.expected:
                    self.planner.learn_backward(call.expected, call.pieces)
                self.neighbours.end_step()
        finally:
            self._close(call)
            self.link = None
            self.uninstall()
            if not group.failure:
                self.session.release(self.engine)


def _ignores_labels(inputs: Any) -> bool:
    """Whether a call has enough of PyTorch's default `ignore_index` to repay a wait for a count."""
    labels = (t for t in tensors_in(inputs) if type(t) is Tensor and t.dtype == torch.int64)
    return any(
        has_values(t) and (t == _IGNORED).sum() > _WORTH_SKIPPING * t.numel() for t in labels
    )
