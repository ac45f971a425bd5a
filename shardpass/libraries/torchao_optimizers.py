"""Lets torchao's optimizers quantize their state as they would for unsharded parameters.

They keep a scale for each block of neighbouring elements, and by themselves would form the blocks
within each shard. Their arithmetic is elementwise, so the step runs on local shards. A moment is
held in one of two forms:

- quantized, where no block crosses a boundary between shards;
- otherwise in float32, and rounded after each step to what the quantized form could hold.

A step reads either, with the same result. So checkpoints hold the second, whatever the layout.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from shardpass import compat
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard
from shardpass.sharding.boxes import local_box, local_part
from shardpass.torch_patches.deferred_steps import after_backward
from shardpass.torch_patches.shard_tensor import as_shard_tensor
from shardpass.torch_patches.twins import twin_of
from shardpass.torch_patches.unsharded_steps import stock_step_of
from shardpass.torch_patches.unsharded_values import unsharded_of

#: For each moment, whether it may be negative.
_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def step(optimizer: Optimizer, session: Session, shards: list[Shard]) -> None:
    groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
    stock_step, name = stock_step_of(optimizer), type(optimizer).__name__

    def round_together(shard: Shard) -> None:
        session.meet(f"a step of {name} on {shard.name!r} (every rank must take it)")
        _round_moments(optimizer, shard.param)

    for shard in shards:
        if _step_shard(optimizer, stock_step, groups[id(shard.param)], shard):
            if session.deferred is None:
                round_together(shard)
            else:
                after_backward(session, shard, partial(round_together, shard), to_write=[])


def _step_shard(optimizer: Any, stock_step: Any, group: dict[str, Any], shard: Shard) -> bool:
    """Step without a collective. Returns whether `_round_moments` has to follow."""
    param: Any = shard.param
    local, state = local_part(param), optimizer.state[param]
    unsharded = torch.empty(param.shape, device="meta")
    is_quantized = type(_first_moment(optimizer, unsharded)) is not Tensor
    has_own_blocks = is_quantized and _keeps_blocks_together(param, optimizer.block_size)
    dtype = torch.float32 if is_quantized else local.dtype

    def packed(moment: Tensor | None, is_signed: bool) -> Tensor:
        if not (has_own_blocks and local.numel()):
            if moment is None:
                return torch.zeros(local.shape, dtype=dtype, device=local.device)
            return moment
        if moment is not None and type(moment) is not Tensor:
            return moment
        quantized = _quantized_zeros(optimizer, local.shape, local.device, is_signed)
        return quantized if moment is None else quantized.copy_(moment)

    moments = {}
    for key, is_signed in _IS_SIGNED.items():
        if key in state:
            moments[key] = local_part(state[key]).to(local.device, dtype)
        elif group["amsgrad"] or key != "max_exp_avg_sq":
            moments[key] = packed(None, is_signed)
    count = state.setdefault("step", torch.tensor(0.0, device="cpu"))
    local.grad = local_part(param.grad)
    twin = twin_of(optimizer, [{**group, "params": [local]}], {local: {"step": count, **moments}})
    has_replicas = any(placement.is_replicate() for placement in param.placements)
    is_random = optimizer.bf16_stochastic_round and has_replicas
    with _drawing_as_replicas_do(shard, int(count)) if is_random else nullcontext():
        stock_step(twin)
    increment_version(param)
    for key, moment in moments.items():
        state[key] = as_shard_tensor(
            compat.dtensor_with(packed(moment, _IS_SIGNED[key]), compat.spec_of(param))
        )
    return is_quantized and not has_own_blocks


@torch.no_grad()
def _round_moments(optimizer: Any, param: Tensor) -> None:
    """Every rank calls this."""
    for key, moment in optimizer.state[param].items():
        if key in _IS_SIGNED:
            values = unsharded_of(moment)
            quantized = _quantized_zeros(optimizer, values.shape, values.device, _IS_SIGNED[key])
            values.copy_(quantized.copy_(values))
            local_part(moment).copy_(local_box(moment).view(values))


def _keeps_blocks_together(param: Any, block_size: int) -> bool:
    """Whether each rank's elements are runs of complete blocks. All ranks give the same answer."""
    parts = [1] * param.ndim
    for ranks, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            parts[dim] *= ranks
    last = max((dim for dim, count in enumerate(parts) if count > 1), default=0)
    rows, uneven = divmod(param.shape[last], parts[last])
    return math.prod(param.shape[last + 1 :]) * (1 if uneven else rows) % block_size == 0


@contextmanager
def _drawing_as_replicas_do(shard: Shard, count: int) -> Iterator[None]:
    """Ranks may be seeded differently, and stochastic rounding must not move replicas apart."""
    device = shard.local.device
    seed = zlib.crc32(repr((shard.name, local_box(shard.param), count)).encode())
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.get_device_module(device).manual_seed(seed)
        yield


def _first_moment(optimizer: Any, param: torch.Tensor) -> torch.Tensor:
    """The first moment with which a torchao optimizer would start for a plain parameter."""
    return optimizer._new_buffer(param, True)


def _quantized_zeros(
    optimizer: Any, shape: torch.Size, device: torch.device, is_signed: bool
) -> torch.Tensor:
    """Also for a shard that torchao would think too small to quantize."""
    like = torch.empty((), dtype=torch.float32, device=device).expand(shape)
    return optimizer._subclass_zeros(like, is_signed, optimizer.block_size)
