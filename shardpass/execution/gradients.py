"""Averaged gradient shards, as autograd and the parameters take them."""

from __future__ import annotations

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
