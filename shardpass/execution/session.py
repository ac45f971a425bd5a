"""The outermost call that is under way on a group of ranks: a forward, a backward or the like.

It ends only when it has ended on all ranks, since until then another may need this one's shards.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from shardpass import compat
from shardpass.capture.compiler import Compiler
from shardpass.capture.stand_in import Supplier
from shardpass.options import Settings
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.consensus.agreement import SETTLE, Request
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.engine import Engine
from shardpass.runtime.shards import Shard
from shardpass.runtime.weight_cache import Role
from shardpass.torch_patches.owners import OWING, OWNERS

from .gradients import hand_over
from .steps import Steps

FINISHING = "the end of the microbatches"


class Participant(Supplier, Protocol):
    """A sharded model, as its session and its autograd nodes see it."""

    session: Session
    settings: Settings
    engine: Engine
    steps: Steps
    compiler: Compiler

    def join(self) -> bool: ...
    def detach(self) -> None: ...


class Session:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.models: weakref.WeakValueDictionary[str, Participant] = weakref.WeakValueDictionary()
        self.backward: BackwardPass | None = None
        #: During backward: work with collectives that gradient hooks have left for its end. Each
        #: item is told whether all has gone well.
        self.deferred: list[tuple[Shard, Callable[[bool], None]]] | None = None
        self._depth = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Session:
        return self  # a copy of a model lives on the same ranks

    def add(self, name: str, model: Participant) -> None:
        self.models[name] = model
        for shard in model.engine.shards.values():
            OWNERS[hash(compat.spec_of(shard.param).mesh)] = self

    def engines(self) -> list[Engine]:
        return [model.engine for model in self.models.values()]

    def meet(self, phase: str) -> None:
        """Before a collective that is not ours: raise if other ranks have gone elsewhere."""
        self.begin(phase, None)
        self.end()

    def complete_gradient(self, param: Tensor) -> None:
        """`.grad` is being read or set between microbatches, so what has been added up is due."""
        owing = [model for model in self.models.values() if model.engine.has_whole_sums]
        if not owing or self.group.failure:
            OWING.discard(self)
        elif not self._depth:
            for model in owing:
                if any(shard.param is param for shard in model.engine.shards.values()):
                    with self.phase("a use of .grad after no_sync (every rank must do it)", model):
                        model.engine.reduce_whole_sums()

    def begin(self, phase: str, model: Participant | None) -> None:
        if self.backward and compat.graph_task_id() == -1:
            self.backward.abandon()
        self.group.check()
        if not self._depth:
            self.group.phase = phase
            if model:
                self.group.timeout = model.settings.timeout or 0.0
        self._depth += 1

    @compat.outside_transforms()
    def end(self, error: BaseException | None = None) -> None:
        self._depth -= 1
        if self._depth or self.group.failure:
            return
        if error is None:
            self._end_everywhere(None)
        elif isinstance(error, Exception) or len(self.group.ranks) == 1:
            # The user's own exception matters more than any that follows from it.
            with contextlib.suppress(ShardpassError):
                self._end_everywhere(error)
        else:  # Ctrl-C must not wait for the other ranks
            self.group.abandon(f"{self.group.phase} was interrupted by {type(error).__name__}")

    @contextlib.contextmanager
    def phase(self, name: str, model: Participant) -> Iterator[None]:
        self.begin(name, model)
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    @compat.outside_transforms()
    def join_backward(self, model: Participant) -> BackwardPass:
        """Called from anything of ours that autograd runs, since any of it may be the first."""
        if self.backward is None:
            self.begin("backward", model)
            self.backward = BackwardPass(self, is_nested=self._depth > 1)
            self.deferred = []
        self.backward.join(model)
        return self.backward

    def release(self, model: Participant, *but: Role) -> None:
        """Let go of a model's whole weights, unless the next microbatch is to find them."""
        is_due = model.engine.is_carrying and self.group.phase in ("forward", "backward", FINISHING)
        model.steps.executor.cache.drop(*but, *[Role.CARRIED] * is_due)

    def flush(self, succeeded: bool) -> None:
        """Hand over gradients that no `Deliver` took, as when this rank's loss used no weight."""
        for model in list(self.models.values()):
            model.engine.wait_reduces()
            parts, model.engine.gradients = model.engine.gradients, {}
            parts = {shard: part for shard, part in parts.items() if shard.param.requires_grad}
            if parts and succeeded:
                hand_over(parts)

    def run_deferred(self, succeeded: bool) -> None:
        """In the order of the shards, since that of the hooks may differ by rank."""
        deferred, self.deferred = self.deferred, None
        if deferred:
            shards = (shard for engine in self.engines() for shard in engine.shards.values())
            places = {shard: place for place, shard in enumerate(shards)}
            due = deque(sorted(deferred, key=lambda item: places[item[0]]))
            try:
                while due:
                    due.popleft()[1](succeeded)
            finally:
                for _, work in due:
                    work(False)

    def _end_everywhere(self, error: BaseException | None) -> None:
        succeeded = False
        try:
            self.group.end(error)
            succeeded = error is None
        finally:
            if not self.group.failure:
                for model in list(self.models.values()):
                    self.release(model, *[Role.KEPT] * succeeded)
                self.flush(succeeded)


