"""One gather, reduce-scatter or all-reduce of a unit.

Small models leave a GPU waiting for the host, so each step here is one call for all weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from shardpass.runtime import compat
from shardpass.runtime.shards import Shard, after_cast
from shardpass.runtime.transport.buffers import Arena

from .experts import ExpertGather, ExpertReduce
from .layouts import BufferLayout, Column, Form, Table, layout_of
from .link import Link, divisors

_traits = attrgetter("shape", "own_shape", "dim", "precision.param_dtype")
_name, _holders, _dtype, _device = map(attrgetter, ("name", "holders", "dtype", "device"))


class Gather:
    """Unsharded weights of one unit, in flight until `wait`, and valid until `release`."""

    @torch.no_grad()
    def __init__(
        self, link: Link, unit: str, shards: Sequence[Shard], cast_to: torch.dtype | None = None
    ) -> None:
        self.unit, self.cast_to, self._link = unit, cast_to, link
        self._is_offloaded = not {*map(_device, compat.locals_of(shards))} <= {link.pool.device}
        experts, shards, layout = _laid_out(shards, link, cast_to, are_gradients=False)
        self._layout = layout
        self._arena = arena = Arena(link.pool, layout.gather_pieces)
        wire = arena.views((layout, link.rank), lambda: layout.wire_views(arena.pieces, link.rank))
        with link.streams.communicating() as self._done:
            compat.copy_all(wire.own, compat.locals_of(shards))
            self._finish = link.transport.all_gather(wire.tables)
        link.bytes_gathered += layout.received
        self._names, self._columns = list(map(_name, shards)), wire.columns
        #: By name. The values are there after `wait`.
        self.unsharded: dict[str, Any] = dict.fromkeys(self._names)
        self._experts = ExpertGather(link, experts) if experts else None
        if self._experts:
            self.unsharded |= self._experts.unsharded
        self.has_arrived = False

    def wait(self, timeout: float) -> None:
        if self.has_arrived:
            return
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        layout, wire = self._layout, self._arena
        if layout.late_pieces:
            self._arena = Arena(self._link.pool, layout.late_pieces)
        views = self._arena.views(layout, lambda: layout.weight_views(self._arena.pieces))
        compat.copy_all(views.unpacked, self._columns)
        self.unsharded.update(zip(self._names, views.unsharded, strict=True))
        self._columns = []
        del self._finish  # which may refer to the tables
        if layout.late_pieces:
            wire.release()
        if self._experts:
            self._experts.wait(timeout)
        self.has_arrived = True

    def release(self) -> None:
        assert self.has_arrived, "a buffer that the transport still writes to cannot be reused"
        if self._is_offloaded:  # no stream orders what the host writes to the shards next
            self._link.streams.host_after(self._experts.done if self._experts else self._done)
        self._arena.release()
        if self._experts:
            self._experts.release()
        self.unsharded, self._experts = {}, None


class Reduce:
    """Unsharded gradients of a unit on their way to their owners. A missing one counts as zero."""

    @torch.no_grad()
    def __init__(
        self,
        link: Link,
        shards: Sequence[Shard],
        grads: dict[str, Tensor],
        sum_in: torch.dtype | None = None,
    ) -> None:
        """This empties `grads`, so that those which are staged die before the sums are made."""
        self._link = link
        experts, self._shards, self._layout = _laid_out(shards, link, sum_in, are_gradients=True)
        self._experts = ExpertReduce(link, experts, grads) if experts else None
        self._stage(list(map(grads.get, map(_name, self._shards))))
        grads.clear()
        sums = [table.new_empty(table.shape[1]) for table in self._tables]
        with link.streams.communicating() as self._done:
            self._finish = link.transport.reduce_scatter(self._tables, sums)
        self._sums = dict(enumerate(sums))
        link.bytes_reduced += self._layout.received

    def _stage(self, grads: Sequence[Any]) -> None:
        link, layout = self._link, self._layout
        are_as_sent = list(map(_is_as_sent, grads, layout.forms))
        self._in_place = tuple(layout.sent_in_place(are_as_sent))
        self._arena = Arena(link.pool, layout.reduce_pieces(self._in_place))
        pieces = iter(self._arena.pieces)
        # Held until `wait`: the transport reads the gradients where they lie.
        self._tables: list[Tensor] = []
        for table, is_in_place in zip(layout.tables, self._in_place, strict=True):
            memory = grads[table.columns[0].position] if is_in_place else next(pieces)
            self._tables.append(rows := memory.view(link.size, table.width))
            if not is_in_place:
                _stage_table(table, grads, are_as_sent, rows)
                link.before_sum(rows)

    @torch.no_grad()
    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        """This rank's part of each averaged gradient, in memory that the caller may keep."""
        self._finish(timeout)
        del self._finish  # which may refer to the sums
        link, tables = self._link, self._layout.tables
        link.streams.compute_after(self._done)
        averaged = self._experts.wait(timeout) if self._experts else {}
        for dtype in {table.dtype for table in tables}:
            apart = (at for at, t in enumerate(tables) if t.dtype == dtype and not t.is_shared)
            compat.divide_all([self._sums[at] for at in apart], divisors(link.size, dtype)[1])
        for at, table in enumerate(tables):
            shards = (self._shards[column.position] for column in table.columns)
            averaged.update(zip(shards, self._parts(at), strict=True))
        self._arena.release()
        self._tables, self._sums, self._experts = [], {}, None
        return averaged

    def _parts(self, at: int) -> Sequence[Tensor]:
        table = self._layout.tables[at]
        if not table.is_shared:
            return [table.columns[0].own_part_of(self._sums[at]).detach().contiguous()]
        # By way of the staged table, so that the sum and its copies are never alive together.
        row = self._tables[at][self._link.rank]
        row.copy_(self._sums.pop(at))
        views = self._arena.views(
            (self._layout, self._in_place, at), lambda: [c.own_part_of(row) for c in table.columns]
        )
        return compat.quotients(views, divisors(self._link.size, table.dtype)[1])


