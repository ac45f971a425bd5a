"""The hook before optimizers' steps, and the parameters that sharding replaced.

No reference to one of those may silently train nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from shardpass.errors import ShardpassError
from shardpass.runtime.shards import Shard
from shardpass.runtime.staleness import BY_STEPS, TO_WEIGHTS, announce

from .compat import is_last_step_hook
from .digests import note_step
from .local_steps import ELEMENTWISE, with_twin
from .owners import OWNERS, begin_step, end_step
from .shard_tensor import ShardTensor, as_shard_tensor
from .unsharded_steps import known_base, with_unsharded_steps
from .unsharded_values import rows_of

#: Plain parameters that no optimizer may step, each with the message that says why.
UNTRAINABLE = WeakIdKeyDictionary()


def retire(shards: Mapping[nn.Parameter, Shard]) -> None:
    """Point unused optimizers at the shards, and make any training of the old parameters raise."""
    _watch_optimizer_steps()
    shards = {old: shard for old, shard in shards.items() if old is not shard.param}
    for old, shard in shards.items():
        UNTRAINABLE[old] = (
            f"This optimizer holds {shard.name!r} as it was before shard_compile, so it would "
            "train nothing. Build the optimizer after shard_compile, from model.parameters()."
        )
        if old.requires_grad:
            old.register_hook(partial(_refuse_gradient, shard.name))
    # Waiting for the first step would be too late for a `zero_grad` or `unscale_` before it.
    for optimizer in live_optimizers():
        if vars(optimizer).get("state") == {}:
            for group in vars(optimizer).get("param_groups", ()):
                group["params"][:] = [
                    shards[p].param if p in shards else p for p in group["params"]
                ]


def live_optimizers() -> list[Optimizer]:
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]


@cache
def _watch_optimizer_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    return _prepare_step(optimizer, args, kwargs, torch.compiler.is_compiling())


@torch.compiler.disable  # Dynamo would guard on counts and messages, which change with each step
def _prepare_step(optimizer: Optimizer, args: Any, kwargs: Any, is_compiled: bool) -> Any:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if UNTRAINABLE:
        for param in params:
            if type(param) is not ShardTensor and param in UNTRAINABLE:
                raise ShardpassError(UNTRAINABLE[param])
    if not any(isinstance(param, ShardTensor) for param in params):
        announce(TO_WEIGHTS)  # it may hold their rows
        return None
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        raise ShardpassError(
            "ZeroRedundancyOptimizer steps each parameter on one rank, which has only a part of "
            "it. Use its optimizer_class directly: that state is already sharded."
        )
    _refuse_dropped_gradients(params)
    sessions, is_outermost, arguments = note_step(optimizer), not BY_STEPS.is_running, None
    if sum(session.server.add_optimizer(optimizer) for session in sessions):
        _split_unsharded_state(optimizer)
    # Dynamo would compile each twin anew, and a later hook could change what it has copied.
    may_have_a_twin = not is_compiled and is_last_step_hook(_before_step, optimizer)
    if known_base(type(optimizer)):
        arguments = with_unsharded_steps(optimizer, args, kwargs)
    elif type(optimizer) in ELEMENTWISE and may_have_a_twin:
        arguments = with_twin(optimizer, args, kwargs)  # which runs the closure
    for session in sessions:
        if is_outermost and not session.depth:
            session.wait_for_readers()
    begin_step()
    BY_STEPS.is_running = True
    return arguments


@torch.compiler.disable
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    params = (param for group in optimizer.param_groups for param in group["params"])
    if any(isinstance(param, ShardTensor) for param in params):
        end_step()
        BY_STEPS.is_running = False


def _split_unsharded_state(optimizer: Optimizer) -> None:
    """`load_state_dict` leaves the plain tensors that `torch.save` has written as they are."""
    if isinstance(optimizer, tuple(ELEMENTWISE)) or known_base(type(optimizer)):
        for param, state in optimizer.state.items():
            for key, value in state.items():
                is_whole = type(value) is Tensor and value.ndim and value.shape == param.shape
                if is_whole and isinstance(param, ShardTensor):
                    state[key] = as_shard_tensor(rows_of(value, param))


def _refuse_dropped_gradients(params: list[Tensor]) -> None:
    stepped = set(map(id, params))
    for session in OWNERS.values():
        for engine in session.engines.values():
            for name in engine.gradients.dropped:
                if id(engine.shards[name].param) in stepped:
                    raise ShardpassError(
                        f"The gradient of {name!r} was made inside gathered(), which dropped it. "
                        "Use gathered(model, writeback=True), and step after its end."
                    )


def _refuse_gradient(name: str, grad: Tensor) -> None:
    raise ShardpassError(
        f"A gradient reached {name!r} as it was before shard_compile, through a reference kept "
        "from then. Read the parameter from its module each time, or detach the old one."
    )
