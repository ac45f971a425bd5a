"""What the node `in_tiles` does when it runs: the same small graph for each run of rows.

Within that graph every value with rows is a matrix, whatever its leading dimensions were. A slice
such as `x[:, :-1]` leaves out some rows of each sequence. Values after it are called shifted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A tile's part of a 16-bit weight gradient is made and added in this many pieces.
_PIECES = 8


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """What tiles add up in. A 16-bit sum would be rounded once for each of them."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class Rows(NamedTuple):
    """How a value lies by rows."""

    width: int
    is_shifted: bool = False
    is_transposed: bool = False


class Tile:
    """One run of rows. Its graph takes inputs and hands back results through these methods."""

    def __init__(self, count: int, length: int, kept: slice, results: dict[int, Tensor]) -> None:
        """There are `count` rows, in sequences of `length`, of which a shift keeps those `kept`."""
        self._length, self._kept, self._results = length, range(length)[kept], results
        self._totals = count, count // max(length, 1) * len(self._kept)
        self._spans = [range(0), range(0)]

    def move_to(self, start: int, stop: int) -> None:
        self._spans = [range(start, stop), range(self._kept_before(start), self._kept_before(stop))]

    def as_matrix(self, value: Tensor, rows: Rows) -> Tensor:
        if rows.is_transposed:
            return value.t()
        return value.reshape(self._totals[rows.is_shifted], rows.width)

    def take(self, matrix: Tensor, is_shifted: bool) -> Tensor:
        return matrix[self._spans[is_shifted].start : self._spans[is_shifted].stop]

    def shape(self, width: int, is_shifted: bool) -> list[int]:
        return [len(self._spans[is_shifted]), width]

    def shift(self, value: Tensor) -> Tensor:
        return value.index_select(0, self._positions(value.device))

    def unshift(self, value: Tensor) -> Tensor:
        zeros = value.new_zeros(self.shape(value.shape[1], False))
        return zeros.index_copy_(0, self._positions(value.device), value)

    def put(self, index: int, value: Tensor, is_shifted: bool) -> None:
        if index not in self._results:
            self._results[index] = value.new_empty(self._totals[is_shifted], value.shape[1])
        self.take(self._results[index], is_shifted).copy_(value)

    def add(self, index: int, term: Tensor, divides: bool, is_shifted: bool) -> None:
        """For a sum over all rows, or a mean."""
        term = term.to(sum_dtype(term.dtype))
        term = term / self._totals[is_shifted] if divides else term
        self._results[index] = self._results[index] + term if index in self._results else term

    def add_product(self, index: int, left: Tensor, right: Tensor) -> None:
        if index not in self._results:
            shape = len(left), right.shape[1]
            self._results[index] = left.new_zeros(shape, dtype=sum_dtype(left.dtype))
        total = self._results[index]
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            for piece, rows in zip(total.chunk(_PIECES), left.chunk(_PIECES), strict=True):
                piece.add_(rows @ right)

    def _kept_before(self, row: int) -> int:
        sequences, place = divmod(row, max(self._length, 1))
        return sequences * len(self._kept) + min(max(place - self._kept.start, 0), len(self._kept))

    def _positions(self, device: torch.device) -> Tensor:
        """Where the shifted rows lie among the tile's."""
        ours, each = self._spans[True], max(len(self._kept), 1)
        rows = torch.arange(ours.start, ours.stop, device=device)
        return rows // each * self._length + rows % each + (self._kept.start - self._spans[0].start)


def looping(
    body: Callable[[list[Any]], None],
    inputs: Sequence[Rows | None],
    dtypes: Sequence[torch.dtype],
    kept: slice,
    tiles: int,
) -> Callable[..., tuple[Tensor, ...]]:
    """The target of a node. `inputs` says which arguments have rows; the first of them has all."""
    first = next(at for at, rows in enumerate(inputs) if rows and rows[1:] == (False, False))

    def in_tiles(length: int, *values: Any) -> tuple[Tensor, ...]:
        rows = inputs[first]
        assert rows is not None
        count, results = values[first].numel() // rows.width, dict[int, Tensor]()
        tile, step = Tile(count, length, kept, results), max(-(-count // tiles), 1)
        matrices = [tile.as_matrix(v, r) if r else v for v, r in zip(values, inputs, strict=True)]
        for start in range(0, max(count, 1), step):
            tile.move_to(start, min(start + step, count))
            body([tile, *matrices])
        return tuple(results.pop(index).to(dtype) for index, dtype in enumerate(dtypes))

    return in_tiles
