"""A parameter as the runtime sees it: this rank's part, and how the parts lie together."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy

from .compat import local_of, version_of, versions_of

Version = tuple[int, int]
_PART = re.compile(r"(.*)\[1/(\d+)\]")


def padded_shape(shape: tuple[int, ...], dim: int, world_size: int) -> tuple[int, ...]:
    """The first rank's shard. As `torch.chunk` and DTensor split, the last get less, or nothing."""
    return tuple(-(-size // world_size) if at == dim else size for at, size in enumerate(shape))


def after_cast(dtype: torch.dtype, to: torch.dtype | None) -> torch.dtype:
    """Only real floating-point weights and gradients are ever cast."""
    return to if to and dtype.is_floating_point else dtype


def part_name(name: str, parts: int) -> str:
    """A rank's experts of a stacked weight have a name of their own, and travel like any weight."""
    return f"{name}[1/{parts}]"


def split_name(name: str) -> tuple[str, int]:
    """The parameter that a name stands for, and into how many parts its experts are divided."""
    match = _PART.fullmatch(name) if name[-1:] == "]" else None
    return (match[1], int(match[2])) if match else (name, 1)


@cache
def holders(parts: int, world_size: int) -> tuple[int, ...]:
    """For each rank, its part. Neighbours have the same, whose shards on dimension 0 are theirs."""
    return tuple(rank * parts // world_size for rank in range(world_size))


def own_slice(full: Tensor, dim: int, rank: int, world_size: int) -> Tensor:
    """A view of the part of an unsharded tensor that a rank keeps."""
    if full.ndim == 0:
        return full
    size = padded_shape(full.shape, dim, world_size)[dim]
    return full[(slice(None),) * dim + (slice(rank * size, (rank + 1) * size),)]


@dataclass(eq=False)
class Shard:
    name: str
    unit: str
    #: The DTensor that the model and the optimizer hold.
    param: torch.nn.Parameter
    world_size: int
    #: Under tensor parallelism: the layout that the parameter had, and the shape of this rank's
    #: part in it. To the runtime, that part is the unsharded weight.
    split_spec: Any = None
    part_shape: tuple[int, ...] | None = None
    precision: MixedPrecisionPolicy = field(default_factory=MixedPrecisionPolicy)
    #: A weak reference to its module. Without one, no tensor subclass packs it for gathers.
    holder: Callable[[], Any] | None = None
    #: The dimension that is split over the ranks.
    dim: int = 0
    #: If each rank computes with only some experts: which part of dimension 0 each has. That part
    #: is then the unsharded weight.
    holders: tuple[int, ...] = ()
    #: What the average of the ranks' gradients is multiplied by.
    gradient_scale: float = 1.0

    def __post_init__(self) -> None:
        self.shape = tuple(self.param.shape) if self.part_shape is None else self.part_shape
        self.own_shape = tuple(self.local.shape)
        self.numel = math.prod(self.shape)
        self.padded_shape = padded_shape(self.shape, self.dim, self.world_size)

    @property
    def local(self) -> Tensor:
        return local_of(self.param)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the unsharded weight."""
        return after_cast(local_of(self.param).dtype, self.precision.param_dtype)

    def on_the_wire(self, dtype: torch.dtype | None) -> torch.dtype:
        """In a gather that casts to `dtype`."""
        return after_cast(local_of(self.param).dtype, dtype)

    @property
    def is_packed(self) -> bool:
        return self.holder is not None and hasattr(self.local, "fsdp_pre_all_gather")

    @property
    def version(self) -> Version:
        """Changes with each write that autograd would notice, and if the parameter is replaced."""
        return id(self.param), version_of(self.param)

    def with_values(self, values: Any) -> Shard:
        """The same layout over another DTensor, such as a gradient."""
        return replace(self, param=values)

    def as_stored(self) -> Shard:
        """The same shard, gathered with neither cast nor packing."""
        return replace(self, precision=MixedPrecisionPolicy(), holder=None)

    def with_all_experts(self) -> Shard:
        """Where the user has placed the experts: the same shard, gathered with all of them."""
        return replace(self, holders=(), part_shape=None, split_spec=None) if self.holders else self

    def as_part(self, parts: int) -> Shard:
        """The same shard, for a graph that sends its tokens to the other experts."""
        return replace(
            self,
            name=part_name(self.name, parts),
            part_shape=padded_shape(self.shape, 0, parts),
            holders=holders(parts, self.world_size),
        )

    def unsharded_in(self, padded: Tensor) -> Tensor:
        """The unsharded weight as a view of a flat buffer that holds every rank's rows."""
        return padded[: self.numel].view(self.shape)


def versions(shards: Iterable[Shard]) -> list[Version]:
    """The `version` of each, at a fraction of the cost."""
    params = [shard.param for shard in shards]
    return list(zip(map(id, params), versions_of(params), strict=True))
