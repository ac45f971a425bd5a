"""Takes over the step of known optimizers whose result depends on more than a rank's rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard
from shardpass.runtime.staleness import TO_WEIGHTS, announce

from .deferred_steps import after_backward
from .owners import session_on
from .shard_tensor import ShardTensor
from .step_rounds import step_in_rounds
from .twins import closure_in, groups_with, twin_of


def step_unsharded(optimizer: Optimizer, session: Session, shards: list[Shard]) -> None:
    grads: dict[int, Any] = {id(shard.param): shard.param.grad for shard in shards}
    if session.deferred is None:
        step_in_rounds(optimizer, stock_step_of(optimizer), session, shards, grads)
    elif shards:
        # The hook may go on to zero the gradients, and to step a scheduler.
        grads = {key: grad.clone() for key, grad in grads.items()}
        groups = groups_with(optimizer, {id(shard.param): shard.param for shard in shards})
        for group in groups:
            group.update({k: v.clone() for k, v in group.items() if isinstance(v, Tensor)})
        twin = twin_of(optimizer, groups, optimizer.state)
        step = partial(step_in_rounds, twin, stock_step_of(optimizer), session, shards, grads)
        after_backward(session, shards[0], step, to_write=shards)


#: Steps that treat each parameter on its own. Of an unknown one, that cannot be assumed.
STEPS: dict[tuple[str, str], Callable[[Optimizer, Session, list[Shard]], None]] = {
    ("torch", "Muon.step"): step_unsharded,
    ("torch", "Adafactor.step"): step_unsharded,
}
#: Those of them that take their state in float32, and quantize it again.
QUANTIZING: set[Callable[..., None]] = set()


def known_base(kind: type) -> Any:
    """The nearest class whose step is taken over, if there is one."""
    return next((base for base in kind.__mro__ if _way_to_step(base)), None)


def quantizes_state(optimizer: Any) -> bool:
    return _way_to_step(known_base(type(optimizer))) in QUANTIZING


def _way_to_step(kind: type) -> Any:
    step = getattr(kind, "step", None)
    return isfunction(step) and STEPS.get((step.__module__.partition(".")[0], step.__qualname__))


def stock_step_of(optimizer: Optimizer) -> Any:
    """Without the hooks, which have run."""
    step = known_base(type(optimizer)).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


@cache
def _with_inner_step(kind: type) -> type:
    """For a subclass with a step of its own, whose `super().step()` then leads here."""

    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return stock_step_of(self)(*_arguments(self, (self, *args), kwargs))

    inner = type("UnshardedSteps", (known_base(kind),), {"step": step})
    return type(kind.__name__, (kind, inner), {})


def with_unsharded_steps(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that the step is to have instead."""
    kind: Any = type(optimizer)
    if known_base(kind) is kind:
        return _arguments(optimizer, args, kwargs), {}
    twin: Any = object.__new__(_with_inner_step(kind))
    twin.__dict__ = vars(optimizer)
    return (twin, *args[1:]), kwargs


@torch.compiler.disable
def _arguments(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """For a stock step that leaves the shards to its closure, which runs after all hooks."""
    closure = closure_in(args, kwargs)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    by_session, step = _shards_of(params), _way_to_step(known_base(type(optimizer)))
    sharded = {id(shard.param) for shards in by_session.values() for shard in shards}

    def step_shards() -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        in_rounds()
        return loss

    @torch.compiler.disable  # in a compiled step, Dynamo would trace the messages between ranks
    def in_rounds() -> None:
        with torch.no_grad():
            for session, shards in by_session.items():
                step(optimizer, session, [s for s in shards if s.param.grad is not None])
        announce(TO_WEIGHTS)
        # Hooks may have changed the groups.
        twin.param_groups = groups_with(optimizer, rest)

    rest = {id(param): param for param in params if id(param) not in sharded}
    twin = twin_of(optimizer, groups_with(optimizer, rest), optimizer.state)
    return twin, step_shards


def _shards_of(params: list[Tensor]) -> dict[Session, list[Shard]]:
    found: dict[Session, list[Shard]] = {}
    for param in params:
        if isinstance(param, ShardTensor) and (session := session_on(param.device_mesh)):
            shards = found.setdefault(session, [])
            if shard := session.server.shard_of(param):
                shards.append(shard)
    return found
