"""How the weights of a unit lie in memory while they travel.

A large weight travels alone, straight into place. Small ones share a table for each dtype, since
a message costs more than copying them. A layout knows weights only by position, so it is worked
out once for all like units and all steps.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardpass.passes.estimates.traffic import is_small
from shardpass.runtime.shards import Shard

#: A weight's shape, that of this rank's shard, the elements that each rank sends, and their dtype.
_Form = tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype]


class Column(NamedTuple):
    """One weight's place in each row of a table."""

    position: int
    start: int
    width: int
    shape: tuple[int, ...]
    #: Of this rank's shard, which may be narrower than the column.
    own_shape: tuple[int, ...]
    own_strides: tuple[int, ...]

    def of(self, table: Tensor) -> Tensor:
        return table[:, self.start : self.start + self.width]

    def own_part_of(self, row: Tensor) -> Tensor:
        return row.as_strided(self.own_shape, self.own_strides, row.storage_offset() + self.start)


class Table(NamedTuple):
    """One message. It has a row for each rank."""

    dtype: torch.dtype
    width: int
    columns: tuple[Column, ...]

    @property
    def is_shared(self) -> bool:
        return len(self.columns) > 1


@dataclass(frozen=True)
class GatherViews:
    tables: list[Tensor]
    #: By position: where this rank's shard goes, and where the whole weight ends up.
    own: list[Tensor]
    wholes: list[Tensor]
    #: Weights in a shared table are copied from their columns to where their rows are adjacent.
    columns: list[Tensor]
    unpacked: list[Tensor]


class BufferLayout:
    def __init__(self, forms: Sequence[_Form], ranks: int) -> None:
        self._ranks, self._count = ranks, len(forms)
        large, small = [], defaultdict(list)
        for position, (_, _, chunk, dtype) in enumerate(forms):
            if is_small(chunk * dtype.itemsize, ranks):
                small[dtype].append(position)
            else:
                large.append([position])
        self.tables = [_table(forms, positions) for positions in (*large, *small.values())]
        #: The bytes that a rank gets from the others.
        self.received = (ranks - 1) * sum(t.width * t.dtype.itemsize for t in self.tables)
        #: The memory that `gather_views` takes.
        self.gather_pieces = (
            *((ranks * table.width, table.dtype) for table in self.tables),
            *((ranks * c.width, t.dtype) for t in self.tables if t.is_shared for c in t.columns),
        )

    def gather_views(self, pieces: Sequence[Tensor], rank: int) -> GatherViews:
        own, wholes, tables, columns, unpacked = {}, {}, [], [], []
        spare = iter(pieces[len(self.tables) :])
        for table, piece in zip(self.tables, pieces, strict=False):
            tables.append(piece.view(self._ranks, table.width))
            for column in table.columns:
                padded = next(spare) if table.is_shared else piece
                if table.is_shared:
                    columns.append(column.of(tables[-1]))
                    unpacked.append(padded.view(self._ranks, column.width))
                own[column.position] = column.own_part_of(tables[-1][rank])
                wholes[column.position] = padded[: math.prod(column.shape)].view(column.shape)
        order = range(self._count)
        return GatherViews(
            tables, [own[at] for at in order], [wholes[at] for at in order], columns, unpacked
        )


_layout = lru_cache(maxsize=1024)(BufferLayout)


def layout_of(shards: Sequence[Shard], dtypes: Sequence[torch.dtype], ranks: int) -> BufferLayout:
    pairs = zip(shards, dtypes, strict=True)
    return _layout(tuple([(s.shape, s.own_shape, s.chunk, dtype) for s, dtype in pairs]), ranks)


def _table(forms: Sequence[_Form], positions: list[int]) -> Table:
    columns, start = [], 0
    for position in positions:
        shape, own_shape, width, _ = forms[position]
        strides = tuple(math.prod(own_shape[axis + 1 :]) for axis in range(len(own_shape)))
        columns.append(Column(position, start, width, shape, own_shape, strides))
        start += width
    return Table(forms[positions[0]][-1], start, tuple(columns))
