"""A lookup in a sharded table, and its gradient, for which only the rows that it names travel.

All ranks' indices go to all. So the sizes of the messages do not depend on their values, and the
host never waits for the device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardpass.runtime.shards import Shard

from .link import Link

_NO_ROW = -1


def _table_of(own: Tensor | None, count: int, like: Tensor, link: Link, padding: int) -> Tensor:
    """With `count` entries like `like` for each rank, and this rank's in place."""
    table = like.new_empty(link.size, count, *like.shape)
    given = 0 if own is None else len(own)
    table[link.rank, given:] = padding
    if own is not None:
        table[link.rank, :given] = own
    return table.view(link.size, -1)


def _own_rows(indices: Tensor, shard: Shard, link: Link) -> tuple[Tensor, Tensor]:
    """The indices as rows of this rank's shard, and which of them it does not have."""
    rows = indices.view(-1) - link.rank * shard.padded_shape[0]
    return rows, (rows < 0) | (rows >= shard.own_shape[0])


def _index(link: Link) -> Tensor:
    return torch.empty((), dtype=torch.int64, device=link.pool.device)


@torch.no_grad()
def fetch_rows(
    link: Link, shard: Shard, indices: Tensor | None, count: int, timeout: float
) -> Tensor:
    """`count` is the most indices that any rank has, and the length of the result."""
    asked = _table_of(indices, count, _index(link), link, _NO_ROW)
    with link.streams.communicating() as done:
        finish = link.transport.all_gather([asked])
    finish(timeout)
    link.streams.compute_after(done)
    (rows, is_foreign), local = _own_rows(asked, shard, link), shard.local.detach()
    local = local if len(local) else local.new_zeros(1, shard.shape[1])
    # Of the terms of each sum, only the owner's is not zero.
    terms = local[rows.masked_fill(is_foreign, 0)].to(shard.dtype)
    terms.masked_fill_(is_foreign[:, None], 0)
    found = terms.new_empty(count, shard.shape[1])
    with link.streams.communicating() as done:
        finish = link.transport.reduce_scatter([terms.view(link.size, -1)], [found.view(-1)])
    finish(timeout)
    link.streams.compute_after(done)
    link.bytes_gathered += asked[1:].nbytes + (link.size - 1) * found.nbytes
    return found


class RowReduce:
    """Like a `Reduce` of the table's gradient, which is zero but for the rows of `indices`."""

    @torch.no_grad()
    def __init__(
        self,
        link: Link,
        shard: Shard,
        indices: Tensor | None,
        grads: Tensor | None,
        count: int,
        sum_in: torch.dtype | None,
    ) -> None:
        self._link, self._shard, self._sum_in = link, shard, sum_in or shard.dtype
        row = torch.empty(shard.shape[1], dtype=shard.dtype, device=link.pool.device)
        self._tables = [
            _table_of(indices, count, _index(link), link, _NO_ROW),
            _table_of(grads, count, row, link, 0),
        ]
        with link.streams.communicating() as self._done:
            self._finish = link.transport.all_gather(self._tables)
        link.bytes_reduced += sum(table[1:].nbytes for table in self._tables)

    @torch.no_grad()
    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        self._finish(timeout)
        link, shard, own = self._link, self._shard, self._shard.own_shape[0]
        link.streams.compute_after(self._done)
        rows, is_foreign = _own_rows(self._tables[0], shard, link)
        terms = link.before_sum(self._tables[1].view(len(rows), -1).to(self._sum_in))
        # Other ranks' rows count as the padding, which lies past our own.
        rows.masked_fill_(is_foreign, own)
        total = torch.ops.aten.embedding_dense_backward(terms, rows, own + 1, own, False)
        return {shard: link.after_sum(total[:own].detach())}
