"""Between a DTensor and the unsharded, plain tensor that it stands for, in both directions."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of
from shardpass.sharding.boxes import local_box, local_part

from .anomaly import allow_nan_checks


def is_replicated(tensor: DTensor) -> bool:
    return _all_replicate(compat.spec_of(tensor).placements)


def is_partial(tensor: DTensor) -> bool:
    return _has_partial(compat.spec_of(tensor).placements)


def meshes_of(tensors: Iterable[DTensor]) -> list[DeviceMesh]:
    """Each object once. To hash a mesh takes a call in Python."""
    return list({id(spec.mesh): spec.mesh for spec in map(compat.spec_of, tensors)}.values())


def is_offloaded(tensor: DTensor) -> bool:
    return local_of(tensor).device.type != compat.spec_of(tensor).mesh.device_type


def is_partial_norm(tensor: DTensor) -> bool:
    """Or a partial maximum: terms that DTensor is apt to add up as those of a sum."""
    return is_partial(tensor) and any(p.is_partial() and not _is_sum(p) for p in tensor.placements)


def _is_sum(placement: Any) -> bool:
    return type(placement) is Partial and placement.reduce_op == "sum"


@cache
def _all_replicate(placements: tuple[Any, ...]) -> bool:
    return all(placement.is_replicate() for placement in placements)


@cache
def _has_partial(placements: tuple[Any, ...]) -> bool:
    return any(placement.is_partial() for placement in placements)


def has_empty_shards(tensor: DTensor) -> bool:
    """Whether some rank has no elements. All ranks give the same answer."""
    sizes = list(tensor.shape)
    for ranks, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            sizes[dim] -= -(-sizes[dim] // ranks) * (ranks - 1)  # what is left for the last rank
            if sizes[dim] <= 0:
                return True
    return False


def on_mesh(tensor: DTensor) -> DTensor:
    return _ToMesh.apply(tensor) if is_offloaded(tensor) else tensor


def unsharded_of(tensor: DTensor) -> Tensor:
    """Differentiable, for a use that is the same on all ranks."""
    if is_replicated(tensor):
        return DTensor.to_local(tensor) if tensor.requires_grad else local_part(tensor)
    if torch.is_inference_mode_enabled():  # where 2.11 would ask DTensor for a `detach_`
        tensor = compat.dtensor_with(local_of(tensor), compat.spec_of(tensor))
    everywhere = [Replicate()] * tensor.device_mesh.ndim
    return DTensor.redistribute(on_mesh(tensor), placements=everywhere).to_local().to(tensor.device)


def rows_of(full: Tensor, like: DTensor) -> DTensor:
    """A copy of this rank's part of a plain tensor, laid out as `like` is."""
    device = like.device_mesh.device_type if like.is_meta else local_of(like).device
    part = local_box(like).view(full.detach())
    part = part.to(device, copy=True, memory_format=torch.contiguous_format)
    return compat.dtensor_with(part, compat.spec_of(like))


def from_first_rank(full: Tensor, mesh: DeviceMesh) -> Tensor:
    return local_of(distribute_tensor(full.detach().contiguous(), mesh)).to(full.device)


def across_ranks(term: Tensor, mesh: DeviceMesh, reduce_op: str) -> Tensor:
    return DTensor.from_local(term, mesh, [Partial(reduce_op)] * mesh.ndim).full_tensor()


@torch.no_grad()
def write_back(tensor: DTensor, full: Tensor) -> None:
    check_shape(tensor, full)
    if is_partial(tensor):
        compat.take_contents(tensor, DTensor.from_local(full, tensor.device_mesh))
    else:
        local_of(tensor).copy_(local_box(tensor).view(full))
    increment_version(tensor)


def check_shape(tensor: DTensor, value: Tensor) -> None:
    if value.shape != tensor.shape:
        raise ShardpassError(
            f"A sharded tensor of shape {tuple(tensor.shape)} cannot take values of shape "
            f"{tuple(value.shape)}. Resize parameters before shard_compile."
        )


def watch_gradient(param: DTensor) -> None:
    """Code outside the model gives this parameter a gradient. Lay it out as the parameter is."""
    if not param.requires_grad:
        return
    node, placements = compat.accumulator_of(param), compat.spec_of(param).placements

    def arrive(grads: tuple[Any]) -> tuple[Tensor | None]:
        is_sharded = isinstance(grads[0], DTensor)
        return (grads[0].redistribute(placements=placements),) if is_sharded else grads

    if __name__ not in node.metadata:
        node.metadata[__name__] = node.register_prehook(arrive)


def is_watched(param: Tensor) -> bool:
    return param.requires_grad and __name__ in compat.accumulator_of(param).metadata


def unscale(func: Any, grads: list[Tensor], found: Tensor, scale: Tensor) -> None:
    """DTensor would tell `GradScaler` only of the ranks that split the first gradient."""
    func(list(map(local_part, grads)), found, scale)
    for mesh in dict.fromkeys(grad.device_mesh for grad in grads if isinstance(grad, DTensor)):
        found.copy_(across_ranks(found, mesh, "max"))


class _ToMesh(torch.autograd.Function):
    """DTensor's own `to` would first add up a partial norm on the host, which NCCL refuses."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> DTensor:
        ctx.device, part = tensor.device, local_of(tensor).to(tensor.device_mesh.device_type)
        return compat.dtensor_with(part, compat.spec_of(tensor))

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> Tensor:
        return grad.to(ctx.device)


class UnshardedForRank(torch.autograd.Function):
    """`unsharded_of` for a use that may differ by rank, so that its gradient is an average."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.mesh = tensor.device_mesh
        return unsharded_of(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        allow_nan_checks()
        return _Average.apply(grad, ctx.mesh)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, mesh: DeviceMesh) -> Tensor:
        mean = across_ranks(term.to_dense() / mesh.size(), mesh, "sum")
        return DTensor.from_local(mean, mesh).to(term.device)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor, None]:
        return UnshardedForRank.apply(grad), None
