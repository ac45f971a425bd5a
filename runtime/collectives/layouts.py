"""How the weights of a unit lie in memory while they travel. The memory model reads this too.

A large weight travels alone, straight into place. Small ones share a table for each dtype, since
a message costs more than copying them. A weight that is split on a later dimension than the first
is copied too, since its shards do not lie one after the other in the unsharded weight. A layout
knows weights only by position, so it is worked out once for all like units and all steps.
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

from shardpass.runtime.shards import padded_shape
from shardpass.runtime.transport.buffers import Piece

from .link import divisors

# Below either size, to copy a weight into a shared message costs less than a message of its own.
_SMALL_CHUNK_BYTES = 64 * 2**10
_SMALL_WEIGHT_BYTES = 2**20


class Form(NamedTuple):
    """All that a layout knows of a weight or of its gradient."""

    shape: tuple[int, ...]
    #: Of this rank's shard, which may be smaller than what each rank sends.
    own_shape: tuple[int, ...]
    #: The dimension that is split over the ranks.
    dim: int
    #: The dtype that travels, and the one that modules compute in.
    wire: torch.dtype
    dtype: torch.dtype


class Column(NamedTuple):
    """One weight's place in each row of a table."""

    position: int
    start: int
    width: int
    form: Form
    #: Of what each rank sends.
    padded_shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, table: Tensor) -> Tensor:
        return table[:, self.start : self.start + self.width]

    def own_part_of(self, row: Tensor) -> Tensor:
        return row.as_strided(self.form.own_shape, self.strides, row.storage_offset() + self.start)

    def matching_views(self, table: Tensor, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of a table and of the unsharded weight with the same elements, without padding."""
        if not (self.form.shape and self.width):
            return []
        dim, size = self.form.dim, self.padded_shape[self.form.dim]
        shards = self.of(table).unflatten(1, self.padded_shape)
        full, rest = divmod(self.form.shape[dim], size)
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
    #: Whether its rows, one after the other, are an unsharded weight and its padding.
    is_the_weight: bool
    #: Whether a contiguous gradient can itself serve as this table, with no copy.
    is_the_gradient: bool

    @property
    def is_shared(self) -> bool:
        return len(self.columns) > 1


@dataclass(frozen=True)
class GatherViews:
    tables: list[Tensor]
    #: By position: where this rank's shard goes, and where the unsharded weight ends up.
    own: list[Tensor]
    wholes: list[Tensor]
    #: Unless a table is the weight, that is copied from its column to where it is contiguous.
    columns: list[Tensor]
    unpacked: list[Tensor]


class BufferLayout:
    def __init__(self, forms: Sequence[Form], ranks: int) -> None:
        self._ranks, self._count = ranks, len(forms)
        large, small = [], defaultdict(list)
        for position, form in enumerate(forms):
            chunk = math.prod(padded_shape(form.shape, form.dim, ranks)) * form.wire.itemsize
            if chunk < _SMALL_CHUNK_BYTES or chunk * ranks < _SMALL_WEIGHT_BYTES:
                small[form.wire].append(position)
            else:
                large.append([position])
        self.tables = [_table(forms, each, ranks) for each in (*large, *small.values())]
        #: The bytes of one rank's row in all tables, and those that a rank gets from the others.
        self.chunk = sum(table.width * table.dtype.itemsize for table in self.tables)
        self.received = (ranks - 1) * self.chunk
        copied = [c for table in self.tables if not table.is_the_weight for c in table.columns]
        #: The memory that `gather_views` takes.
        self.gather_pieces = (
            *((ranks * table.width, table.dtype) for table in self.tables),
            *((ranks * column.width, column.form.dtype) for column in copied),
        )

    def sent_in_place(self, are_contiguous: Sequence[bool]) -> list[bool]:
        """For each table of a reduce: whether it is a gradient, read where that lies."""
        return [t.is_the_gradient and are_contiguous[t.columns[0].position] for t in self.tables]

    def reduce_pieces(self, in_place: Sequence[bool]) -> list[Piece]:
        """The memory in which the other tables are staged."""
        pairs = zip(self.tables, in_place, strict=True)
        return [(self._ranks * t.width, t.dtype) for t, is_in_place in pairs if not is_in_place]

    def gather_views(self, pieces: Sequence[Tensor], rank: int) -> GatherViews:
        own, wholes, tables, pairs = {}, {}, [], []
        spare = iter(pieces[len(self.tables) :])
        for table, piece in zip(self.tables, pieces, strict=False):
            tables.append(piece.view(self._ranks, table.width))
            for column in table.columns:
                padded = piece if table.is_the_weight else next(spare)
                whole = padded[: math.prod(column.form.shape)].view(column.form.shape)
                if column.form.dim:
                    pairs += column.matching_views(tables[-1], whole)
                elif not table.is_the_weight:
                    pairs.append((column.of(tables[-1]), padded.view(self._ranks, column.width)))
                own[column.position] = column.own_part_of(tables[-1][rank])
                wholes[column.position] = whole
        columns, unpacked = [source for source, _ in pairs], [target for _, target in pairs]
        order = range(self._count)
        return GatherViews(
            tables, [own[at] for at in order], [wholes[at] for at in order], columns, unpacked
        )


layout_of = lru_cache(maxsize=1024)(BufferLayout)


def _table(forms: Sequence[Form], positions: list[int], ranks: int) -> Table:
    columns, start = [], 0
    for position in positions:
        form = forms[position]
        padded = padded_shape(form.shape, form.dim, ranks)
        width = math.prod(padded)
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded)))
        columns.append(Column(position, start, width, form, padded, strides))
        start += width
    is_the_weight = len(columns) == 1 and not form.dim and form.wire == form.dtype
    is_as_sent = math.prod(form.shape) == ranks * start and divisors(ranks, form.wire)[0] == 1
    return Table(form.wire, start, tuple(columns), is_the_weight, is_the_weight and is_as_sent)
