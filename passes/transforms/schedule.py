"""Overlap communication with compute. Only inserted nodes move; compute keeps its order."""

from __future__ import annotations

from itertools import pairwise

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Context


def prefetch_gathers(graph: fx.Graph, context: Context) -> None:
    """Start each gather when the one that is `prefetch` places before it has arrived."""
    handles = ops.find(graph, *ops.GATHERS)
    # The last node placed behind each wait, so that gathers that move there keep their order.
    anchors = [ops.users(handle, ops.wait)[0] for handle in handles]
    for index, handle in enumerate(handles):
        distance = context.plan.by_name[ops.unit_of(handle)].prefetch
        if index and distance and handle.target is ops.all_gather:
            behind = max(index - distance, 0)
            anchors[behind].append(handle)
            anchors[behind] = handle


def delay_reduce_waits(graph: fx.Graph, context: Context) -> None:
    """Wait for a reduce only when the next is ready to start, so that one is in flight."""
    handles = ops.find(graph, ops.reduce_scatter)
    for handle, following in pairwise([*handles, graph.output_node()]):
        following.prepend(ops.users(handle, ops.wait)[0])
