"""Parameters that `parallelize_module` has already split over another part of the mesh.

The runtime shards, gathers and reduces only a rank's own part of such a weight. The module sees
that part as the DTensor that it had before.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as Split

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of
from shardpass.runtime.shards import Shard

_STAND_IN = "_shardpass_stand_in"


def own_part(param: Tensor) -> Tensor:
    """What the data-parallel ranks share of a parameter."""
    return local_of(param) if isinstance(param, DTensor) else param


def check_split(name: str, param: DTensor, mesh: DeviceMesh) -> None:
    if any(type(p) not in (Split, Replicate) for p in param.placements):
        raise ShardpassError(
            f"Parameter {name!r} has the placements {param.placements}. Only Shard and Replicate "
            "can be sharded further. Pass it in ignore=."
        )
    try:
        compat.joined_mesh(mesh, param.device_mesh)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ShardpassError(
            f"Parameter {name!r} is a DTensor on {param.device_mesh}, and cannot also be sharded "
            f"over {mesh}. Both must be separate, named parts of one mesh: pass mesh['tp'] to "
            "parallelize_module, and mesh=mesh['dp'] to shard_compile."
        ) from error


def refuse_double_backward(shards: Iterable[Shard]) -> None:
    """Call this in backward. PyTorch loses terms of a second derivative through a DTensor."""
    # A checkpoint's recompute has gradients on too, but need not keep the graph.
    if torch.is_grad_enabled() and compat.retains_graph():
        for shard in shards:
            if shard.split_spec is not None and not shard.holders:
                raise ShardpassError(
                    f"create_graph=True is refused, since tensor parallelism has split "
                    f"{shard.name!r}, and PyTorch gives wrong second derivatives through such a "
                    "layer. Shard this model without parallelize_module."
                )


def placement_over(param: DTensor, dim: int) -> Placement:
    """How a dimension is split that tensor parallelism may have split first."""
    mesh = param.device_mesh
    parts = math.prod(mesh.size(at) for at, p in enumerate(param.placements) if p.is_shard(dim))
    return compat.StridedShard(dim, split_factor=parts) if parts > 1 else Split(dim)


def distribute(part: Tensor, spec: Any) -> Tensor:
    """A rank's part as the DTensor that `spec` describes. Differentiable."""
    return _Distribute.apply(part, spec)


def as_module_sees(shard: Shard, stand_in: Tensor) -> Tensor:
    """The stand-in itself, or under tensor parallelism a DTensor with it as its local part."""
    if shard.split_spec is None:
        return stand_in
    seen = distribute(stand_in, shard.split_spec)
    vars(seen)[_STAND_IN] = stand_in
    return seen


def stand_in_of(value: Any) -> Any:
    """Undoes `as_module_sees`, and returns any other value as it is."""
    return vars(value).get(_STAND_IN, value) if isinstance(value, DTensor) else value


class _Distribute(torch.autograd.Function):
    """`from_local` would make a view of the part, which Dynamo cannot make of a stand-in."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, spec: Any) -> Tensor:
        ctx.spec = spec
        ctx.set_materialize_grads(False)
        return compat.dtensor_with(part.detach(), spec)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        # A replicated weight's gradient may still be a partial sum.
        return grad.redistribute(placements=ctx.spec.placements).to_local(), None
