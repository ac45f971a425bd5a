"""How stand-ins hang from the sharded parameters in the autograd graph.

    parameters -> Deliver -> Collect (one for each unit and forward call) -> stand-ins

In backward, `Collect` gets the sum of a unit's unsharded gradients from all eager code and all
graphs that left them unreduced, and starts their reduce. `Deliver` runs last. It has an edge to
every parameter, through which `autograd.grad` gets its results, and hooks that could not run at an
`accumulate_grad` node get theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.capture.stand_in import Source, StandIn, Uses
from shardpass.errors import ShardpassError
from shardpass.runtime.collectives.gather_reduce import Gather
from shardpass.runtime.compat import with_hooks
from shardpass.runtime.consensus.agreement import SETTLE, Request
from shardpass.runtime.shards import Shard, versions
from shardpass.sharding.tensor_parallel import as_module_sees, distribute
from shardpass.torch_patches.anomaly import allow_nan_checks
from shardpass.torch_patches.owners import Tracing
from shardpass.torch_patches.unsharded_values import watch_gradient

from .runner import Runner

_TRAINABLE = "_shardpass_trainable"


class Attacher:
    """Puts stand-ins in place of a model's parameters, afresh for each forward call."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._anchor = torch.empty(0, device=runner.engine.group.link.pool.device)

    @compat.outside_transforms()
    def attach(self) -> None:
        runner, uses = self._runner, Uses()
        runner.slots.rescan()
        shards, stand_ins = runner.engine.shards, dict[Shard, Tensor]()

        anchor, set_trainable = self._anchor, self._set_trainable
        seen = dict(zip(shards.values(), versions(shards.values()), strict=True))

        def make(shard: Shard) -> StandIn:
            return StandIn.of(Source(runner, shard, uses, seen[shard], set_trainable), anchor)

        # Also under no_grad: the model may switch gradients on, as reentrant checkpointing does.
        with torch.inference_mode(False), torch.enable_grad():
            with compat.without_subclasses():
                trainable = {shard: None for shard in shards.values() if shard.param.requires_grad}
                link = self._link_to(list(trainable))
            for unit, names in runner.engine.units.items():
                if members := [shards[name] for name in names if shards[name] in trainable]:
                    made = _Collect.apply(link, runner, unit, members, make)
                    compat.run_as_soon_as_ready(made[0].grad_fn)
                    stand_ins.update(zip(members, made, strict=True))
            for shard in shards.values():
                stand_in = stand_ins[shard] if shard in trainable else make(shard)
                stand_ins[shard] = stand_in = as_module_sees(shard, stand_in)
                # What users attached, and the mark that makes `isinstance(_, nn.Parameter)` true.
                stand_in.__dict__.update(shard.param.__dict__ | stand_in.__dict__)
        runner.slots.install(stand_ins)

    def _set_trainable(self, shard: Shard, is_trainable: bool) -> Tensor:
        """The model has set `requires_grad` during a call. Returns what it finds from now on."""
        slots = self._runner.slots
        shard.param.requires_grad_(is_trainable)
        if slots.installed and slots.installed[shard].requires_grad != is_trainable:
            if (toggled := _toggled(slots.installed[shard])) is None:
                self.attach()
            else:
                slots.installed[shard] = toggled
                slots.fill(slots.installed)
        return slots.installed[shard] if slots.installed else shard.param

    def _link_to(self, trainable: list[Shard]) -> Tensor:
        key = [compat.impl_id(shard.param) for shard in trainable]
        if self._runner.link is None or self._runner.link[0] != key:
            params = [shard.param for shard in trainable]
            self._runner.link = key, _Deliver.apply(self._runner, trainable, self._anchor, *params)
        return self._runner.link[1]


def _toggled(stand_in: Any) -> Tensor | None:
    """A stand-in for the same call with the other `requires_grad`, if it needs no new node."""
    if not stand_in.requires_grad:
        return vars(stand_in).get(_TRAINABLE)
    frozen = StandIn.make(stand_in, stand_in.anchor, stand_in.source)
    vars(frozen).update({**vars(stand_in), _TRAINABLE: stand_in})
    return frozen


