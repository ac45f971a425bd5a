"""What the node `in_tiles` does when it runs: the same small graph for each piece of an axis."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardpass.passes.compat import has_values

# A tile's part of a 16-bit weight gradient is made and added in this many pieces.
_PIECES = 8
#: The bounds of a slice such as `x[:, :-1]`. A value that comes after one has only that span.
Span = tuple[int, int | None]
WHOLE: Span = (0, None)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """What tiles add up in. A 16-bit sum would be rounded once for each of them."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        for piece, rows in zip(total.chunk(_PIECES), left.chunk(_PIECES), strict=True):
            piece.add_(rows @ right)


class Tiling(NamedTuple):
    """An axis is cut into this many tiles, or into more if each would be too long."""

    tiles: int
    longest: int = sys.maxsize

    def step(self, length: int) -> int:
        return max(min(-(-length // self.tiles), self.longest), 1)

    def count(self, length: int) -> int:
        return max(-(-length // self.step(length)), 1)


class Result(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    #: Its dimensions, from the largest stride to the smallest.
    order: tuple[int, ...]
    is_sum: bool


class Tile:
    """One piece of the axis. Its graph takes inputs and hands back results through these methods.

    Reshapes merge an axis with others. So a dimension has `inner` entries for each index, and the
    whole span may repeat in it.
    """

    def __init__(self, length: int, start: int, stop: int, results: Sequence[Tensor]) -> None:
        self._length, self._start, self._stop, self._results = length, start, stop, results

    def take(self, value: Tensor, dim: int, inner: int, span: Span) -> Tensor:
        return self._part(value, dim, inner, span).flatten(dim, dim + 2)

    def put(self, index: int, value: Tensor, dim: int, inner: int, span: Span) -> None:
        part = self._part(self._results[index], dim, inner, span)
        part.copy_(value.unflatten(dim, part.shape[dim : dim + 3]))

    def shape(self, whole: Sequence[int], dim: int, span: Span) -> list[int]:
        _, count, total = self._within(span)
        return [*whole[:dim], whole[dim] // max(total, 1) * count, *whole[dim + 1 :]]

    def bounds(self, span: Span) -> tuple[int, int]:
        """Where a span begins and ends within this tile."""
        start = max(range(self._length)[slice(*span)].start - self._start, 0)
        return start, start + self._within(span)[1]

    def add(self, index: int, term: Tensor) -> None:
        self._results[index].add_(term)

    def add_matmul(self, index: int, left: Tensor, right: Tensor) -> None:
        add_matmul(self._results[index], left, right)

    def _within(self, span: Span) -> tuple[int, int, int]:
        """Of a span's indices: how many lie before this tile, how many in it, and all."""
        kept = range(self._length)[slice(*span)]
        start, stop = (min(max(at - kept.start, 0), len(kept)) for at in (self._start, self._stop))
        return start, stop - start, len(kept)

    def _part(self, value: Tensor, dim: int, inner: int, span: Span) -> Tensor:
        start, count, total = self._within(span)
        outer = value.shape[dim] // max(total * inner, 1)
        return value.unflatten(dim, (outer, total, inner)).narrow(dim + 1, start, count)


class Picked(Tile):
    """A tile of any indices, for values in which the axis is a dimension of its own."""

    def __init__(self, indices: Tensor, length: int, results: Sequence[Tensor]) -> None:
        super().__init__(length, 0, len(indices), results)
        self._indices = indices

    def take(self, value: Tensor, dim: int, inner: int, span: Span) -> Tensor:
        return value.index_select(dim, self._indices)

    def put(self, index: int, value: Tensor, dim: int, inner: int, span: Span) -> None:
        self._results[index].index_copy_(dim, self._indices, value)


def picked_tiles(indices: Tensor, step: int) -> Sequence[Tensor]:
    """`split` alone would make one tile of no indices."""
    return indices.split(step) if len(indices) else ()


def looping(
    body: Callable[[list[Any]], None], results: Sequence[Result], tiling: Tiling
) -> Callable[..., tuple[Tensor, ...]]:
    """The target of a node. It takes the axis's length, the results' shapes, and the inputs."""

    def in_tiles(
        length: int, shapes: Sequence[Sequence[int]], *values: Any, only: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        made, step = list(map(_allocate, results, shapes)), tiling.step(length)
        if only is None or not has_values(only):
            starts = range(0, max(length, 1), step)
            # A dry run has no values to fill in, and no tile takes more memory than the first.
            is_dry = not (any(map(has_values, made)) or get_proxy_mode())
            for start in starts[:1] if is_dry else starts:
                body([Tile(length, start, min(start + step, length), made), *values])
        else:
            for each in made:
                each.zero_()
            indices = only.nonzero()[:, 0]  # for which the host waits
            for part in picked_tiles(indices, step):
                body([Picked(part, length, made), *values])
        return tuple(made.pop(0).to(result.dtype) for result in results)

    return in_tiles


def _allocate(result: Result, shape: Sequence[int]) -> Tensor:
    dtype = sum_dtype(result.dtype) if result.is_sum else result.dtype
    made = torch.empty_permuted(shape, result.order, dtype=dtype, device=result.device)
    return made.zero_() if result.is_sum else made
