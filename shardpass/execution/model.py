"""The state behind a sharded model, and what happens when the user's code enters it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardpass import compat
from shardpass.capture.compat import checkpoint_region
from shardpass.capture.compiler import Compiler, DynamoGraph
from shardpass.capture.loans import lending
from shardpass.capture.payoff import DECODING, RARE, Payoff
from shardpass.capture.rewrites import CAPTURE
from shardpass.capture.stand_in import StandIn
from shardpass.errors import ShardpassError
from shardpass.options import Settings
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import Recording
from shardpass.runtime.engine import Engine
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard
from shardpass.sharding.casts import call_from_outside
from shardpass.sharding.slots import STATE, Slots
from shardpass.torch_patches.owners import OWNERS
from shardpass.torch_patches.pipelining import notice_pipelines

from .attachment import Attacher
from .calibration import hardware_of
from .call import Call, Phase
from .copies import Copier
from .decoding import DecodingWeights, has_room_for_decoding
from .entries import CALLS, DECODING_METHODS, Entry, add_entries, lifted
from .experts import require_tokens_travel
from .graph_runner import GraphRunner
from .outputs import nodes_of, shapes_in, tensors_in
from .runner import Runner

#: All sharded models that are alive, for functions that are given only a parameter.
MODELS: weakref.WeakSet[ShardedModel] = weakref.WeakSet()


class ShardedModel:
    #: If set, it is given each model's first call that trains, before that call runs.
    before_training: ClassVar[Callable[[ShardedModel, Entry, Any, Any], None] | None] = None

    def __init__(
        self,
        root: nn.Module,
        name: str,
        plan: Plan,
        settings: Settings,
        mesh: DeviceMesh,
        session: Session,
        shards: Iterable[Shard],
        ignored: list[Tensor],
    ) -> None:
        self.root, self.settings, self.mesh = root, settings, mesh
        self.session, self.ignored = session, ignored
        self.engine = session.engines[name] = Engine(session.group, name, shards)
        hardware = hardware_of(session.group, plan, may_measure=bool(settings.memory_budget))
        self.runner = Runner(root, ignored, self.engine, session, plan, settings, hardware)
        self.compiler = self.new_compiler()
        self.payoff = Payoff(plan, settings)
        self.entries: list[Entry] = []
        #: The units that FSDP2's `unshard` has gathered, each with what ends that.
        self.unsharded: dict[str, ExitStack] = {}
        self._attacher = Attacher(self.runner)
        self._copies, self._has_trained = 0, False
        for shard in self.engine.shards.values():
            OWNERS[hash(compat.spec_of(shard.param).mesh)] = session
        MODELS.add(self)

    @property
    def plan(self) -> Plan:
        return self.runner.planner.plan

    @property
    def device(self) -> torch.device:
        return self.session.group.link.pool.device

    @property
    def slots(self) -> Slots:
        return self.runner.slots

    def phase(self, name: str) -> AbstractContextManager[None]:
        """A span in which all ranks do the same thing with this model."""
        return self.session.phase(name, self.settings.timeout)

    def take_over(self) -> None:
        """Route the calls of all modules that have shards through `enter`."""
        for module in self.slots.modules:
            if module is self.root or self._holds_shards(module):
                self.entries += add_entries(self.enter, module)
                vars(module).update({STATE: self, "__deepcopy__": Copier(module)})
        if not hasattr(self.root, "no_sync"):
            vars(self.root)["no_sync"] = self.no_sync

    def _holds_shards(self, module: nn.Module) -> bool:
        ignored = {id(tensor) for tensor in self.ignored}
        return STATE not in vars(module) and any(id(p) not in ignored for p in module.parameters())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For accumulation. Each backward reduces, unless a budget has room to add up first.

        The average across replicas always waits for the next backward outside.
        """
        self.engine.no_sync_depth += 1
        try:
            yield
        finally:
            self.engine.no_sync_depth -= 1

    def hold_between_microbatches(self, gradients: bool = False, weights: bool = False) -> None:
        """Let microbatches share unsharded gradients or weights. A budget decides for itself."""
        if self.settings.memory_budget is None:
            plan = self.plan
            if (gradients and not plan.accumulates) or (weights and not plan.carried):
                carried = frozenset(plan.by_name) if weights else plan.carried
                self.replan(
                    replace(plan, accumulates=gradients or plan.accumulates, carried=carried)
                )

    def finish_accumulation(self) -> None:
        self.session.finish_microbatches(self.engine)

    def replan(self, plan: Plan) -> None:
        if self.runner.is_in_module or self.session.backward is not None:
            raise ShardpassError("A model's options cannot change during its forward or backward.")
        self.runner.planner.start_over(plan)

    def reshard(self) -> None:
        while self.unsharded:
            self.unsharded.popitem()[1].close()

    def enter(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if entry.name in CALLS:
            self.reshard()
            notice_pipelines()
        runner = self.runner
        if runner.is_in_module or self.slots.is_gathered(entry.module):
            return entry.__wrapped__(*args, **kwargs)
        if (notice := ShardedModel.before_training) and not (self._has_trained or runner.calls):
            self._has_trained = entry.name in CALLS and self._would_train()
            if self._has_trained:
                notice(self, entry, args, kwargs)
        is_generate = self._decodes(entry)
        with runner.scope(), lending(), self._generating() if is_generate else nullcontext():
            if entry.name in CALLS:
                call = partial(self._call, entry)
                return self._hand_out(call_from_outside(entry.module, call, args, kwargs))
            # A method that is given tensors may compute with weights before it calls any module.
            # Others, such as `save_pretrained`, must go on seeing the parameters themselves.
            is_given_tensors = any(type(arg) is Tensor for arg in (*args, *kwargs.values()))
            if is_given_tensors and not self.slots.installed:
                if compat.graph_task_id() != -1:
                    runner.join_backward()  # whose end takes the stand-ins out again
                self._attacher.attach()
            return self._hand_out(entry.__wrapped__(*args, **kwargs))

    def _decodes(self, entry: Entry) -> bool:
        return entry.name in DECODING_METHODS and not self.settings.fullgraph

    def _would_train(self) -> bool:
        is_forward = torch.is_grad_enabled() and compat.graph_task_id() == -1
        return is_forward and not self.session.depth and bool(self.runner.conditions().trainable)

    @contextmanager
    def unsharded_weights(self) -> Iterator[None]:
        """A scope in which eager code sees unsharded weights from the start."""
        with self.runner.scope():
            self.runner.join()
            if not self.slots.installed:
                self._attacher.attach()
            yield

    def unshard(self, shard: Shard) -> Tensor:
        with self.unsharded_weights():
            assert self.slots.installed is not None
            return self._hand_out(self.slots.installed[shard])

    def new_compiler(self) -> Compiler:
        return Compiler(self.root, self.plan, self.settings, self._runner_for)

    def _runner_for(self, graph: DynamoGraph) -> GraphRunner:
        return GraphRunner(graph, self.compiler)

    def _call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runner = self.runner
        with compat.outside_transforms():
            is_recompute = runner.join(drops_weights=True)
        generating = None if is_recompute else self._generate_call
        is_decoding = generating is not None and not torch.is_grad_enabled()
        if generating and is_decoding and self._decode_on_copies(generating):
            with self._in_module():
                return getattr(entry.module, entry.name)(*args, **kwargs)
        if generating:
            self._end_decoding(generating)
        if not (is_recompute and self.slots.installed):
            self._attacher.attach()

        kind, shapes = kind_of(entry.module), shapes_in((args, kwargs))
        obstacle = DECODING if is_decoding else ""
        if CAPTURE in self.plan.disabled:
            obstacle = f"disable has {CAPTURE!r}"
        elif self.session.is_alone and not self.settings.fullgraph:
            obstacle = "this rank is calling the model alone"
        # A checkpoint's recompute cannot tell the calls under it apart, so all are traced.
        elif not (is_recompute or is_decoding or checkpoint_region()[0]):
            is_traced = self.payoff.is_worth_tracing(kind, shapes, torch.is_grad_enabled())
            obstacle = "" if is_traced else RARE

        def run(recording: Recording | None) -> Any:
            captures = self.compiler.captures
            if obstacle or compat.is_transforming():
                output = getattr(entry.module, entry.name)(*args, **kwargs)
            else:
                call = self.compiler.call if recording else self.compiler.call_in_backward
                output = call(entry.module, entry.name, args, kwargs)
            if recording:
                recording.opening = obstacle or self.compiler.why_python_runs(after=None)
                recording.has_new_graphs = self.compiler.captures > captures
                if not (obstacle or compat.is_transforming()):
                    require_tokens_travel(self.compiler, self.plan, recording)
            return output

        with self._in_module():
            return (
                run(None) if is_recompute else runner.forward(kind, (args, kwargs), run, obstacle)
            )

    @contextmanager
    def _in_module(self) -> Iterator[None]:
        # Its entry keeps a decoding loop eager. Dynamo would trace each helper for each length.
        entries = [e for e in self.entries if not self._decodes(e)]
        call = self.runner.call
        call.is_in_module = True
        try:
            with lifted(entries, self.slots.modules):
                yield
        finally:
            call.is_in_module = False

    @property
    def _generate_call(self) -> Call | None:
        return next((call for call in self.runner.calls if call.phase is Phase.GENERATE), None)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        with self.runner.scope(Phase.GENERATE) as call:
            try:
                yield
            finally:
                if call:
                    self._end_decoding(call)

    def _decode_on_copies(self, call: Call) -> bool:
        if call.decoding is None and has_room_for_decoding(self.runner):
            self.slots.rescan()
            with compat.outside_transforms():
                call.decoding = DecodingWeights(self.runner)
            self.slots.install(call.decoding.unsharded)
        return call.decoding is not None

    def _end_decoding(self, call: Call) -> None:
        if decoding := call.decoding:
            call.decoding = None
            self.slots.install(None)
            if not self.session.group.failure:
                decoding.write_back()

    def _hand_out(self, output: Any) -> Any:
        stand_ins = self.slots.installed
        if stand_ins is None or any(call.decoding for call in self.runner.calls):
            return output
        if any(isinstance(tensor, StandIn) for tensor in tensors_in(output)):
            output = compat.tree_map_only(StandIn, Tensor.clone, output)

        @torch.compiler.disable
        def on_backward(grads: tuple[Any, ...]) -> None:
            # Joins even if this rank used no weight, and lets checkpointed code find stand-ins.
            self.runner.join_backward()
            if self.slots.installed is None:
                self.slots.install(stand_ins)

        for node in nodes_of(output):
            node.register_prehook(on_backward)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedModel:
        if self.slots.installed or self.slots.unsharded:
            raise ShardpassError(
                "A sharded model cannot be copied during its own call or inside gathered(). "
                "Copy it outside, or copy its state_dict() inside."
            )
        twin = memo[id(self)] = object.__new__(type(self))
        root, ignored, entries = copy.deepcopy((self.root, self.ignored, self.entries), memo)
        shards = [s.with_values(copy.deepcopy(s.param, memo)) for s in self.engine.shards.values()]
        self._copies += 1
        name = f"{self.engine.model}.{self._copies}"
        ShardedModel.__init__(
            twin, root, name, self.plan, self.settings, self.mesh, self.session, shards, ignored
        )
        twin.entries = entries
        return twin

    def __reduce__(self) -> NoReturn:
        raise ShardpassError(
            "A sharded model cannot be pickled, since each rank holds only a part. Save its "
            "state_dict(), or a sharded checkpoint."
        )


def kind_of(module: nn.Module) -> tuple[int, bool]:
    """The same for calls that are likely to take the same path."""
    return id(module), module.training


def sharded_models_in(module: nn.Module) -> list[ShardedModel]:
    return list(dict.fromkeys(vars(m)[STATE] for m in module.modules() if STATE in vars(m)))


def state_of(module: Any, caller: str) -> ShardedModel:
    """The sharded model that a module is, is part of, or wraps."""
    if isinstance(module, nn.Module):
        for inner in module.modules():
            if STATE in vars(inner):
                return vars(inner)[STATE]
    raise ShardpassError(
        f"{caller} takes a model that has been through shard_compile, and this "
        f"{type(module).__name__} has not."
    )