def own_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For our autograd nodes. Compiled autograd cannot add `None`, so it gets symbolic zeros."""

    @torch.compiler.disable
    def run(ctx: Any, *grads: Tensor | None) -> Any:
        if not compat.is_autograd_compiled():
            return backward(ctx, *grads)
        given = (None if grad is None or compat.is_zero_tensor(grad) else grad for grad in grads)
        results = list(backward(ctx, *given))
        needed = (at for at, is_needed in enumerate(ctx.needs_input_grad) if is_needed)
        for at, edge in zip(needed, (e for e in ctx.next_functions if e[0]), strict=True):
            if results[at] is None:
                results[at] = compat.zero_tensor_for(*edge)
        return tuple(results)

    return run


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, runner: Runner, unit: str, shards: list[Shard], make: Any
    ) -> tuple[StandIn, ...]:
        ctx.runner, ctx.unit, ctx.shards = runner, unit, shards
        ctx.set_materialize_grads(False)
        runner.collectors.add(ctx)
        return tuple(map(make, shards))

    @staticmethod
    @own_backward
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        runner: Runner = ctx.runner
        given = ((s, grad) for s, grad in zip(ctx.shards, grads, strict=True) if grad is not None)
        # Autograd gives nothing to a parameter that was frozen after forward.
        if unsharded := {s: plain_gradient(grad) for s, grad in given if s.param.requires_grad}:
            call = runner.join_backward()
            if torch.is_grad_enabled():
                call.differentiable += unsharded.items()
            runner.collect(ctx.unit, {s.name: grad.detach() for s, grad in unsharded.items()})
        return (None,) * 5


def plain_gradient(grad: Tensor) -> Tensor:
    if isinstance(grad, StandIn):
        return grad.clone()
    return grad.to_dense() if grad.is_sparse else grad


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: Runner, shards: list[Shard], anchor: Tensor, *_: Any) -> Any:
        ctx.runner, ctx.shards, ctx.ran_in = runner, shards, None
        ctx.set_materialize_grads(False)
        runner.deliverers.add(ctx)
        return anchor.new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        runner: Runner = ctx.runner
        runner.join_backward()
        # Reentrant checkpointing runs passes inside the pass, and ranks may differ in how many.
        is_outermost = compat.graph_task_id() == runner.session.backward_task
        shards = _delivered_last_by(ctx)
        grads = _last_gradients(runner, shards) if is_outermost and shards else {}
        with compat.without_subclasses():
            _mute_hooks(runner, [shard for shard in shards if shard not in grads])
            if Tracing.has_seen_a_shard and not compat.is_autograd_compiled():
                with torch.enable_grad():  # a compiled penalty's gradient may have any layout
                    for shard in ctx.shards:
                        watch_gradient(shard.param)
        return None, None, None, *(grads.get(shard) for shard in ctx.shards)


def _delivered_last_by(node: Any) -> list[Shard]:
    """Forwards with a backward between them have a node each, and hooks must see only the sum."""
    if compat.is_autograd_compiled() or len(node.runner.deliverers) == 1:
        return node.shards
    node.ran_in = task = compat.graph_task_id()
    others = (other for other in list(node.runner.deliverers) if other.ran_in != task)
    later = {shard for other in filter(compat.will_execute, others) for shard in other.shards}
    return [shard for shard in node.shards if shard not in later]


def _last_gradients(runner: Runner, shards: list[Shard]) -> dict[Shard, Tensor]:
    """Wait for all ranks' gradients, and return those that autograd is to have."""
    call, gradients = runner.call, runner.engine.gradients
    call.finish()
    runner.session.settle(runner.engine)
    runner.uninstall()
    allow_nan_checks()
    due = gradients.due(shards)
    if torch.is_grad_enabled() and due:
        parts = {shard: gradients.sums.averages.pop(shard) for shard in due}
        return _differentiable(runner, parts, call.differentiable)
    if gradients.fills_grad:
        due = gradients.accumulate_unhooked(due)
    return {shard: gradients.take(shard) for shard in due}


def _mute_hooks(runner: Runner, shards: list[Shard]) -> None:
    """Autograd would call these parameters' hooks without a gradient, or a second time."""
    undo = ExitStack()
    for shard in with_hooks(shards):
        for hooks in (compat.tensor_hooks(shard.param), compat.accumulation_hooks(shard.param)):
            if hooks:
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
    for shard in set(runner.engine.gradients.hooked_early).intersection(shards):
        node = compat.accumulator_of(shard.param)
        undo.enter_context(node.register_prehook(partial(_refuse_more, shard.name)))
    assert runner.session.backward is not None
    runner.session.backward.enter_context(undo)
    compat.after_backward(torch.compiler.disable(undo.close))  # this pass may be an inner one


def _refuse_more(name: str, grads: tuple[Tensor | None]) -> None:
    if grads[0] is not None:
        raise ShardpassError(
            f"The hooks of {name!r} have run, and now it gets a second gradient, from a custom "
            "autograd.Function outside the model. Pass shardpass.unshard(param) to that Function."
        )


def _differentiable(
    runner: Runner, parts: dict[Shard, Tensor], unsharded: Sequence[tuple[Shard, Tensor]]
) -> dict[Shard, Tensor]:
    """Under `create_graph`, gradient shards that remember the unsharded ones they came from."""
    unsharded = [(shard, full) for shard, full in unsharded if shard in parts]
    # Any parameter will do as an edge: a rank with no gradient of its own must still take part.
    edge = next(iter(parts)).param
    linked = _Averaged.apply(
        runner, parts, [s for s, _ in unsharded], edge, *(w for _, w in unsharded)
    )
    return {s: distribute(p, compat.spec_of(s.param)) for s, p in zip(parts, linked, strict=True)}


class _Averaged(torch.autograd.Function):
    """A reduce that has already happened. Its derivative is a gather."""

    @staticmethod
    def forward(
        ctx: Any, runner: Runner, parts: dict[Shard, Tensor], sources: list[Shard], *_: Any
    ) -> tuple[Tensor, ...]:
        ctx.runner, ctx.shards, ctx.sources = runner, list(parts), sources
        return tuple(part.to(shard.local) for shard, part in parts.items())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        runner: Runner = ctx.runner
        runner.join_backward()
        group, unsharded = runner.session.group, {}
        request = runner.session.agree(Request(SETTLE, model=f"{runner.engine.model} tangents"))
        for shard, tangent in zip(ctx.shards, tangents, strict=True):
            local = tangent.contiguous().to(shard.local)
            part = shard.with_values(compat.dtensor_like(local, shard.param))
            with group.awaiting(request) as timeout:
                gather = Gather(group.link, shard.unit, [part])
                gather.wait(timeout)
            # Not divided by the world size: the reduce that follows does that.
            unsharded[shard] = gather.unsharded[shard.name].clone()
            gather.release()
        return None, None, None, None, *(unsharded[shard] for shard in ctx.sources)
