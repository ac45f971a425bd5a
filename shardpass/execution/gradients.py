"""Averaged gradient shards, as autograd and the parameters take them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.runtime.shards import Shard
from shardpass.torch_patches.anomaly import allow_nan_checks
from shardpass.torch_patches.shard_tensor import mark


def as_gradient(shard: Shard, part: Tensor) -> Tensor:
    allow_nan_checks()
    return mark(compat.dtensor_like(part.to(shard.local), shard.param))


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


def hand_over(parts: dict[Shard, Tensor]) -> None:
    """Give parameters these gradients in a backward pass of their own, so that their hooks run."""
    with torch.inference_mode(False), torch.enable_grad():
        _HandOver.apply(parts, *(shard.param for shard in parts)).backward()


class _HandOver(torch.autograd.Function):
    """Autograd copies a gradient that its caller holds, and torch 2.11 gathers to copy it."""

    @staticmethod
    def forward(ctx: Any, parts: dict[Shard, Tensor], *_: Tensor) -> Tensor:
        ctx.parts = parts
        return torch.zeros((), device=next(iter(parts)).local.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(as_gradient(shard, part) for shard, part in ctx.parts.items())
