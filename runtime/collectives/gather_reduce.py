"""One gather, reduce-scatter or all-reduce of a unit.

Small models leave a GPU waiting for the host, so each step here is one call for all weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardpass.runtime import compat
from shardpass.runtime.shards import Shard, versions
from shardpass.runtime.transport.buffers import Arena

from .experts import ExpertGather, ExpertReduce
from .layouts import Column, Table, layout_of
from .link import Link


class Gather:
    """Whole weights of one unit, in flight until `wait`, and valid until `release`."""

    @torch.no_grad()
    def __init__(self, link: Link, unit: str, shards: Sequence[Shard]) -> None:
        self.unit = unit
        self._link = link
        self.versions = dict(zip([s.name for s in shards], versions(shards), strict=True))
        experts, shards = _experts_apart(shards)
        layout = layout_of(shards, [shard.dtype for shard in shards], link.size)
        self._arena = Arena(link.pool, layout.gather_pieces)
        views = self._arena.views(
            (layout, link.rank), lambda: layout.gather_views(self._arena.pieces, link.rank)
        )
        ours = [shard.local for shard in shards]
        with link.streams.communicating() as self._done:
            compat.copy_all(views.own, ours)
            self._finish = link.transport.all_gather(views.tables)
        link.bytes_gathered += layout.received
        self._unpack = views.unpacked, views.columns
        self._is_offloaded = any(local.device != link.pool.device for local in ours)
        self.wholes = {shard.name: whole for shard, whole in zip(shards, views.wholes, strict=True)}
        self._experts = [ExpertGather(link, experts)] if experts else []
        for gather in self._experts:
            self.wholes |= gather.wholes
        self.has_arrived = False

    def wait(self, timeout: float) -> None:
        if not self.has_arrived:
            self._finish(timeout)
            self._link.streams.compute_after(self._done)
            compat.copy_all(*self._unpack)
            for gather in self._experts:
                gather.wait(timeout)
            self.has_arrived = True

    def release(self) -> None:
        assert self.has_arrived, "a buffer that the transport still writes to cannot be reused"
        if self._is_offloaded:  # no stream orders what the host writes to the shards next
            self._link.streams.host_after(self._done)
        self._arena.release()
        while self._experts:
            self._experts.pop().release()
        self.wholes, self._unpack = {}, ([], [])


class Reduce:
    """Whole gradients of one unit on their way to their owners. A missing one counts as zero."""

    @torch.no_grad()
    def __init__(
        self, link: Link, unit: str, shards: Sequence[Shard], grads: Mapping[str, Tensor]
    ) -> None:
        self.unit = unit
        experts, shards = _experts_apart(shards)
        self._experts = ExpertReduce(link, experts, grads) if experts else None
        self._link, self._shards = link, shards
        self._layout = layout_of(shards, [shard.reduce_dtype for shard in shards], link.size)
        tables, wholes = self._layout.tables, [grads.get(shard.name) for shard in shards]
        as_is = [self._as_it_lies(table, wholes) for table in tables]
        staged = [table for table, source in zip(tables, as_is, strict=True) if source is None]
        self._arena = Arena(link.pool, [(link.size * table.width, table.dtype) for table in staged])
        pieces = iter(self._arena.pieces)
        # Held until `wait`: the transport reads the gradients where they lie.
        self._tables = []
        for table, source in zip(tables, as_is, strict=True):
            rows = (next(pieces) if source is None else source).view(link.size, table.width)
            if source is None:
                self._stage_table(table, wholes, rows)
                link.before_sum(rows)
            self._tables.append(rows)
        self._sums = [table.new_empty(table.shape[1]) for table in self._tables]
        with link.streams.communicating() as self._done:
            self._finish = link.transport.reduce_scatter(self._tables, self._sums)
        link.bytes_reduced += self._layout.received

    def _as_it_lies(self, table: Table, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The gradient that can itself serve as this table, if there is one."""
        grad = grads[table.columns[0].position]
        if not table.is_the_weight or grad is None or grad.numel() != table.width * self._link.size:
            return None
        is_ready = grad.dtype == table.dtype and self._link.divisors(table.dtype)[0] == 1
        return grad if is_ready and grad.is_contiguous() else None

    def _stage_table(self, table: Table, grads: Sequence[Tensor | None], rows: Tensor) -> None:
        size = self._link.size
        even = [
            grad.view(size, column.width)
            for column in table.columns
            if (grad := grads[column.position]) is not None
            and not column.dim
            and grad.numel() == size * column.width
            and grad.dtype == table.dtype
            and grad.is_contiguous()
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
        after = {table.dtype: self._link.divisors(table.dtype)[1] for table, _ in tables}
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


def _experts_apart(shards: Sequence[Shard]) -> tuple[Sequence[Shard], Sequence[Shard]]:
    experts = [shard for shard in shards if shard.holders]
    return experts, [shard for shard in shards if not shard.holders] if experts else shards


def _stage(grad: Tensor | None, column: Column, table: Tensor) -> None:
    """Copy a whole gradient into its column, padded with zeros."""
    if grad is None:
        column.of(table).zero_()
    elif not column.shape:
        column.of(table).copy_(grad)
    elif column.width:
        full = column.shape[column.dim] // column.padded_shape[column.dim]
        column.of(table)[full:].zero_()
        for target, source in column.matching_views(table, grad):
            target.copy_(source)
