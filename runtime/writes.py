"""Carries changes to unsharded weights over to their shards.

Each element takes the value of the first rank that changed it. A rank that wrote sends each owner
only that owner's rows, so no rank sends or receives more than a weight's size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .collectives.link import Link
from .collectives.overlaps import Overlap, Overlaps, overlaps_of
from .consensus.agreement import Request
from .consensus.group import Group
from .shards import Shard
from .transport.backends import Message

# Ranks name a dtype by its place here. `None` is for a rank that has not written.
_DTYPES = [None, *sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)]


class Written(NamedTuple):
    full: Tensor
    #: The dtype in which it was gathered. What only that has rounded is no change.
    wire: torch.dtype


@torch.no_grad()
def write_back(
    group: Group, request: Request, shards: Sequence[Shard], written: Mapping[str, Written]
) -> None:
    link, unsharded = group.link, {name: each.full for name, each in written.items()}
    kinds = torch.zeros(link.size, 2 * len(shards), dtype=torch.uint8, device=link.pool.device)
    kinds[link.rank] = kinds.new_tensor([n for s in shards for n in _kind(written.get(s.name))])
    with group.awaiting(request) as timeout:
        link.transport.all_gather([kinds])(timeout)
    by_shard = kinds.view(link.size, -1, 2).transpose(0, 1).tolist()
    for shard, by_rank in zip(shards, by_shard, strict=True):
        # Through `.data`: the write has already counted as one, on the unsharded weight.
        local = torch.atleast_1d(shard.local.data)
        before = local.to(link.pool.device, copy=True, memory_format=torch.contiguous_format)
        with group.awaiting(request) as timeout:
            changes = _changes(link, shard, unsharded.get(shard.name), by_rank, before, timeout)
        after = _merged(before, changes)
        if replicas := group.replicas:
            table = after.new_empty(replicas.size, after.numel())
            table[replicas.rank] = after.view(-1)
            with group.awaiting(request, group.replica_ranks) as timeout:
                replicas.transport.all_gather([table])(timeout)
            rows = [(slice(None), row.view(before.shape), row.dtype) for row in table]
            after = _merged(before, rows)
        local.copy_(after)


def _kind(written: Written | None) -> list[int]:
    return [_DTYPES.index(written.full.dtype), _DTYPES.index(written.wire)] if written else [0, 0]


def _changes(
    link: Link,
    shard: Shard,
    full: Tensor | None,
    kinds: list[list[int]],
    like: Tensor,
    timeout: float,
) -> list[tuple[slice, Tensor, Any]]:
    """What the writing ranks have for rows of this rank's shard, in the order of the ranks."""
    everyone = [Overlap(peer, slice(None), (slice(None),), 1) for peer in range(link.size)]
    overlaps = overlaps_of(shard, link.rank) if shard.shape else Overlaps(everyone, everyone, 1)
    sends: list[Message] = [
        (each.peer, torch.atleast_1d(full)[each.in_unsharded].contiguous())
        for each in overlaps.as_holder
        if full is not None
    ]
    written = [each for each in overlaps.as_owner if any(kinds[each.peer])]
    receives = [
        (each.peer, torch.empty_like(like[each.in_shard], dtype=_DTYPES[kinds[each.peer][0]]))
        for each in written
    ]
    link.exchange(sends, receives)(timeout)
    pairs = zip(written, receives, strict=True)
    return [(each.in_shard, rows, _DTYPES[kinds[peer][1]]) for each, (peer, rows) in pairs]


def _merged(before: Tensor, changes: Sequence[tuple[slice, Tensor, Any]]) -> Tensor:
    after = before.clone()
    for place, rows, wire in reversed(changes):
        is_changed = rows != before[place].to(wire).to(rows.dtype)
        after[place] = torch.where(is_changed, rows.to(after.dtype), after[place])
    return after
