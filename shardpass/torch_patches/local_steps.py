"""Lets PyTorch's elementwise optimizers step on a twin that has the plain local shards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardpass.runtime.compat import local_of, without_subclasses

from .compat import same_layout
from .shard_tensor import ShardTensor
from .twins import closure_in, twin_of

#: By exact type. Each changes its state only in place, once that exists.
ELEMENTWISE = frozenset(
    {
        *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
        *(optim.Adadelta, optim.Adagrad, optim.ASGD, optim.RMSprop, optim.Rprop),
    }
)
# Up to here, the calls for one shard take longer than its arithmetic.
_SMALL_BYTES = 64 * 2**10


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
            parts = []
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
                parts.append(param)
                state[param] = own
            groups += _in_batches(group, parts)
    except _NeedsDTensor:
        return optimizer
    with without_subclasses():
        increment_version(written)
    return twin_of(optimizer, groups, state)


def _in_batches(group: dict[str, Any], parts: list[Tensor]) -> list[dict[str, Any]]:
    """On CPU the default is a loop, to save memory. Small shards can go through `foreach`.

    No batch is larger than the largest shard, so its temporaries are no larger either.
    """
    is_default = group["foreach"] is None and not (group.get("fused") or group.get("capturable"))
    has_tensors = Tensor in map(type, (group["lr"], *group.get("betas", ())))
    # With `foreach`, Nesterov's step would add the momentum to `.grad`.
    if not is_default or has_tensors or group.get("nesterov"):
        return [{**group, "params": parts}]
    rest: list[Tensor] = []
    groups, room = [{**group, "params": rest}], 0
    sizes = [part.numel() * part.itemsize for part in parts]
    largest = max(sizes, default=0)
    for part, size in zip(parts, sizes, strict=True):
        is_small = 0 < size <= _SMALL_BYTES
        if not (is_small and type(part) is Tensor and part.is_cpu and not part.requires_grad):
            rest.append(part)
            continue
        if size > room:
            groups.append({**group, "params": [], "foreach": True})
            room = largest
        groups[-1]["params"].append(part)
        room -= size
    return groups


def _part(value: Any, param: Tensor) -> Tensor:
    if type(value) is Tensor and not value.ndim:
        return value
    is_alike = value is param or (isinstance(value, DTensor) and same_layout(value, param))
    if not is_alike or type(rows := local_of(value)) is not Tensor:
        raise _NeedsDTensor
    return rows


def with_twin(optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments for a step of an elementwise optimizer. Its closure runs first, as it would."""
    closure = closure_in(args, kwargs)
    if closure is None:
        return (local_twin(optimizer), *args[1:]), kwargs
    with torch.enable_grad():
        loss = closure()
    return (local_twin(optimizer), lambda: loss), {}
