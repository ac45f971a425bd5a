"""Runs the all-to-alls that take tokens to their experts and back. See `passes/ir/experts.py`.

A route is a table on the host, with a row for each rank of the group. `route[0]` has the rows that
go to each of that rank's experts, and `route[1]` those that come from there for ours. Two more
columns say how many of those travel in the first round, and how many in each later one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .collectives.link import Link

#: Under a budget: the rows that a rank takes in the first round and in each later one, as
#: multiples of what it would get from an even router.
FIRST_ROUND, LATER_ROUND = 1.25, 0.5
# A rank with a far shorter input must not make the others send theirs a few rows at a time.
_MOST_TIMES_SHORTER = 4
# Of those that a rank's experts get. Not every operator takes an empty tensor.
_FEWEST_ROWS = 1
_SENT, _RECEIVED = 0, 1
#: Takes the order, the offsets and the experts of the rows that have arrived, and then those rows.
Experts = Callable[..., Sequence[Tensor]]


class _Round(NamedTuple):
    #: For each rank: where its part lies among this rank's rows, and how many rows it sends.
    sent: list[slice]
    received: list[int]
    #: By rank and expert.
    arriving: Tensor

    @classmethod
    def of(cls, route: Tensor, number: int) -> _Round:
        ends, first, later = route[..., :-2].cumsum(2), route[..., -2:-1], route[..., -1:]
        stop = ends.minimum(first + number * later)
        start = ends.minimum(first + (number - 1) * later) if number else torch.zeros_like(ends)
        totals, starts, stops = (each[_SENT, :, -1].tolist() for each in (ends, start, stop))
        places = zip(accumulate(totals, initial=0), starts, stops, strict=False)
        taken = (stop - start)[_RECEIVED]
        arriving = taken.diff(prepend=torch.zeros_like(taken[:, :1]))
        sent = [slice(at + begin, at + end) for at, begin, end in places]
        return cls(sent, taken[:, -1].tolist(), arriving)

    @property
    def is_empty(self) -> bool:
        return not any(self.received) and all(part.start == part.stop for part in self.sent)

    def order(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """For the rows that arrive: their order by expert, the offsets, and each one's expert."""
        # Rows of zeros make up the fewest that the graph was traced for. They get no gradient.
        arriving, total = self.arriving.clone(), sum(self.received)
        arriving[-1, -1] += (rows := max(total, _FEWEST_ROWS)) - total
        arriving = arriving.to(device, non_blocking=True)
        ids = torch.arange(arriving.shape[1], device=device).repeat(len(arriving))
        ids, order = ids.repeat_interleave(arriving.view(-1), output_size=rows).sort(stable=True)
        return order, arriving.sum(0).cumsum(0).to(dtype), ids


def is_idle(route: Tensor) -> bool:
    """Whether this rank's experts get no row at all."""
    return not route[_RECEIVED, :, :-2].any()


class Tokens:
    def __init__(self, link: Link, timeout: float) -> None:
        self._link, self._timeout = link, timeout

    def count_tokens(
        self, offsets: Tensor, parts: int, count: int, in_rounds: bool = False
    ) -> tuple[Tensor, ...]:
        each = -(-len(offsets) // parts)
        own = offsets.new_zeros(parts * each, dtype=torch.int64)
        own[: len(offsets)] = offsets.diff(prepend=offsets.new_zeros(1))
        counts = own.new_full((2, parts, each + 2), count)
        counts[_SENT, :, :each] = own.view(parts, each)
        self._all_to_all([counts[_SENT].unbind()], [counts[_RECEIVED].unbind()])
        route = counts.cpu()  # the one place where the host waits for the device
        if in_rounds:  # each rank has planned for the size of its own input
            senders = route[..., -1]
            shorter = senders.amin(0).expand_as(senders)
            later = shorter.maximum(senders // _MOST_TIMES_SHORTER)
            quotas = torch.stack([shorter * FIRST_ROUND, later * LATER_ROUND], dim=2) / parts
            route[..., -2:] = quotas.clamp(min=1)
        return route, *_Round.of(route, 0).order(offsets.device, offsets.dtype)

    def dispatch(self, route: Tensor, order: Tensor, *rows: Tensor) -> list[Tensor]:
        return self._dispatch(_Round.of(route, 0), order, rows)

    def combine(self, route: Tensor, order: Tensor, count: int, *rows: Tensor) -> list[Tensor]:
        results = [each.new_empty(count, *each.shape[1:]) for each in rows]
        if (routed := int(route[_SENT, :, :-2].sum())) < count:  # the rest belongs to no expert
            for each in results:
                each[routed:].zero_()
        self._combine(_Round.of(route, 0), order, rows, results)
        return results

    def later_rounds(
        self,
        route: Tensor,
        experts: Experts,
        dtype: torch.dtype,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        sums: Sequence[Tensor],
    ) -> None:
        """Fill in the rows of `results` that the first round has left, and add their `sums`.

        Two ranks that have rows for each other both know it, so nobody counts the rounds.
        """
        number, inputs = 1, [each.contiguous() for each in inputs]
        while not (this := _Round.of(route, number)).is_empty:
            counted = this.order(self._link.pool.device, dtype)
            made = self._dispatch(this, counted[0], inputs)
            if any(this.received):
                made = list(experts(*counted, *made))
                for total in reversed(sums):
                    total.add_(made.pop())
            else:
                made = [each.new_empty(_FEWEST_ROWS, *each.shape[1:]) for each in results]
            self._combine(this, counted[0], made, results)
            number += 1

    def _dispatch(self, this: _Round, order: Tensor, rows: Sequence[Tensor]) -> list[Tensor]:
        make = Tensor.new_empty if any(this.received) else Tensor.new_zeros
        arrivals = [make(each, (len(order), *each.shape[1:])) for each in rows]
        self._all_to_all(
            [[each[part] for part in this.sent] for each in map(Tensor.contiguous, rows)],
            [_by_rank(each, this.received) for each in arrivals],
        )
        return [each.index_select(0, order) for each in arrivals]

    def _combine(
        self, this: _Round, order: Tensor, rows: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        leaving = [each.new_empty(each.shape).index_copy_(0, order, each) for each in rows]
        self._all_to_all(
            [_by_rank(each, this.received) for each in leaving],
            [[each[part] for part in this.sent] for each in results],
        )

    def _all_to_all(
        self, sends: Sequence[Sequence[Tensor]], receives: Sequence[Sequence[Tensor]]
    ) -> None:
        """Each tensor comes as a piece for each rank of the group."""
        if not sends:
            return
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


def _by_rank(rows: Tensor, counts: list[int]) -> Sequence[Tensor]:
    return rows[: sum(counts)].split(counts)
