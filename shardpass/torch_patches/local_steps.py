"""Lets PyTorch's elementwise optimizers step on plain local shards.

A hook before the step may replace the step's arguments, and `self` is one of them. So the step runs
on a twin of the optimizer, whose tensors share their memory with the shards and the state. The
user's optimizer is never changed, and an exception leaves nothing to put back.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardpass.runtime.compat import local_of

from .compat import same_layout
from .owners import Touches
from .shard_tensor import ShardTensor

#: By exact type. Each changes its state only in place, once that exists.
ELEMENTWISE = frozenset(
    getattr(optim, name)
    for name in [
        "Adadelta",
        "Adagrad",
        "Adam",
        "Adamax",
        "AdamW",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    ]
)


class _NeedsDTensor(Exception):
    """As for a first step, which has to make its state as DTensors."""


def local_twin(optimizer: optim.Optimizer) -> optim.Optimizer:
    """The twin, or the optimizer itself if this step cannot be left to one."""
    groups, state, written = [], {}, []
    try:
        for group in optimizer.param_groups:
            if group.get("differentiable"):
                raise _NeedsDTensor
            is_stateless = type(optimizer) is optim.SGD and not group["momentum"]
            groups.append({**group, "params": (params := [])})
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                own = {} if is_stateless else optimizer.state[param]
                if type(param) is ShardTensor:
                    if not (own or is_stateless):
                        raise _NeedsDTensor
                    own = {key: _part(value, param) for key, value in own.items()}
                    written.append(param)
                    local = _part(param, param).detach()
                    local.grad, param = _part(grad, param), local
                params.append(param)
                state[param] = own
    except _NeedsDTensor:
        return optimizer
    increment_version(written)
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=state)
    return twin


def _part(value: Any, param: Tensor) -> Tensor:
    if isinstance(value, DTensor) and same_layout(value, param):
        value = local_of(value)
    elif type(value) is not Tensor or value.ndim:
        raise _NeedsDTensor
    if type(value) is not Tensor:
        raise _NeedsDTensor
    return value


def with_twin(optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments for a step of an elementwise optimizer. Its closure runs first, as it would."""
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    if closure is None:
        return (local_twin(optimizer), *args[1:]), kwargs
    with torch.enable_grad():
        loss = closure()
    Touches.count += 1
    return (local_twin(optimizer), lambda: loss), {}
