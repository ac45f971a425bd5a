"""How stand-ins hang from the sharded parameters in the autograd graph.

    parameters -> Deliver -> Collect (one for each unit and forward call) -> stand-ins

In backward, `Collect` gets the sum of a unit's whole gradients from all eager code and all graphs
that left them unreduced, and starts their reduce. `Deliver` runs last and hands autograd the
shards. It has an edge to every parameter, so a rank gets gradients for units that it skipped, and
hooks and `autograd.grad` see ordinary gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.capture.stand_in import Source, StandIn, Uses
from shardpass.runtime.collectives.gather_reduce import Gather
from shardpass.runtime.consensus.agreement import SETTLE, Request
from shardpass.runtime.shards import Shard
from shardpass.sharding.tensor_parallel import as_module_sees, distribute
from shardpass.torch_patches.owners import Tracing
from shardpass.torch_patches.whole_values import watch_gradient

from .gradients import as_gradient, own_backward
from .session import Participant

Attachment = dict[Shard, Tensor]
_TRAINABLE = "_shardpass_trainable"


class Attacher:
    """Makes a model's stand-ins, afresh for each forward call."""

    def __init__(self, model: Participant) -> None:
        self._model = model
        self._anchor = torch.empty(0, device=model.engine.group.link.pool.device)
        # Forward calls share one `Deliver` until it has run, so that it runs once for them all.
        self._link: tuple[list[int], Tensor] | None = None

    def attach(self) -> Attachment:
        model, uses = self._model, Uses()
        shards = model.engine.shards
        attachment: Attachment = {}

        def make(shard: Shard) -> StandIn:
            return StandIn.of(Source(model, shard, uses, shard.version), self._anchor)

        # Also under no_grad: the model may switch gradients on, as reentrant checkpointing does.
        with torch.inference_mode(False), torch.enable_grad():
            with compat.without_subclasses():
                trainable = {shard: None for shard in shards.values() if shard.param.requires_grad}
                link = self._link_to(list(trainable))
            for unit, names in model.engine.units.items():
                if members := [shards[name] for name in names if shards[name] in trainable]:
                    stand_ins = _Collect.apply(link, model, unit, members, make)
                    compat.run_as_soon_as_ready(stand_ins[0].grad_fn)
                    attachment.update(zip(members, stand_ins, strict=True))
            attachment.update({s: make(s) for s in shards.values() if s not in attachment})
            attachment = {shard: as_module_sees(shard, each) for shard, each in attachment.items()}
        for shard, stand_in in attachment.items():
            # What users attached, and the mark that makes `isinstance(_, nn.Parameter)` true.
            for key, value in vars(shard.param).items():
                vars(stand_in).setdefault(key, value)
        return attachment

    @staticmethod
    def toggled(stand_in: Any) -> Tensor | None:
        """A stand-in for the same call with the other `requires_grad`, if it needs no new node."""
        if not stand_in.requires_grad:
            return vars(stand_in).get(_TRAINABLE)
        frozen = StandIn.make(stand_in, stand_in.anchor, stand_in.source)
        vars(frozen).update({**vars(stand_in), _TRAINABLE: stand_in})
        return frozen

    def unlink(self) -> None:
        self._link = None

    def _link_to(self, trainable: list[Shard]) -> Tensor:
        key = [compat.impl_id(shard.param) for shard in trainable]
        if self._link is None or self._link[0] != key:
            params = [shard.param for shard in trainable]
            self._link = key, _Deliver.apply(self._model, trainable, self._anchor, *params)
        return self._link[1]


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, model: Participant, unit: str, shards: list[Shard], make: Any
    ) -> tuple[StandIn, ...]:
        ctx.model, ctx.unit, ctx.shards = model, unit, shards
        ctx.set_materialize_grads(False)
        return tuple(map(make, shards))

    @staticmethod
    @own_backward
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        model: Participant = ctx.model
        wholes = {s: _plain(g) for s, g in zip(ctx.shards, grads, strict=True) if g is not None}
        if wholes:
            backward = model.session.join_backward(model)
            if torch.is_grad_enabled():
                backward.differentiable += wholes.items()
            model.steps.collect(ctx.unit, {s.name: grad.detach() for s, grad in wholes.items()})
        return (None,) * 5