class AllReduce:
    """The average of one unit's gradient shards across the replicas of a hybrid mesh."""

    @torch.no_grad()
    def __init__(self, link: Link, parts: Mapping[Shard, Tensor]) -> None:
        self._link = link
        # Held until `wait`: the transport reads them where they lie.
        self._parts = [link.before_sum(part).reshape(-1) for part in parts.values()]
        self._sums = {shard: part.new_empty(part.shape) for shard, part in parts.items()}
        with link.streams.communicating() as self._done:
            flat = [total.view(-1) for total in self._sums.values()]
            self._finish = link.transport.all_reduce(self._parts, flat)
        link.bytes_reduced += sum(part.nbytes for part in self._parts)

    @torch.no_grad()
    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        """The averages, with the same bits on every replica."""
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        return {shard: self._link.after_sum(total) for shard, total in self._sums.items()}


def _laid_out(
    shards: Sequence[Shard], link: Link, wire: torch.dtype | None, are_gradients: bool
) -> tuple[dict[Shard, Form], list[Shard], BufferLayout]:
    """The weights of which a rank holds only some experts, the others, and the layout of those."""

    def layout(some: Sequence[Shard]) -> BufferLayout:
        stored = tuple(map(_dtype, compat.locals_of(some)))
        return _layout_for(tuple(map(_traits, some)), stored, wire, are_gradients, link.size)

    stacked, others = list(filter(_holders, shards)), list(filterfalse(_holders, shards))
    experts = dict(zip(stacked, layout(stacked).forms, strict=True)) if stacked else {}
    return experts, others, layout(others)


@lru_cache(maxsize=1024)
def _layout_for(
    traits: Sequence[Any], stored: Sequence[torch.dtype], wire: Any, are_gradients: bool, ranks: int
) -> BufferLayout:
    forms = []
    for (shape, own_shape, dim, param_dtype), own in zip(traits, stored, strict=True):
        dtype = after_cast(own, param_dtype)
        sent = after_cast(dtype if are_gradients else own, wire)
        forms.append(Form(shape, own_shape, dim, sent, dtype))
    return layout_of(tuple(forms), ranks)


def _is_as_sent(grad: Tensor | None, form: Form) -> bool:
    return grad is not None and grad.dtype == form.wire and grad.is_contiguous()


def _stage_table(
    table: Table, grads: Sequence[Any], are_as_sent: Sequence[bool], rows: Tensor
) -> None:
    if table.is_even and all(are_as_sent[column.position] for column in table.columns):
        size = len(rows)
        torch.cat([grads[c.position].view(size, c.width) for c in table.columns], 1, out=rows)
        return
    for column in table.columns:
        _stage_column(grads[column.position], column, rows)


def _stage_column(grad: Tensor | None, column: Column, table: Tensor) -> None:
    """Copy an unsharded gradient into its column, padded with zeros."""
    if grad is None:
        column.of(table).zero_()
    elif not column.form.shape:
        column.of(table).copy_(grad)
    elif column.width:
        full = column.form.shape[column.form.dim] // column.padded_shape[column.form.dim]
        column.of(table)[full:].zero_()
        for target, source in zip(column.parts_in(table), column.parts_of(grad), strict=True):
            target.copy_(source)
