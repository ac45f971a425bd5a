"""Which dimension of each weight is split over the ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.tensor import Shard as Split

from shardpass.errors import ShardpassError
from shardpass.passes.ir.plan import PackedWeight, Weight

PlacementFn = Callable[[nn.Parameter], Any]
# Dimension 0 needs no copy after a gather, and is what FSDP2 takes. So it stays unless its padding
# is over both limits.
_PADDING_SHARE, _PADDING_BYTES = 1 / 8, 256 * 2**10


def placed(weight: Weight, param: nn.Parameter, fn: PlacementFn | None, world_size: int) -> Weight:
    dim = _asked_for(weight, param, fn) if fn else None
    return replace(weight, dim=least_padded(weight, world_size) if dim is None else dim)


def least_padded(weight: Weight, world_size: int) -> int:
    """Dimension 0 if its padding does not matter, or else the first with the least."""
    dims = range(len(weight.shape))
    if not dims or isinstance(weight, PackedWeight):
        return 0
    allowed = max(weight.numel * _PADDING_SHARE, _PADDING_BYTES / weight.dtype.itemsize)
    padding = [replace(weight, dim=d).chunk(world_size) * world_size - weight.numel for d in dims]
    return 0 if padding[0] <= allowed else padding.index(min(padding))


def _asked_for(weight: Weight, param: nn.Parameter, fn: PlacementFn) -> int | None:
    try:
        answer = fn(param)
    except Exception as error:
        raise ShardpassError(
            f"shard_placement_fn raised {type(error).__name__} for parameter {weight.name!r}: "
            f"{error}. It is asked about every parameter, and may answer None."
        ) from error
    if answer is None:
        return None
    said, ndim = f"shard_placement_fn gave {answer!r} for parameter {weight.name!r}", param.ndim
    if type(answer) is not Split:
        raise ShardpassError(f"{said}. Return a torch.distributed.tensor.Shard(dim), or None.")
    if not -max(ndim, 1) <= answer.dim < max(ndim, 1):
        raise ShardpassError(f"{said}, which has {ndim} dimensions. Return one of those, or None.")
    dim = answer.dim % max(ndim, 1)
    if dim and isinstance(weight, PackedWeight):
        raise ShardpassError(
            f"{said}, whose {weight.subclass} packs rows. Return Shard(0) or None."
        )
    return dim
