"""One gather, reduce-scatter or all-reduce of a unit.

Small models leave a GPU waiting for the host, so each step here is one call for all weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from shardpass.runtime import compat
from shardpass.runtime.shards import Shard, after_cast
from shardpass.runtime.transport.buffers import Arena

from .experts import ExpertGather, ExpertReduce
from .layouts import Column, Form, Table, layout_of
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
        experts, forms = _forms(shards, cast_to, are_gradients=False)
        self._layout = layout = layout_of(tuple(forms.values()), link.size)
        self._arena = arena = Arena(link.pool, layout.gather_pieces)
        wire = arena.views((layout, link.rank), lambda: layout.wire_views(arena.pieces, link.rank))
        with link.streams.communicating() as self._done:
            compat.copy_all(wire.own, compat.locals_of(forms))
            self._finish = link.transport.all_gather(wire.tables)
        link.bytes_gathered += layout.received
        self._names, self._columns = list(map(_name, forms)), wire.columns
        #: By name. The values are there after `wait`.
        self.wholes: dict[str, Any] = dict.fromkeys(self._names)
        self._experts = ExpertGather(link, experts) if experts else None
        if self._experts:
            self.wholes |= self._experts.wholes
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
        self.wholes.update(zip(self._names, views.wholes, strict=True))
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
        self.wholes, self._experts = {}, None


class Reduce:
    """Unsharded gradients of a unit on their way to their owners. A missing one counts as zero."""

    @torch.no_grad()
    def __init__(
        self,
        link: Link,
        unit: str,
        shards: Sequence[Shard],
        grads: Mapping[str, Tensor],
        sum_in: torch.dtype | None = None,
    ) -> None:
        self.unit, self._link = unit, link
        experts, forms = _forms(shards, sum_in, are_gradients=True)
        self._experts = ExpertReduce(link, experts, grads) if experts else None
        self._shards, wholes = list(forms), list(map(grads.get, map(_name, forms)))
        self._layout = layout = layout_of(tuple(forms.values()), link.size)
        in_place = layout.sent_in_place(list(map(_is_as_sent, wholes, forms.values())))
        self._arena = Arena(link.pool, layout.reduce_pieces(in_place))
        pieces = iter(self._arena.pieces)
        # Held until `wait`: the transport reads the gradients where they lie.
        self._tables = []
        for table, is_in_place in zip(layout.tables, in_place, strict=True):
            memory: Any = wholes[table.columns[0].position] if is_in_place else next(pieces)
            self._tables.append(rows := memory.view(link.size, table.width))
            if not is_in_place:
                self._stage_table(table, wholes, rows)
                link.before_sum(rows)
        self._sums = [table.new_empty(table.shape[1]) for table in self._tables]
        with link.streams.communicating() as self._done:
            self._finish = link.transport.reduce_scatter(self._tables, self._sums)
        link.bytes_reduced += layout.received

    def _stage_table(self, table: Table, grads: Sequence[Tensor | None], rows: Tensor) -> None:
        size = self._link.size
        even = [
            grad.view(size, column.width)
            for column in table.columns
            if (grad := grads[column.position]) is not None
            and not column.form.dim
            and grad.numel() == size * column.width
            and _is_as_sent(grad, column.form)
        ]
        if len(even) == len(table.columns):
            torch.cat(even, dim=1, out=rows)
            return
        for column in table.columns:
            _stage(grads[column.position], column, rows)

    @torch.no_grad()
    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        """This rank's part of each averaged gradient, in memory that the caller may keep."""
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        tables = list(zip(self._layout.tables, self._sums, strict=True))
        after = {table.dtype: divisors(self._link.size, table.dtype)[1] for table, _ in tables}
        for dtype, divisor in after.items():
            apart = [total for t, total in tables if t.dtype == dtype and not t.is_shared]
            compat.divide_all(apart, divisor)
        averaged = self._experts.wait(timeout) if self._experts else {}
        for table, total in tables:
            views = [column.own_part_of(total) for column in table.columns]
            parts = (
                compat.quotients(views, after[table.dtype])
                if table.is_shared
                else [views[0].detach().contiguous()]
            )
            shards = (self._shards[column.position] for column in table.columns)
            averaged.update(zip(shards, parts, strict=True))
        self._arena.release()
        self._tables, self._sums, self._experts = [], [], None
        del self._finish
        return averaged


class AllReduce:
    """The average of one unit's gradient shards across the replicas of a hybrid mesh."""

    @torch.no_grad()
    def __init__(self, link: Link, unit: str, parts: Mapping[Shard, Tensor]) -> None:
        self.unit = unit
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


def _forms(
    shards: Sequence[Shard], wire: torch.dtype | None, are_gradients: bool
) -> tuple[dict[Shard, Form], dict[Shard, Form]]:
    """Of the weights of which a rank holds only some experts, and of the others."""
    stored = tuple(map(_dtype, compat.locals_of(shards)))
    forms = _forms_of(tuple(map(_traits, shards)), stored, wire, are_gradients)
    others = dict(zip(shards, forms, strict=True))
    return {shard: others.pop(shard) for shard in filter(_holders, shards)}, others


@lru_cache(maxsize=1024)
def _forms_of(
    traits: Sequence[Any], stored: Sequence[torch.dtype], wire: Any, are_gradients: bool
) -> list[Form]:
    forms = []
    for (shape, own_shape, dim, param_dtype), own in zip(traits, stored, strict=True):
        dtype = after_cast(own, param_dtype)
        sent = after_cast(dtype if are_gradients else own, wire)
        forms.append(Form(shape, own_shape, dim, sent, dtype))
    return forms


def _is_as_sent(grad: Tensor | None, form: Form) -> bool:
    return grad is not None and grad.dtype == form.wire and grad.is_contiguous()


def _stage(grad: Tensor | None, column: Column, table: Tensor) -> None:
    """Copy a whole gradient into its column, padded with zeros."""
    if grad is None:
        column.of(table).zero_()
    elif not column.form.shape:
        column.of(table).copy_(grad)
    elif column.width:
        full = column.form.shape[column.form.dim] // column.padded_shape[column.form.dim]
        column.of(table)[full:].zero_()
        for target, source in zip(column.parts_in(table), column.parts_of(grad), strict=True):
            target.copy_(source)