def _plain(grad: Tensor) -> Tensor:
    if isinstance(grad, StandIn):
        return grad.clone()
    return grad.to_dense() if grad.is_sparse else grad


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, model: Participant, shards: list[Shard], anchor: Tensor, *_: Any) -> Any:
        ctx.model, ctx.shards = model, shards
        ctx.set_materialize_grads(False)
        return anchor.new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        model: Participant = ctx.model
        backward = model.session.join_backward(model)
        grads: dict[Shard, Tensor] = {}
        # Reentrant checkpointing runs passes inside the pass, and ranks may differ in how many.
        if backward.is_outermost():
            model.steps.executor.finish()
            model.engine.settle()
            model.detach()
            pending = model.engine.gradients
            parts = {shard: pending.pop(shard) for shard in ctx.shards if shard in pending}
            if torch.is_grad_enabled() and parts:
                grads = _differentiable(model, parts, backward.differentiable)
            else:
                grads = {shard: as_gradient(shard, part) for shard, part in parts.items()}
        is_eager = not compat.is_autograd_compiled()
        with compat.without_subclasses():
            backward.mute_hooks([shard for shard in ctx.shards if shard not in grads])
            for shard in ctx.shards if Tracing.has_seen_a_shard and is_eager else ():
                with torch.enable_grad():  # a compiled penalty's gradient may have any layout
                    watch_gradient(shard.param)
            # Autograd would do the same through DTensor's dispatch, in ten times as long.
            for shard in model.engine.accumulating if is_eager else ():
                if (
                    shard in grads
                    and shard.param.grad is None
                    and not compat.has_hooks(shard.param)
                ):
                    shard.param.grad = grads.pop(shard)
        return None, None, None, *(grads.get(shard) for shard in ctx.shards)


def _differentiable(
    model: Participant, parts: dict[Shard, Tensor], wholes: Sequence[tuple[Shard, Tensor]]
) -> dict[Shard, Tensor]:
    """Under `create_graph`, gradient shards that remember the whole gradients they came from."""
    wholes = [(shard, whole) for shard, whole in wholes if shard in parts]
    # Any parameter will do as an edge: a rank with no gradient of its own must still take part.
    edge = next(iter(parts)).param
    linked = _Averaged.apply(model, parts, [s for s, _ in wholes], edge, *(w for _, w in wholes))
    return {s: distribute(p, compat.spec_of(s.param)) for s, p in zip(parts, linked, strict=True)}


class _Averaged(torch.autograd.Function):
    """A reduce that has already happened. Its derivative is a gather."""

    @staticmethod
    def forward(
        ctx: Any, model: Participant, parts: dict[Shard, Tensor], sources: list[Shard], *_: Any
    ) -> tuple[Tensor, ...]:
        ctx.model, ctx.shards, ctx.sources = model, list(parts), sources
        return tuple(part.to(shard.local) for shard, part in parts.items())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        model: Participant = ctx.model
        model.session.join_backward(model)
        group = model.engine.group
        request = group.agree(Request(SETTLE, model=f"{model.engine.model} tangents"))
        wholes = {}
        for shard, tangent in zip(ctx.shards, tangents, strict=True):
            part = shard.with_values(as_gradient(shard, tangent.contiguous()))
            with group.awaiting(request) as timeout:
                gather = Gather(group.link, shard.unit, [part])
                gather.wait(timeout)
            # Not divided by the world size: the reduce that follows does that.
            wholes[shard] = gather.wholes[shard.name].clone()
            gather.release()
        return None, None, None, None, *(wholes[shard] for shard in ctx.sources)
