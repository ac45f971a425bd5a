"""Runs the all-to-alls that take tokens to their experts and back. See `passes/ir/experts.py`.

A route is a table on the host. For each rank of the group and each of that rank's experts,
`route[0]` has the rows that go there, and `route[1]` those that come from there for ours.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .collectives.link import Link

#: Of those that a rank's experts get. Not every operator takes an empty tensor.
FEWEST_ROWS = 1
_SENT, _RECEIVED = 0, 1


class Tokens:
    def __init__(self, link: Link, timeout: float) -> None:
        self._link, self._timeout = link, timeout

    def count_tokens(self, offsets: Tensor, parts: int, count: int) -> tuple[Tensor, ...]:
        each = -(-len(offsets) // parts)
        counts = offsets.new_zeros(2, parts, each, dtype=torch.int64)
        counts.view(2, -1)[:, : len(offsets)] = offsets.diff(prepend=offsets.new_zeros(1))
        self._all_to_all([counts[_SENT].unbind()], [counts[_RECEIVED].unbind()])
        route = counts.cpu()  # the one place where the host waits for the device
        # Rows of zeros make up the fewest that the graph was traced for. They get no gradient.
        arriving, total = counts[_RECEIVED].clone(), int(route[_RECEIVED].sum())
        arriving[-1, -1] += (rows := max(total, FEWEST_ROWS)) - total
        ids = torch.arange(each, device=offsets.device).repeat(parts)
        ids, order = ids.repeat_interleave(arriving.view(-1), output_size=rows).sort(stable=True)
        return route, order, arriving.sum(0).cumsum(0).to(offsets.dtype), ids

    def dispatch(self, route: Tensor, order: Tensor, *rows: Tensor) -> list[Tensor]:
        sent, received = route.sum(2).tolist()
        arrivals = [each.new_empty(len(order), *each.shape[1:]) for each in rows]
        self._all_to_all(
            [_by_rank(each.contiguous(), sent) for each in rows],
            [_by_rank(each, received, clears=True) for each in arrivals],
        )
        return [each.index_select(0, order) for each in arrivals]

    def combine(self, route: Tensor, order: Tensor, count: int, *rows: Tensor) -> list[Tensor]:
        sent, received = route.sum(2).tolist()
        leaving = [each.new_empty(each.shape).index_copy_(0, order, each) for each in rows]
        results = [each.new_empty(count, *each.shape[1:]) for each in rows]
        self._all_to_all(
            [_by_rank(each, received) for each in leaving],
            [_by_rank(each, sent, clears=True) for each in results],
        )
        return results

    def _all_to_all(
        self, sends: Sequence[Sequence[Tensor]], receives: Sequence[Sequence[Tensor]]
    ) -> None:
        """Each tensor comes as a piece for each rank of the group."""
        link = self._link
        stride = link.size // len(sends[0])
        group = range(link.rank % stride, link.size, stride)
        outgoing, incoming = (
            [message for pieces in tensors for message in zip(group, pieces, strict=True)]
            for tensors in (sends, receives)
        )
        with link.streams.communicating() as done:
            finish = link.exchange(outgoing, incoming)
        finish(self._timeout)
        link.streams.compute_after(done)
        link.bytes_of_tokens += link.bytes_from_others(incoming)


def _by_rank(rows: Tensor, counts: list[int], clears: bool = False) -> Sequence[Tensor]:
    """Rows past the last expert's belong to no rank."""
    *pieces, rest = rows.split([*counts, len(rows) - sum(counts)])
    if clears and len(rest):
        rest.zero_()
    return pieces
