"""The gather and the reduce of a stacked weight, where each rank computes with some experts only.

Such a weight is sharded like any other, so these are all-to-alls between the ranks that own its
shards and those that hold its experts. Where the two coincide, nothing moves and nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardpass.runtime.shards import Shard
from shardpass.runtime.transport.backends import Message
from shardpass.runtime.transport.buffers import Arena

from .link import Link
from .overlaps import Overlap, overlaps_of


class ExpertGather:
    def __init__(self, link: Link, shards: Sequence[Shard]) -> None:
        self._link, self.wholes = link, dict[str, Tensor]()
        self._is_offloaded = any(shard.local.device != link.pool.device for shard in shards)
        sizes = {shard: self._sizes(shard) for shard in shards}
        self._arena = Arena(link.pool, [(n, s.dtype) for s in shards for n in sizes[s]])
        pieces = iter(self._arena.pieces)
        self._casts: list[tuple[Tensor, Tensor]] = []
        self._unpack: list[tuple[Tensor, Tensor]] = []
        self._sends: list[Message] = []
        self._receives: list[Message] = []
        for shard in shards:
            self._add(shard, *[next(pieces) for _ in sizes[shard]])
        with link.streams.communicating() as self._done:
            for target, source in self._casts:
                target.copy_(source, non_blocking=True)
            self._finish = link.exchange(self._sends, self._receives)
        link.bytes_gathered += link.bytes_from_others(self._receives)

    def _sizes(self, shard: Shard) -> tuple[int, ...]:
        """Of the whole, of the shard as it is sent, and of the pieces that arrive apart."""
        local, rank = shard.local, self._link.rank
        is_ready = (local.dtype, local.device) == (shard.dtype, self._link.pool.device)
        as_owner, as_holder, _ = overlaps_of(shard, rank)
        is_alone = all(each.peer == rank for each in (*as_owner, *as_holder))
        if is_ready and is_alone and local.shape == shard.shape:
            return ()
        apart = shard.numel if shard.dim else 0
        return shard.numel, 0 if is_ready and local.is_contiguous() else local.numel(), apart

    def _add(self, shard: Shard, *memory: Tensor) -> None:
        local = shard.local.detach()
        if not memory:
            self.wholes[shard.name] = local
            return
        whole, cast, apart = memory[0].view(shard.shape), memory[1], memory[2]
        if cast.numel():
            self._casts.append((cast.view(local.shape), local))
            local = cast.view(local.shape)
        as_owner, as_holder, rows = overlaps_of(shard, self._link.rank)
        whole[rows:].zero_()
        targets = [whole[each.in_whole] for each in as_holder]
        arrivals = _cut(apart, targets) if shard.dim else targets
        self._unpack += zip(targets, arrivals, strict=True) if shard.dim else ()
        self._sends += [(each.peer, local[each.in_shard]) for each in as_owner]
        self._receives += _addressed(as_holder, arrivals)
        self.wholes[shard.name] = whole

    def wait(self, timeout: float) -> None:
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        for target, source in self._unpack:
            target.copy_(source)

    def release(self) -> None:
        if self._is_offloaded:
            self._link.streams.host_after(self._done)
        self._arena.release()


class ExpertReduce:
    """Each gradient is already a sum over the tokens of several ranks."""

    def __init__(self, link: Link, shards: Sequence[Shard], grads: Mapping[str, Tensor]) -> None:
        self._link, device = link, link.pool.device
        self._sums = {
            shard: torch.zeros(shard.own_shape, dtype=shard.reduce_dtype, device=device)
            for shard in shards
        }
        # For other ranks: the pieces of gradients that go to them, and where theirs are added.
        given: list[Message] = []
        places: list[Message] = []
        dtypes = []
        for shard, total in self._sums.items():
            as_owner, as_holder, _ = overlaps_of(shard, link.rank)
            grad = (
                grads[shard.name]
                if shard.name in grads
                else total.new_zeros(()).expand(shard.shape)
            )
            for each in as_holder:
                if each.peer != link.rank:
                    given.append((each.peer, grad[each.in_whole]))
                    dtypes.append(total.dtype)
            for each in as_owner:
                if each.peer != link.rank:
                    places.append((each.peer, total[each.in_shard]))
                else:
                    (own,) = (other for other in as_holder if other.peer == link.rank)
                    link.before_sum(total[each.in_shard].copy_(grad[own.in_whole]))
        dtypes += [place.dtype for _, place in places]
        likes = [*given, *places]
        self._arena = Arena(
            link.pool, [(t.numel(), d) for (_, t), d in zip(likes, dtypes, strict=True)]
        )
        staged = [(p, m.view(t.shape)) for (p, t), m in zip(likes, self._arena.pieces, strict=True)]
        sends, receives = staged[: len(given)], staged[len(given) :]
        for (_, target), (_, source) in zip(sends, given, strict=True):
            link.before_sum(target.copy_(source))
        self._terms = list(zip(places, receives, strict=True))
        with link.streams.communicating() as self._done:
            self._finish = link.exchange(sends, receives)
        link.bytes_reduced += link.bytes_from_others(receives)

    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        for (_, place), (_, term) in self._terms:
            place.add_(term)
        self._arena.release()
        return {shard: self._link.after_sum(total) for shard, total in self._sums.items()}


def _cut(memory: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    sizes = [math.prod(like.shape) for like in likes]
    parts = memory[: sum(sizes)].split(sizes) if likes else ()
    return [part.view(like.shape) for part, like in zip(parts, likes, strict=True)]


def _addressed(overlaps: Sequence[Overlap], tensors: Sequence[Tensor]) -> list[Message]:
    return [(each.peer, tensor) for each, tensor in zip(overlaps, tensors, strict=True)]
