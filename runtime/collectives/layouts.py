"""How the weights of a unit lie in memory while they travel.

A large weight travels alone, straight into place. Small ones share a table for each dtype, since
a message costs more than copying them. A weight that is split on a later dimension than the first
is copied too, since its shards do not lie one after the other in the whole. A layout knows
weights only by position, so it is worked out once for all like units and all steps.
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
from shardpass.passes.ir.plan import padded_shape
from shardpass.runtime.shards import Shard

#: A weight's shape, that of this rank's shard, the dimension that is split, and its dtype.
_Form = tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype]


class Column(NamedTuple):
    """One weight's place in each row of a table."""

    position: int
    start: int
    width: int
    shape: tuple[int, ...]
    dim: int
    #: Of what each rank sends, and of this rank's shard, which may be smaller.
    padded_shape: tuple[int, ...]
    own_shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, table: Tensor) -> Tensor:
        return table[:, self.start : self.start + self.width]

    def own_part_of(self, row: Tensor) -> Tensor:
        return row.as_strided(self.own_shape, self.strides, row.storage_offset() + self.start)

    def matching_views(self, table: Tensor, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of a table and of the whole weight that have the same elements, without padding."""
        if not (self.shape and self.width):
            return []
        dim, size = self.dim, self.padded_shape[self.dim]
        shards = self.of(table).unflatten(1, self.padded_shape)
        full, rest = divmod(self.shape[dim], size)
        cut = whole.narrow(dim, 0, full * size).unflatten(dim, (full, size))
        pairs = [(shards[:full], cut.movedim(dim, 0))]
        if rest:
            pairs.append((shards[full].narrow(dim, 0, rest), whole.narrow(dim, full * size, rest)))
        return pairs


class Table(NamedTuple):
    """One message. It has a row for each rank."""

    dtype: torch.dtype
    width: int
    columns: tuple[Column, ...]

    @property
    def is_shared(self) -> bool:
        return len(self.columns) > 1

    @property
    def is_the_weight(self) -> bool:
        """Whether its rows, one after the other, are a whole weight and its padding."""
        return len(self.columns) == 1 and not self.columns[0].dim


@dataclass(frozen=True)
class GatherViews:
    tables: list[Tensor]
    #: By position: where this rank's shard goes, and where the whole weight ends up.
    own: list[Tensor]
    wholes: list[Tensor]
    #: Unless a table is the weight, that is copied from its column to where it is contiguous.
    columns: list[Tensor]
    unpacked: list[Tensor]


class BufferLayout:
    def __init__(self, forms: Sequence[_Form], ranks: int) -> None:
        self._ranks, self._count = ranks, len(forms)
        large, small = [], defaultdict(list)
        for position, (shape, _, dim, dtype) in enumerate(forms):
            chunk = math.prod(padded_shape(shape, dim, ranks))
            if is_small(chunk * dtype.itemsize, ranks):
                small[dtype].append(position)
            else:
                large.append([position])
        self.tables = [_table(forms, each, ranks) for each in (*large, *small.values())]
        #: The bytes that a rank gets from the others.
        self.received = (ranks - 1) * sum(t.width * t.dtype.itemsize for t in self.tables)
        copied = [table for table in self.tables if not table.is_the_weight]
        #: The memory that `gather_views` takes.
        self.gather_pieces = (
            *((ranks * table.width, table.dtype) for table in self.tables),
            *((ranks * c.width, t.dtype) for t in copied for c in t.columns),
        )

    def gather_views(self, pieces: Sequence[Tensor], rank: int) -> GatherViews:
        own, wholes, tables, pairs = {}, {}, [], []
        spare = iter(pieces[len(self.tables) :])
        for table, piece in zip(self.tables, pieces, strict=False):
            tables.append(piece.view(self._ranks, table.width))
            for column in table.columns:
                padded = piece if table.is_the_weight else next(spare)
                whole = padded[: math.prod(column.shape)].view(column.shape)
                if column.dim:
                    pairs += column.matching_views(tables[-1], whole)
                elif table.is_shared:
                    pairs.append((column.of(tables[-1]), padded.view(self._ranks, column.width)))
                own[column.position] = column.own_part_of(tables[-1][rank])
                wholes[column.position] = whole
        columns, unpacked = [source for source, _ in pairs], [target for _, target in pairs]
        order = range(self._count)
        return GatherViews(
            tables, [own[at] for at in order], [wholes[at] for at in order], columns, unpacked
        )


_layout = lru_cache(maxsize=1024)(BufferLayout)


def layout_of(shards: Sequence[Shard], dtypes: Sequence[torch.dtype], ranks: int) -> BufferLayout:
    pairs = zip(shards, dtypes, strict=True)
    return _layout(tuple([(s.shape, s.own_shape, s.dim, dtype) for s, dtype in pairs]), ranks)


def _table(forms: Sequence[_Form], positions: list[int], ranks: int) -> Table:
    columns, start = [], 0
    for position in positions:
        shape, own_shape, dim, _ = forms[position]
        padded = padded_shape(shape, dim, ranks)
        width = math.prod(padded)
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded)))
        columns.append(Column(position, start, width, shape, dim, padded, own_shape, strides))
        start += width
    return Table(forms[positions[0]][-1], start, tuple(columns))
