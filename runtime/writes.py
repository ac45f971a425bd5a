"""Carries changes to whole weights over to their shards.

Each element takes the value of the first rank that changed it. A rank that wrote sends each owner
only that owner's rows, so no rank sends or receives more than a weight's size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .collectives.link import Link
from .collectives.overlaps import Overlap, Overlaps, overlaps_of
from .consensus.agreement import Request
from .consensus.group import Group
from .shards import Shard
from .transport.backends import Message

# What a rank has: nothing, an exact copy as in `gathered`, or the cast that eager code sees.
_NOTHING, _EXACT, _CAST = 0, 1, 2


@torch.no_grad()
def write_back(
    group: Group, request: Request, shards: Sequence[Shard], wholes: Mapping[str, Tensor]
) -> None:
    link = group.link
    kinds = torch.zeros(link.size, len(shards), dtype=torch.uint8, device=link.pool.device)
    kinds[link.rank] = kinds.new_tensor([_kind(shard, wholes.get(shard.name)) for shard in shards])
    with group.awaiting(request) as timeout:
        link.transport.all_gather([kinds])(timeout)
    for shard, by_rank in zip(shards, kinds.T.tolist(), strict=True):
        # Through `.data`: the write has already counted as one, on the whole weight.
        local = torch.atleast_1d(shard.local.data)
        before = local.to(link.pool.device, copy=True, memory_format=torch.contiguous_format)
        with group.awaiting(request) as timeout:
            changes = _changes(link, shard, wholes.get(shard.name), by_rank, before, timeout)
        after = _merged(before, changes)
        if replicas := group.replicas:
            table = after.new_empty(replicas.size, after.numel())
            table[replicas.rank] = after.view(-1)
            with group.awaiting(request, group.replica_ranks) as timeout:
                replicas.transport.all_gather([table])(timeout)
            after = _merged(before, [(slice(None), row.view(before.shape)) for row in table])
        local.copy_(after)


def _kind(shard: Shard, whole: Tensor | None) -> int:
    return _NOTHING if whole is None else _EXACT if whole.dtype == shard.local.dtype else _CAST


def _changes(
    link: Link, shard: Shard, whole: Tensor | None, kinds: list[int], like: Tensor, timeout: float
) -> list[tuple[slice, Tensor]]:
    """What the writing ranks have for rows of this rank's shard, in the order of the ranks."""
    everyone = [Overlap(peer, slice(None), (slice(None),), 1) for peer in range(link.size)]
    overlaps = overlaps_of(shard, link.rank) if shard.shape else Overlaps(everyone, everyone, 1)
    sends: list[Message] = [
        (each.peer, torch.atleast_1d(whole)[each.in_whole].contiguous())
        for each in overlaps.as_holder
        if whole is not None
    ]
    written = [each for each in overlaps.as_owner if kinds[each.peer]]
    dtypes = {_EXACT: like.dtype, _CAST: shard.dtype}
    receives = [
        (each.peer, torch.empty_like(like[each.in_shard], dtype=dtypes[kinds[each.peer]]))
        for each in written
    ]
    link.exchange(sends, receives)(timeout)
    return [(each.in_shard, rows) for each, (_, rows) in zip(written, receives, strict=True)]


def _merged(before: Tensor, changes: Sequence[tuple[slice, Tensor]]) -> Tensor:
    after = before.clone()
    for place, rows in reversed(changes):
        is_changed = rows != before[place].to(rows.dtype)
        after[place] = torch.where(is_changed, rows.to(after.dtype), after[place])
    return after
