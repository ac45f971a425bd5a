"""The gather and the reduce of a stacked weight, where each rank computes with some experts only.

Such a weight is sharded like any other, so these are all-to-alls between the ranks that own its
shards and those that hold its experts. Where the two coincide, nothing moves and nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from shardpass.runtime.shards import Shard
from shardpass.runtime.transport.backends import Message
from shardpass.runtime.transport.buffers import Arena, Piece

from .layouts import Form
from .link import Link
from .overlaps import Overlaps, overlaps_of


def gather_pieces(form: Form, overlaps: Overlaps, rank: int, is_ready: bool) -> list[Piece]:
    """For the rank's experts, the shard as it is sent, and the parts that arrive apart from them.

    `is_ready` says whether the shard can be sent as it is stored.
    """
    is_alone = all(each.peer == rank for each in (*overlaps.as_owner, *overlaps.as_holder))
    if is_ready and is_alone and (form.own_shape, form.wire) == (form.shape, form.dtype):
        return []
    numel, sent = math.prod(form.shape), 0 if is_ready else math.prod(form.own_shape)
    apart = numel if form.dim or form.wire != form.dtype else 0
    return [(numel, form.dtype), (sent, form.wire), (apart, form.wire)]


def reduce_pieces(form: Form, overlaps: Overlaps, rank: int) -> list[Piece]:
    """For the parts of the gradient that go to other ranks, and then for those that they send."""
    others = [each for each in (*overlaps.as_holder, *overlaps.as_owner) if each.peer != rank]
    return [(each.numel, form.wire) for each in others]


class ExpertGather:
    def __init__(self, link: Link, forms: Mapping[Shard, Form]) -> None:
        self._link, self.unsharded = link, dict[str, Tensor]()
        needed = {shard: self._pieces(shard, form) for shard, form in forms.items()}
        self._arena = Arena(link.pool, [piece for each in needed.values() for piece in each])
        pieces = iter(self._arena.pieces)
        self._casts: list[tuple[Tensor, Tensor]] = []
        self._unpack: list[tuple[Tensor, Tensor]] = []
        self._sends: list[Message] = []
        self._receives: list[Message] = []
        for shard in forms:
            self._add(shard, *[next(pieces) for _ in needed[shard]])
        with link.streams.communicating() as self.done:
            for target, source in self._casts:
                target.copy_(source, non_blocking=True)
            self._finish = link.exchange(self._sends, self._receives)
        link.bytes_gathered += link.bytes_from_others(self._receives)

    def _pieces(self, shard: Shard, form: Form) -> list[Piece]:
        local, link = shard.local, self._link
        is_ready = (local.dtype, local.device) == (form.wire, link.pool.device)
        overlaps = overlaps_of(shard, link.rank)
        return gather_pieces(form, overlaps, link.rank, is_ready and local.is_contiguous())

    def _add(self, shard: Shard, *memory: Tensor) -> None:
        local = shard.local.detach()
        if not memory:
            self.unsharded[shard.name] = local
            return
        full, cast, apart = memory[0].view(shard.shape), memory[1], memory[2]
        if cast.numel():
            self._casts.append((cast.view(local.shape), local))
            local = cast.view(local.shape)
        as_owner, as_holder, rows = overlaps_of(shard, self._link.rank)
        full[rows:].zero_()
        arrivals = targets = [full[each.in_unsharded] for each in as_holder]
        if apart.numel() and targets:
            sizes = [each.numel for each in as_holder]
            parts = zip(apart[: sum(sizes)].split(sizes), targets, strict=True)
            arrivals = [part.view(target.shape) for part, target in parts]
            self._unpack += zip(targets, arrivals, strict=True)
        self._sends += [(each.peer, local[each.in_shard]) for each in as_owner]
        self._receives += [(each.peer, t) for each, t in zip(as_holder, arrivals, strict=True)]
        self.unsharded[shard.name] = full

    def wait(self, timeout: float) -> None:
        self._finish(timeout)
        self._link.streams.compute_after(self.done)
        for target, source in self._unpack:
            target.copy_(source)
        self._casts, self._sends = [], []  # or their views would count as aliases of the shards

    def release(self) -> None:
        self._arena.release()


class ExpertReduce:
    """Each gradient is already a sum over the tokens of several ranks."""

    def __init__(
        self, link: Link, forms: Mapping[Shard, Form], grads: Mapping[str, Tensor]
    ) -> None:
        self._link, rank = link, link.rank
        overlaps = {shard: overlaps_of(shard, rank) for shard in forms}
        needed = [p for s, form in forms.items() for p in reduce_pieces(form, overlaps[s], rank)]
        self._arena = Arena(link.pool, needed)
        pieces = iter(self._arena.pieces)
        self._sums: dict[Shard, Tensor] = {}
        #: Each place in a sum, with the term that another rank sends for it.
        self._terms: list[tuple[Tensor, Tensor]] = []
        sends: list[Message] = []
        receives: list[Message] = []
        for shard, form in forms.items():
            total = torch.zeros(form.own_shape, dtype=form.wire, device=link.pool.device)
            self._sums[shard] = total
            grad = grads.get(shard.name, total.new_zeros(()).expand(form.shape))
            places = {each.peer: total[each.in_shard] for each in overlaps[shard].as_owner}
            for each in overlaps[shard].as_holder:
                part = grad[each.in_unsharded]
                if each.peer == rank:
                    link.before_sum(places.pop(rank).copy_(part))
                else:
                    staged = next(pieces).view(part.shape).copy_(part)
                    sends.append((each.peer, link.before_sum(staged)))
            for peer, place in places.items():
                receives.append((peer, term := next(pieces).view(place.shape)))
                self._terms.append((place, term))
        with link.streams.communicating() as self._done:
            self._finish = link.exchange(sends, receives)
        link.bytes_reduced += link.bytes_from_others(receives)

    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        for place, term in self._terms:
            place.add_(term)
        self._arena.release()
        return {shard: self._link.after_sum(total) for shard, total in self._sums.items()}
