"""Cut a trace into regions, so that collectives can stand between them."""

from __future__ import annotations

import operator
from functools import partial

from torch import fx

from shardpass.passes.ir.aliasing import memory_roots, remove_dead_nodes, writers_of
from shardpass.passes.ir.experts import is_exchange
from shardpass.passes.ir.graphs import returned_by
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import RegionContext

from .editing import remake_inputs


def cut_regions(graphs: GraphPair, context: RegionContext) -> None:
    """Number the nodes. A region ends before a unit's first read, and after its last gradient.

    An exchange of tokens stands alone.
    """
    _cut(graphs.forward, dict(context.units), has_gradients=False)
    if graphs.backward:
        _cut(graphs.backward, dict(context.units), has_gradients=True)


def _cut(graph: fx.Graph, units: dict[int, int], has_gradients: bool) -> None:
    roots = memory_roots(graph)
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    finishers = _finishers(graph, units, roots) if has_gradients else {}
    finishing = set(finishers.values())
    reads = [
        {units[roots[s].meta["input"]] for s in node.all_input_nodes if "weight" in roots[s].meta}
        for node in nodes
    ]
    # What follows the last use of any weight would be a region with no collective around it.
    last = max((at for at, n in enumerate(nodes) if reads[at] or n in finishing), default=0)
    number, seen, has_read, is_complete = 0, set[int](), False, False
    was_exchange = False
    for index, node in enumerate(nodes):
        is_part = node.target is operator.getitem  # stays with the node whose result it picks
        is_due = index <= last and (is_complete or (has_read and reads[index] - seen))
        if not is_part and (is_due or was_exchange or is_exchange(node)):
            number, has_read, is_complete = number + 1, False, False
            was_exchange = is_exchange(node)
        node.meta["region"] = number
        seen |= reads[index]
        has_read |= bool(reads[index])
        is_complete |= node in finishing
    ready = {at: finisher.meta.get("region", 0) for at, finisher in finishers.items()}
    graph.output_node().meta["ready"] = ready
    _remake_views(graph, nodes, roots)


def _finishers(
    graph: fx.Graph, units: dict[int, int], roots: dict[fx.Node, fx.Node]
) -> dict[int, fx.Node]:
    """For each weight with a gradient, the node after which all of its unit's are complete."""
    returned, writers = returned_by(graph), writers_of(graph.nodes, roots)
    gradients = {at: returned[at] for at in units if returned[at] is not None}
    last: dict[int, fx.Node] = {}
    for at, gradient in gradients.items():
        earlier = last.get(units[at], gradient)
        last[units[at]] = max(gradient, earlier, *writers.get(roots[gradient], ()))
    return {at: last[units[at]] for at in gradients}


def _remake_views(graph: fx.Graph, nodes: list[fx.Node], roots: dict[fx.Node, fx.Node]) -> None:
    """Each region makes its own views of weights, so a weight is read only where it is passed."""

    def is_view_from_elsewhere(region: int, value: fx.Node) -> bool:
        is_view = roots[value] is not value and "weight" in roots[value].meta
        return is_view and value.meta["region"] != region

    for node in reversed(nodes):  # so that a view of a view still reads what `roots` knows
        region = node.meta["region"]
        remake_inputs(node, partial(is_view_from_elsewhere, region), region=region)
    remove_dead_nodes(graph)
