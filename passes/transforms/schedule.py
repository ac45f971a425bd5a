"""Overlap communication with compute. Only inserted nodes move; compute keeps its order."""

from __future__ import annotations

from itertools import pairwise

from torch import fx

from shardpass.passes import ops
from shardpass.passes.ir.plan import Context

# A final norm beside a block, say. Its compute hides nothing, and its memory is next to none.
_TIMES_SMALLER = 100


def prefetch_gathers(graph: fx.Graph, context: Context) -> None:
    """Start each gather when the one that is `prefetch` places before it has arrived."""
    if not context.is_planned:  # another rank may be waiting in a collective of the model's own
        return
    handles = ops.find(graph, *ops.GATHERS)
    # The last node placed behind each wait, so that gathers that move there keep their order.
    anchors = [ops.users(handle, ops.wait)[0] for handle in handles]
    for index, handle in enumerate(handles):
        distance = context.plan.by_name[ops.unit_of(handle)].prefetch
        if index and distance and handle.target is ops.all_gather:
            behind = max(index - distance, 0)
            if behind and _is_slight(handles[index - 1], handle, context):
                behind -= 1
            anchors[behind].append(handle)
            anchors[behind] = handle


def delay_reduce_waits(graph: fx.Graph, context: Context) -> None:
    """Wait for a reduce only when the next is ready to start, so that one is in flight."""
    handles = ops.find(graph, ops.reduce_scatter)
    for before, handle, following in zip(handles, handles[1:], handles[2:], strict=False):
        if _is_slight(handle, before, context) and not _is_slight(following, before, context):
            following.prepend(handle)  # or `before` would have to finish at once
    starts = ops.find(graph, ops.reduce_scatter, ops.send_rows)
    for handle, following in pairwise([*starts, graph.output_node()]):
        for wait in ops.users(handle, ops.wait):
            following.prepend(wait)


def _is_slight(small: fx.Node, large: fx.Node, context: Context) -> bool:
    """Whether `small` need not count as a place in the queue. A user's `prefetch` counts all."""
    first, second = (context.plan.by_name[ops.unit_of(node)] for node in (small, large))
    is_free = second.options.prefetch is None or (second.prefetch and "prefetch" in second.decided)
    return bool(is_free) and first.nbytes * _TIMES_SMALLER < second.nbytes
