"""Where one rank's shard meets what another computes with: an unsharded weight, or some experts."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from shardpass.runtime.shards import Shard, padded_shape


class Overlap(NamedTuple):
    peer: int
    #: The same elements, as an index into the owner's shard and into the holder's weight.
    in_shard: slice
    in_unsharded: tuple[slice, ...]
    numel: int


class Overlaps(NamedTuple):
    """In the order of the peers, this rank included."""

    #: Of this rank's shard with each rank's weight, and of its weight with each rank's shard.
    as_owner: list[Overlap]
    as_holder: list[Overlap]
    #: The rows of this rank's weight that are not padding.
    rows: int


def overlaps_of(shard: Shard, rank: int) -> Overlaps:
    if shard.holders:
        return overlaps_in(tuple(shard.param.shape), shard.dim, shard.holders, rank)
    return overlaps_in(shard.shape, shard.dim, (0,) * shard.world_size, rank)


@lru_cache(maxsize=256)
def overlaps_in(shape: tuple[int, ...], dim: int, holders: tuple[int, ...], rank: int) -> Overlaps:
    def span(axis: int, index: int, parts: int) -> range:
        size = padded_shape(shape, axis, parts)[axis]
        return range(shape[axis])[index * size : (index + 1) * size]

    def between(owner: int, holder: int, peer: int) -> list[Overlap]:
        held, owned = span(0, holders[holder], parts), span(dim, owner, len(holders))
        if dim:
            across = (slice(len(held)), *[slice(None)] * (dim - 1), slice(owned.start, owned.stop))
            numel = len(held) * len(owned) * math.prod(shape[1:dim] + shape[dim + 1 :])
            return [Overlap(peer, slice(held.start, held.stop), across, numel)] if numel else []
        start, stop = max(held.start, owned.start), min(held.stop, owned.stop)
        in_shard, in_unsharded = (slice(start - r.start, stop - r.start) for r in (owned, held))
        numel = (stop - start) * math.prod(shape[1:])
        return [Overlap(peer, in_shard, (in_unsharded,), numel)] if start < stop else []

    parts, peers = max(holders) + 1, range(len(holders))
    return Overlaps(
        [each for peer in peers for each in between(rank, peer, peer)],
        [each for peer in peers for each in between(peer, rank, peer)],
        len(span(0, holders[rank], parts)),
    )
