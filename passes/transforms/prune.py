"""Fit a backward graph to the outputs that a loss used and the gradients that were asked for."""

from __future__ import annotations

import torch
from torch import fx

from shardpass.passes.compat import is_same_size, is_same_stride
from shardpass.passes.ir.aliasing import remove_dead_nodes, written_by
from shardpass.passes.ir.graphs import returned_by
from shardpass.passes.ir.partition import GraphPair, if_used
from shardpass.passes.ir.region import RegionContext

aten = torch.ops.aten


def prune_backward(graphs: GraphPair, context: RegionContext) -> None:
    """Drop the work for results that have no gradient (`absent`) and for `unwanted` inputs.

    An input that only absent results depend on gets `None`, as in eager autograd: with zeros an
    optimizer would still decay it. An absent tangent that is still read must be fed zeros.
    """
    graph, absent, unwanted = graphs.backward, context.absent, context.unwanted
    if graph is None:
        return
    zeros = {node for node in graph.nodes if node.meta.get("tangent") in absent}
    for node in list(graph.nodes):
        if node.target is if_used:
            gradient, blank, results = node.args
            if absent.issuperset(results):
                node.target, node.args = aten.zero_.default, (blank,)
                node.meta["val"] = blank.meta["val"]
                zeros.add(node)
            else:
                node.replace_all_uses_with(gradient)
                graph.erase_node(node)
        elif node.target is aten.add.Tensor and not node.kwargs:
            terms = [term for term in node.args if term not in zeros]
            if not terms:
                zeros.add(node)
            elif len(terms) == 1 and _can_stand_for(terms[0], node):
                node.replace_all_uses_with(terms[0])
    gradients = enumerate(returned_by(graph))
    kept = tuple(None if at in unwanted or g in zeros else g for at, g in gradients)
    graph.output_node().args = (kept,)
    remove_dead_nodes(graph, harmless=zeros)


def _can_stand_for(term: object, total: fx.Node) -> bool:
    if not isinstance(term, fx.Node) or any(written_by(user) for user in total.users):
        return False
    ours, theirs = term.meta.get("val"), total.meta["val"]
    if not isinstance(ours, torch.Tensor) or ours.dtype != theirs.dtype:
        return False
    if ours.ndim != theirs.ndim:
        return False
    layouts = zip(ours.shape, theirs.shape, ours.stride(), theirs.stride(), strict=True)
    return all(
        is_same_size(size, other) and (is_same_size(size, 1) or is_same_stride(*strides))
        for size, other, *strides in layouts
    )