class BackwardPass:
    def __init__(self, session: Session, is_nested: bool) -> None:
        self._session = session
        #: Whether it runs inside a forward call or a model's method, which ends the session.
        self._is_nested = is_nested
        self._task = compat.graph_task_id()
        self._adds_to_grad = compat.is_plain_backward() and not torch.is_grad_enabled()
        self._models: list[Participant] = []
        self._muted: list[tuple[dict[int, Any], dict[int, Any]]] = []
        #: Under `create_graph`, the whole gradients that were reduced.
        self.differentiable: list[tuple[Shard, Tensor]] = []

        @torch.compiler.disable  # a backward within forward runs under Dynamo
        def finish() -> None:
            self._close(None)

        compat.after_backward(finish)
        # When backward raises, autograd drops its callbacks uncalled: the only sign that it gives.
        self._on_drop = weakref.finalize(finish, self.abandon)
        self._on_drop.atexit = False

    def join(self, model: Participant) -> None:
        if model not in self._models:
            self._models.append(model)
            model.engine.returns_gradients = not self._adds_to_grad
            keeps = model.engine.keeps_after_backward
            model.engine.is_carrying = model.engine.is_deferring if keeps is None else keeps
            model.steps.begin_backward()
            params = [shard.param for shard in model.engine.shards.values()]
            model.engine.may_add_up = (
                model.engine.is_deferring
                and (
                    model.settings.memory_budget is not None or model.steps.planner.plan.accumulates
                )
                # A hook has to see each microbatch's gradient.
                and not any(map(compat.has_hooks, params))
            )
            if model.engine.may_add_up:
                model.engine.has_whole_sums = True
                OWING.add(self._session)
            if self._adds_to_grad:
                with compat.without_subclasses():
                    model.engine.accumulating = {
                        shard
                        for shard in model.engine.shards.values()
                        if shard.param.requires_grad and not compat.has_hooks(shard.param)
                    }

    def is_outermost(self) -> bool:
        return compat.graph_task_id() == self._task

    def mute_hooks(self, shards: list[Shard]) -> None:
        """Autograd would call these parameters' hooks with `None`, as it never does unsharded."""
        self._unmute_hooks()
        for shard in shards:
            if hooks := compat.tensor_hooks(shard.param):
                self._muted.append((hooks, dict(hooks)))
                hooks.clear()

    def abandon(self) -> None:
        self._close(ShardpassError("an exception in backward"))

    def _unmute_hooks(self) -> None:
        while self._muted:
            hooks, saved = self._muted.pop()
            hooks.update(saved)

    @compat.outside_transforms()
    def _close(self, error: Exception | None) -> None:
        session = self._session
        self._on_drop.detach()
        self._unmute_hooks()
        session.backward, self.differentiable, succeeded = None, [], False
        try:
            for model in self._models:
                model.detach()
            for model in self._models:
                model.steps.end_backward(succeeded=error is None and not session.group.failure)
            if not session.group.failure:
                for model in self._models:
                    session.release(model)
                for model in self._models if error is None and self._adds_to_grad else ():
                    if not model.engine.is_deferring:  # if no `Deliver` has run on this rank
                        model.engine.reduce_whole_sums()
                if self._is_nested:
                    session.group.agree(Request(SETTLE, model="~all"))  # sorts after every model
                    session.flush(succeeded=error is None)
        except ShardpassError:
            if error is None:
                raise
        finally:
            try:
                session.end(error)
                succeeded = error is None and not session.group.failure
            finally:
                for model in self._models:
                    model.engine.accumulating = set()
                    model.engine.returns_gradients = False
                self._models.clear()  # autograd's threads may hold this pass for long
                session.run_deferred(succeeded)
