"""Move what a graph saves to the host after its forward, and back ahead of its backward."""

from __future__ import annotations

from itertools import groupby

from torch import fx

from shardpass.passes import ops
from shardpass.passes.ir.plan import Context


def move_activations(graph: fx.Graph, context: Context) -> None:
    """A copy back starts one graph early, so that compute hides it."""
    regions = [node for node in ops.compute_nodes(graph) if ops.stop_of(node).region]
    pieces = [list(run) for _, run in groupby(regions, lambda node: ops.stop_of(node).piece)]
    for earlier, nodes in zip([*pieces[:1], *pieces], pieces, strict=False):
        stop = ops.stop_of(nodes[0])
        if stop.call is None or not stop.call.is_offloaded_by(context.plan):
            continue
        unit = stop.call.site.module
        if stop.call.is_backward:
            with graph.inserting_before(earlier[0]):
                node = ops.insert(graph, ops.from_host, unit, unit)
        else:
            with graph.inserting_after(nodes[-1]):
                node = ops.insert(graph, ops.to_host, unit, unit)
        node.meta["of"] = stop
