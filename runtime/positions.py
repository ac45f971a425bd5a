"""Moves tensors between the ranks that share a batch's positions. See `passes/ir/positions.py`.

One exchange does it all: each rank sends what it has of what another wants. That is an all-gather,
an all-to-all, a halo exchange, a reduce-scatter or an all-reduce, as the two shares have it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardpass.errors import ShardpassError

from .collectives.link import Link
from .consensus.agreement import Request
from .consensus.control import digest
from .session import Session


class Share(NamedTuple):
    """What each rank of a group has of a tensor. In a graph, the sizes may be symbolic."""

    #: For each rank, where its part of an axis starts and stops. Empty if each has all of it.
    #: Parts may overlap, and what lies beyond the ends of the axis is zeros.
    ranges: tuple[tuple[Any, Any], ...] = ()
    #: The dimension with the axis. Reshapes merge others in, so its size is the product of three.
    dim: int = 0
    outer: Any = 1
    length: Any = 1
    inner: Any = 1
    #: Whether the tensor is the sum of what the ranks have.
    is_sum: bool = False

    def shape(self, whole: Sequence[Any], rank: int) -> list[Any]:
        shape = list(whole)
        if self.ranges:
            start, stop = self.ranges[rank]
            shape[self.dim] = self.outer * (stop - start) * self.inner
        return shape

    def bounds(self, axis: Share, rank: int) -> tuple[int, int]:
        """What a rank has of the axis that this or another share divides."""
        return self.ranges[rank] if self.ranges and self.dim == axis.dim else (0, axis.length)


WHOLE, SUM = Share(), Share(is_sum=True)


class Move(NamedTuple):
    have: Share
    want: Share
    #: Of the unsplit tensor: its shape, and its dimensions from the largest stride to the smallest.
    shape: tuple[Any, ...]
    order: tuple[int, ...]

    def allocate(self, like: Tensor, rank: int) -> Tensor:
        shape, strides, stride = self.want.shape(self.shape, rank), [1] * len(self.shape), 1
        for dim in reversed(self.order):
            strides[dim], stride = stride, stride * shape[dim]
        return like.new_empty_strided(shape, strides)

    def overlap(self, tensor: Tensor, holder: int, taker: int, is_result: bool) -> Tensor:
        """What one rank has and another wants, as a view of the first's tensor or of the result."""
        axes = {share.dim: share for share in (self.have, self.want) if share.ranges}
        for dim, axis in sorted(axes.items(), reverse=True):
            has, wants = self.have.bounds(axis, holder), self.want.bounds(axis, taker)
            start, stop = max(has[0], wants[0], 0), min(has[1], wants[1], axis.length)
            first, last = wants if is_result else has
            tensor = tensor.unflatten(dim, (axis.outer, last - first, axis.inner))
            tensor = tensor.narrow(
                dim + 1, *((start - first, stop - start) if start < stop else (0, 0))
            )
        return tensor

    @property
    def needs_zeros(self) -> bool:
        ranges = self.want.ranges
        return self.have.is_sum or any(a < 0 or b > self.want.length for a, b in ranges)


def neighbours(rank: int, count: int) -> range:
    """The ranks of a rank's group."""
    return range(rank - rank % count, rank - rank % count + count)


def claims_of(messages: Sequence[Any], positions: range) -> list[Any]:
    """From a poll in which ranks say `[position, claim]`. Those that only serve do not."""
    return [each[1] for each in messages if isinstance(each, list) and each[0] in positions]


def trade_in_step(
    session: Session,
    request: Request,
    rank: int,
    ranks: int,
    moves: Sequence[Move],
    *tensors: Tensor,
) -> list[Tensor]:
    """Only the ranks of the group have to be here. Other groups may be anywhere in the model."""
    group, claim = session.group, digest(repr(moves).encode())

    def is_granted(messages: Sequence[Any]) -> bool:
        return claims_of(messages, neighbours(group.position, ranks)) == [claim] * ranks

    if (note := session.objection(request, [group.position, claim], is_granted)) is not None:
        left = f"a rank that shares its positions is not at the exchange in {request.unit!r}."
        raise ShardpassError(f"This {group.phase} is void, since {note or left}")
    with group.awaiting(request) as timeout:
        return trade(group.link, timeout, rank, ranks, moves, *tensors)


def trade(
    link: Link, timeout: float, rank: int, ranks: int, moves: Sequence[Move], *tensors: Tensor
) -> list[Tensor]:
    results, sends, receives, arrivals = [], [], [], []
    for move, tensor in zip(moves, tensors, strict=True):
        results.append(result := move.allocate(tensor, rank))
        if move.needs_zeros:
            result.zero_()
        for other, peer in enumerate(neighbours(link.rank, ranks)):
            leaving = move.overlap(tensor, rank, other, is_result=False)
            place = arriving = move.overlap(result, other, rank, is_result=True)
            if other == rank:
                arriving = leaving
            else:
                if move.have.is_sum or not place.is_contiguous():
                    arriving = place.new_empty(place.shape)
                sends.append((peer, leaving.contiguous()))
                receives.append((peer, arriving))
            if arriving is not place:
                arrivals.append(
                    (Tensor.add_ if move.have.is_sum else Tensor.copy_, place, arriving)
                )
    with link.streams.communicating() as done:
        finish = link.exchange(sends, receives)
    finish(timeout)
    link.streams.compute_after(done)
    for (
        put,
        place,
        arriving,
    ) in arrivals:  # in the order of the ranks, so that all get the same bits
        put(place, arriving)
    return results
