"""Move what a graph saves to the host after its forward, and back ahead of its backward."""

from __future__ import annotations

from itertools import groupby

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Context


def move_activations(graph: fx.Graph, context: Context) -> None:
    """A copy back starts one graph early, so that compute hides it."""
    regions = ops.region_nodes(graph)
    pieces = [list(run) for _, run in groupby(regions, lambda node: node.meta["piece"])]
    for earlier, (first, *rest) in zip([*pieces[:1], *pieces], pieces, strict=False):
        call = first.meta["call"]
        unit = call.site.module
        if not call.is_offloaded_by(context.plan):
            continue
        if call.is_backward:
            with graph.inserting_before(earlier[0]):
                node = ops.insert(graph, ops.from_host, unit, unit)
        else:
            with graph.inserting_after([first, *rest][-1]):
                node = ops.insert(graph, ops.to_host, unit, unit)
        node.meta["site"] = call.site
