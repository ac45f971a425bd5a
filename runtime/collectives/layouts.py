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
# A gather below this size, as of a norm, is not worth a second buffer from the pool.
_SLIGHT_BYTES = 2**18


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

    def parts_in(self, table: Tensor) -> list[Tensor]:
        """Views without the padding. `parts_of` has the same elements of the unsharded weight."""
        dim, full, rest = self._cuts
        shards = self.of(table).unflatten(1, self.padded_shape)
        return [shards[:full], shards[full].narrow(dim, 0, rest)] if rest else [shards[:full]]

    def parts_of(self, weight: Tensor) -> list[Tensor]:
        dim, full, rest = self._cuts
        size = self.padded_shape[dim]
        cut = weight.narrow(dim, 0, full * size).unflatten(dim, (full, size)).movedim(dim, 0)
        return [cut, weight.narrow(dim, full * size, rest)] if rest else [cut]

    @property
    def _cuts(self) -> tuple[int, int, int]:
        """The dimension that is split, how many ranks have a full shard, and the rest."""
        dim = self.form.dim
        return dim, *divmod(self.form.shape[dim], max(self.padded_shape[dim], 1))


class Table(NamedTuple):
    """One message. It has a row for each rank."""

    dtype: torch.dtype
    width: int
    columns: tuple[Column, ...]
    #: Whether its rows, one after the other, are an unsharded weight and its padding.
    is_the_weight: bool
    #: Whether each weight divides among the ranks on its first dimension, with no padding.
    is_even: bool

    @property
    def is_shared(self) -> bool:
        return len(self.columns) > 1


class WireViews(NamedTuple):
    tables: list[Tensor]
    #: By position: where this rank's shard goes.
    own: list[Tensor]
    #: Unless a table is the weight, that is copied from its column to where it is contiguous.
    columns: list[Tensor]


class WeightViews(NamedTuple):
    #: By position.
    unsharded: list[Tensor]
    #: What `WireViews.columns` are copied to.
    unpacked: list[Tensor]


class BufferLayout:
    def __init__(self, forms: Sequence[Form], ranks: int) -> None:
        self.forms, self._ranks = forms, ranks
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
        wire = [(ranks * table.width, table.dtype) for table in self.tables]
        copied = [c for table in self.tables if not table.is_the_weight for c in table.columns]
        unpacked = [(ranks * column.width, column.form.dtype) for column in copied]
        is_late = len(copied) == len(forms) and ranks * self.chunk >= _SLIGHT_BYTES
        #: The memory that a gather takes at its start. If all its weights are copied out of their
        #: tables, it trades that for `late_pieces` when they arrive, so as not to hold both.
        self.gather_pieces = wire if is_late else wire + unpacked
        self.late_pieces = unpacked if is_late else []

    def sent_in_place(self, are_contiguous: Sequence[bool]) -> list[bool]:
        """For each table of a reduce: whether it is a gradient, read where that lies."""
        return [
            table.is_the_weight
            and table.is_even
            and are_contiguous[table.columns[0].position]
            and divisors(self._ranks, table.dtype)[0] == 1  # or it is divided before its sum
            for table in self.tables
        ]

    def reduce_pieces(self, in_place: Sequence[bool]) -> list[Piece]:
        """The memory in which the other tables are staged."""
        pairs = zip(self.tables, in_place, strict=True)
        return [(self._ranks * t.width, t.dtype) for t, is_in_place in pairs if not is_in_place]

    def wire_views(self, pieces: Sequence[Tensor], rank: int) -> WireViews:
        own, tables, columns = {}, [], []
        for table, piece in zip(self.tables, pieces, strict=False):
            tables.append(rows := piece.view(self._ranks, table.width))
            for column in table.columns:
                own[column.position] = column.own_part_of(rows[rank])
                if not table.is_the_weight:
                    columns += column.parts_in(rows) if column.form.dim else [column.of(rows)]
        return WireViews(tables, [own[at] for at in range(len(self.forms))], columns)

    def weight_views(self, pieces: Sequence[Tensor]) -> WeightViews:
        """`pieces` are the late ones, if there are any."""
        unsharded, unpacked = {}, []
        spare = iter(pieces if self.late_pieces else pieces[len(self.tables) :])
        for at, table in enumerate(self.tables):
            for column in table.columns:
                padded = pieces[at] if table.is_the_weight else next(spare)
                full = padded[: math.prod(column.form.shape)].view(column.form.shape)
                unsharded[column.position] = full
                if column.form.dim:
                    unpacked += column.parts_of(full)
                elif not table.is_the_weight:
                    unpacked.append(padded.view(self._ranks, column.width))
        return WeightViews([unsharded[at] for at in range(len(self.forms))], unpacked)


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
    is_even = all(not c.form.dim and math.prod(c.form.shape) == ranks * c.width for c in columns)
    return Table(form.wire, start, tuple(columns), is_the_weight, is_even)
