"""The state behind a sharded model, and what happens when the user's code enters it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardpass import compat
from shardpass.capture.compat import checkpoint_region
from shardpass.capture.compiler import Compiler, not_one_graph
from shardpass.capture.payoff import DECODING, RARE, Payoff
from shardpass.capture.stand_in import Source, StandIn
from shardpass.options import Settings
from shardpass.passes.errors import ShardpassError
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import Recording
from shardpass.runtime.calibration import hardware_of
from shardpass.runtime.engine import Engine
from shardpass.runtime.shards import Shard
from shardpass.runtime.weight_cache import Role
from shardpass.sharding.casts import call_from_outside
from shardpass.sharding.slots import STATE, Slots
from shardpass.torch_patches.owners import Touches
from shardpass.torch_patches.pipelining import notice_pipelines

from .attachment import Attacher, Attachment
from .boundary import GraphRunner
from .decoding import DecodingWeights, can_copy
from .entries import CALLS, Entry, add_entries, lifted
from .experts import require_tokens_travel
from .outputs import shapes_in, tensors_in
from .session import FINISHING, Session
from .steps import Steps

#: All sharded models that are alive, for functions that are given only a parameter.
MODELS: weakref.WeakSet[ShardedModel] = weakref.WeakSet()


class ShardedModel:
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
        self.root, self.plan, self.settings, self.mesh = root, plan, settings, mesh
        self.session, self.ignored = session, ignored
        self.engine = Engine(session.group, name, shards)
        self.compiler = Compiler(root, plan, settings, GraphRunner)
        self.payoff = Payoff(plan, settings)
        hardware = hardware_of(session.group, plan, may_measure=bool(settings.memory_budget))
        self.steps = Steps(self.engine, plan, settings, hardware)
        self.entries: list[Entry] = []
        #: The units that FSDP2's `unshard` has made whole, each with what ends that.
        self.unsharded: dict[str, ExitStack] = {}
        self._slots: Slots | None = None
        self._attacher = Attacher(self)
        self._attachment: Attachment | None = None
        self._decoding: DecodingWeights | None = None
        self._is_generating = False
        self._scope_depth = 0
        self._has_begun = False
        self._is_in_call = False
        self._copies = self._touches = 0
        session.add(name, self)
        MODELS.add(self)

    @property
    def slots(self) -> Slots:
        # Made on first use: in the middle of a deepcopy the modules are still empty.
        if self._slots is None:
            self._slots = Slots(self.root, self.engine.shards.values(), self.ignored)
        return self._slots

    def take_over(self) -> None:
        """Route the calls of all modules that have shards through `enter`."""
        for module in self.slots.modules:
            if module is self.root or self._holds_shards(module):
                self.entries += add_entries(self, module)
        if not hasattr(self.root, "no_sync"):
            vars(self.root)["no_sync"] = self.no_sync

    def _holds_shards(self, module: nn.Module) -> bool:
        ignored = {id(tensor) for tensor in self.ignored}
        return STATE not in vars(module) and any(id(p) not in ignored for p in module.parameters())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For accumulation. Each backward reduces, unless a budget has room for whole gradients.

        The average across replicas always waits for the next backward outside.
        """
        self.engine.no_sync_depth += 1
        try:
            yield
        finally:
            self.engine.no_sync_depth -= 1

    def hold_between_microbatches(self, gradients: bool = False, weights: bool = False) -> None:
        """Let microbatches share whole gradients or weights. A budget decides for itself."""
        if self.settings.memory_budget is None:
            plan = self.plan
            if (gradients and not plan.accumulates) or (weights and not plan.carried):
                carried = frozenset(plan.by_name) if weights else plan.carried
                self.replan(
                    replace(plan, accumulates=gradients or plan.accumulates, carried=carried)
                )

    def finish_accumulation(self) -> None:
        with self.session.phase(FINISHING, self):
            self.engine.finish_accumulation()

    def replan(self, plan: Plan) -> None:
        if self._is_in_call or self.session.backward:
            raise ShardpassError("A model's options cannot change during its forward or backward.")
        self.plan = plan
        self.steps.replan(plan)

    def reshard(self) -> None:
        while self.unsharded:
            self.unsharded.popitem()[1].close()

    def enter(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if entry.name in CALLS:
            self.reshard()
            notice_pipelines()
        if self._is_in_call or self.slots.is_gathered(entry.module):
            return entry.__wrapped__(*args, **kwargs)
        with self.scope():
            if entry.name in CALLS:
                call = partial(self._call, entry)
                return self._hand_out(call_from_outside(entry.module, call, args, kwargs))
            # A method that is given tensors may compute with weights before it calls any module.
            # Others, such as `save_pretrained`, must go on seeing the parameters themselves.
            if not self._attachment and any(type(a) is Tensor for a in (*args, *kwargs.values())):
                self._attach()
            was_generating = self._is_generating
            self._is_generating |= entry.name == "generate" and not self.settings.fullgraph
            try:
                return self._hand_out(entry.__wrapped__(*args, **kwargs))
            finally:
                self._is_generating = was_generating
                if not was_generating:
                    self._end_decoding()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The span of an outermost entry. Ranks meet at its end, if it came to need weights."""
        self._scope_depth += 1
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._scope_depth -= 1
            if not self._scope_depth:
                if not self.session.backward:
                    self._install(None)
                if self._has_begun:
                    self._has_begun = False
                    self.session.end(error)
            del error  # its traceback refers to this frame

    def read(self, sources: Sequence[Source]) -> dict[str, Tensor]:
        """Whole weights, for one eager operator."""
        is_backward = self.join()
        for source in sources:
            if is_backward:
                source.check_unchanged()
            elif self.settings.fullgraph and self._is_in_call:
                raise not_one_graph(
                    f"eager code reads {source.shard.name!r}. Is Dynamo switched off?"
                )
            elif source.shard.param.requires_grad:
                source.uses.eager.add(source.shard.unit)
        return self.steps.read(list(dict.fromkeys(source.shard.name for source in sources)))

    def write(self, source: Source, whole: Tensor) -> None:
        """An eager operator has changed a whole weight in place."""
        self.engine.outdate(source.shard.name, but=self.steps.executor.in_use)
        self.engine.write(source.shard.unit, {source.shard.name: whole})

    def set_trainable(self, shard: Shard, is_trainable: bool) -> Tensor:
        """The model has set `requires_grad` during a call. Returns what it finds from now on."""
        shard.param.requires_grad_(is_trainable)
        if self._attachment and self._attachment[shard].requires_grad != is_trainable:
            toggled = self._attacher.toggled(self._attachment[shard])
            if toggled is None:
                self._attach()
            else:
                self._attachment[shard] = toggled
                self.refill()
        return self._attachment[shard] if self._attachment else shard.param

    def detach(self) -> None:
        """Backward is done with this model: users' hooks and code see the parameters again."""
        self._attacher.unlink()
        if not self._is_in_call:
            self._install(None)

    def join(self) -> bool:
        """Make sure that the other ranks are being met. Returns whether this is backward."""
        if compat.graph_task_id() != -1:
            self.session.join_backward(self)
            return True
        if not self._has_begun:
            self.session.begin("forward", self)
            self._has_begun = True
            self._drop_whole_weights()
            self.engine.waits.clear()
        return False

    def _drop_whole_weights(self) -> None:
        """Writes through `.data` leave no trace, so nothing gathered earlier serves a new forward.

        That is, unless `no_sync` has said that the step is not over, and no shard was touched.
        """
        self.steps.executor.in_use = []
        is_untouched, self._touches = self._touches == Touches.count, Touches.count
        # A pipeline runs several forwards before their backwards.
        staying = (Role.CARRIED, Role.KEPT) if self.steps.carries_weights else (Role.CARRIED,)
        self.steps.executor.cache.drop(*staying * is_untouched)

    def _call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with compat.outside_transforms():
            is_recompute = self.join()
            if not is_recompute:
                self._drop_whole_weights()
        is_decoding = self._is_generating and not (is_recompute or torch.is_grad_enabled())
        if is_decoding and (self._decoding or self._begin_decoding()):
            with self._in_call():
                return getattr(entry.module, entry.name)(*args, **kwargs)
        if not (is_recompute and self._attachment):
            self._attach()
        kind, shapes = kind_of(entry.module), shapes_in((args, kwargs))
        obstacle = DECODING if is_decoding else ""
        # A checkpoint's recompute cannot tell the calls under it apart, so all are traced.
        if not (is_recompute or is_decoding or checkpoint_region()[0]):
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

        with self._in_call():
            if is_recompute:
                return run(None)
            return self.steps.forward(kind, (args, kwargs), run, obstacle)

    @contextmanager
    def _in_call(self) -> Iterator[None]:
        # Its entry keeps a decoding loop eager. Dynamo would trace each helper for each length.
        entries = [e for e in self.entries if e.name != "generate" or self.settings.fullgraph]
        self._is_in_call = True
        try:
            with lifted(entries, self.slots.modules):
                yield
        finally:
            self._is_in_call = False

    def _begin_decoding(self) -> bool:
        if self.steps.has_room_for_all_weights() and all(
            map(can_copy, self.engine.shards.values())
        ):
            self._rescan()
            with compat.outside_transforms():
                self._decoding = DecodingWeights(self.engine)
            self._install(self._decoding.wholes)
        return self._decoding is not None

    def _end_decoding(self) -> None:
        if decoding := self._decoding:
            self._decoding = None
            self._install(None)
            if not self.session.group.failure:
                decoding.write_back()

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """A scope in which eager code sees whole weights from the start."""
        with self.scope():
            self.join()
            if not self._attachment:
                self._attach()
            yield

    def unshard(self, shard: Shard) -> Tensor:
        with self.whole_weights():
            assert self._attachment is not None
            return self._hand_out(self._attachment[shard])

    def refresh(self, is_strict: bool = True) -> None:
        """Notice changes to the module tree."""
        if self._attachment:
            self.slots.fill(None)
        try:
            self.slots.scan(is_strict)
        finally:
            self.refill()

    def check_materialized(self) -> None:
        for shard in self.engine.shards.values():
            if shard.local.is_meta:
                raise ShardpassError(
                    f"Parameter {shard.name!r} is still on the meta device. Give the model values "
                    "first, with shardpass.materialize(model) or shardpass.load(path, model)."
                )

    def refill(self) -> None:
        self.slots.fill(self._attachment)

    def _rescan(self) -> None:
        self._end_decoding()
        self._install(None)
        self.slots.scan()
        self.check_materialized()

    def _attach(self) -> None:
        self._rescan()
        with compat.outside_transforms():
            self._install(self._attacher.attach())

    def _install(self, attachment: Attachment | None) -> None:
        if attachment is not self._attachment:
            self._attachment = attachment
            self.slots.fill(attachment)

    def _hand_out(self, output: Any) -> Any:
        attachment = self._attachment
        if attachment is None or self._decoding:
            return output
        if any(isinstance(tensor, StandIn) for tensor in tensors_in(output)):
            output = compat.tree_map_only(StandIn, Tensor.clone, output)

        @torch.compiler.disable
        def on_backward(grads: tuple[Any, ...]) -> None:
            # Joins even if this rank used no weight, and lets checkpointed code find stand-ins.
            self.session.join_backward(self)
            if self._attachment is None:
                self._install(attachment)

        for node in {tensor.grad_fn for tensor in tensors_in(output)}:
            if node is not None:
                node.register_prehook(on_backward)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedModel:
        if self._attachment or self.slots.whole:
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
            "state_dict() inside shardpass.gathered(model), or a sharded checkpoint."
        )


def kind_of(module: nn.Module) -> tuple[int, bool]:
    """The same for calls that are likely to take the same path."""
    return id(module), module.training


def state_of(module: Any, caller: str) -> ShardedModel:
    """The sharded model that a module is, is part of, or wraps."""
    for inner in module.modules() if isinstance(module, nn.Module) else ():
        if STATE in vars(inner):
            return vars(inner)[STATE]
    raise ShardpassError(
        f"{caller} takes a model that has been through shard_compile, and this "
        f"{type(module).__name__} has not."
    )
