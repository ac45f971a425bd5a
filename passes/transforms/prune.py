"""Fit a backward graph to the outputs that a loss used and the gradients that were asked for."""

from __future__ import annotations

from collections.abc import Collection

import networkx as nx
import torch
from torch import fx

from shardpass.passes.ir.aliasing import dependence, remove_dead_nodes, written_by
from shardpass.passes.ir.partition import Halves
from shardpass.passes.ir.region import RegionContext


def prune_backward(halves: Halves, context: RegionContext) -> None:
    """Drop the work for outputs that have no gradient (`absent`) and for `unwanted` inputs.

    An input that only absent outputs depend on gets `None`, as in eager autograd: with zeros an
    optimizer would still decay it. An absent tangent that is still read must be fed zeros.
    """
    graph, absent, unwanted = halves.backward, context.absent, context.unwanted
    if graph is None:
        return
    zeros = _zeros(graph, absent) if absent else set()
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        terms = [term for term in node.args if term not in zeros]
        if len(terms) == 1 and not node.kwargs and _can_stand_for(terms[0], node):
            node.replace_all_uses_with(terms[0])
    output = graph.output_node()
    gradients = output.args[0]
    assert isinstance(gradients, tuple)
    output.args = (
        tuple(
            None if position in unwanted or gradient in zeros else gradient
            for position, gradient in enumerate(gradients)
        ),
    )
    remove_dead_nodes(graph)


def _zeros(graph: fx.Graph, absent: Collection[int]) -> set[fx.Node]:
    """Backward is linear in the tangents, so what only absent ones reach is zero."""
    edges = dependence(graph)
    tangents = [node for node in graph.find_nodes(op="placeholder") if "tangent" in node.meta]

    def reached(sources: list[fx.Node]) -> set[fx.Node]:
        return {node for layer in nx.bfs_layers(edges, sources) for node in layer}

    missing = [node for node in tangents if node.meta["tangent"] in absent]
    present = [node for node in tangents if node.meta["tangent"] not in absent]
    return reached(missing) - reached(present)


def _can_stand_for(term: object, total: fx.Node) -> bool:
    if not isinstance(term, fx.Node) or any(written_by(user) for user in total.users):
        return False
    ours, theirs = term.meta.get("val"), total.meta["val"]
    if not isinstance(ours, torch.Tensor) or ours.dtype != theirs.dtype:
        return False
    # Compared as text, since comparing symbolic sizes would add guards.
    return str((ours.shape, ours.stride())) == str((theirs.shape, theirs.stride()))
