"""Gradient clipping by the norm over all ranks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.utils.weak import WeakIdKeyDictionary

from shardpass import compat
from shardpass.runtime.compat import local_of
from shardpass.sharding.tensor_parallel import own_part

from . import digests
from .owners import as_a_step

#: For the parameters of a pipeline's stage: the group that has a rank of every stage.
PIPELINES = WeakIdKeyDictionary()


@torch.no_grad()
def clip_grad_norm_(
    params: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, but also for a mix of meshes and plain tensors.

    Returns the total norm before clipping, as a plain tensor. Every rank calls this. The norm
    of a pipeline's stage is that of all stages together.
    """
    params = [params] if isinstance(params, Tensor) else list(params)
    grads = [param.grad for param in params if param.grad is not None]
    total = total_norm(grads, float(norm_type))
    with compat.without_subclasses():
        digests.note_write(grads, digests.digest_of("clip", (max_norm, norm_type), {}))
    if PIPELINES and (of_stages := [param for param in params if param in PIPELINES]):
        total = _over_stages(total, of_stages[0], float(norm_type))
    scale = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for part in map(own_part, grads):
        by_device[part.device].append(part)
    has_shards = any(isinstance(grad, DTensor) for grad in grads)
    with as_a_step() if has_shards else nullcontext():
        for device, parts in by_device.items():
            compat.scale_all(parts, scale.to(device))
    return total


@torch.no_grad()
def total_norm(tensors: list[Tensor], order: float) -> Tensor:
    """The norm of all `tensors` together, as a plain tensor. Every rank calls this."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.tensor(0.0)
    by_layout: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            by_layout[tensor.device_mesh, tensor.placements].append(local_of(tensor))
        else:
            by_layout[None].append(tensor)
    norms = [_norms(parts, layout, order) for layout, parts in by_layout.items()]
    return torch.linalg.vector_norm(torch.cat([n.to(norms[0]) for n in norms]), order)


def _norms(parts: list[Tensor], layout: Any, order: float) -> Tensor:
    """The norms of tensors that are all split in the same way, with one collective."""
    dtype = torch.float64 if any(p.dtype == torch.float64 for p in parts) else torch.float32
    device = parts[0].device  # offloaded norms go to the mesh's device together
    neutral = torch.full((), math.inf if order < 0 else 0.0, dtype=dtype, device=device)
    norms = iter(compat.norms_of([part for part in parts if part.numel()], order))
    local = torch.stack([next(norms).to(neutral) if part.numel() else neutral for part in parts])
    if layout is None:
        return local
    mesh, placements = layout
    reduce_op = {math.inf: "max", -math.inf: "min"}.get(order, "sum")
    across = [p if p.is_replicate() else Partial(reduce_op) for p in placements]
    power = order if order and reduce_op == "sum" else 1
    # A maximum over ranks may drop a NaN, and a scaler relies on seeing one.
    terms = local.nan_to_num(math.inf, math.inf) if reduce_op == "max" else local**power
    return DTensor.from_local(terms, mesh, across).full_tensor() ** (1 / power)


def _over_stages(norm: Tensor, param: Tensor, order: float) -> Tensor:
    device = param.device_mesh.device_type if isinstance(param, DTensor) else param.device
    group, own = PIPELINES[param], norm.to(device, torch.float64)
    norms = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(norms, own, group)
    return torch.linalg.vector_norm(torch.stack(norms), order or 1).to(norm)
