"""Send each unit's gradients on their way as soon as the last of them exists."""

from __future__ import annotations

from itertools import pairwise, zip_longest

from torch import fx

from shardpass.passes import ops
from shardpass.passes.ir.plan import Context


def insert_reduces(graph: fx.Graph, context: Context) -> None:
    """One reduce-scatter for each unit, and another if a second forward gave it gradients too."""
    batches: list[tuple[str, dict[str, fx.Node]]] = []
    filling: dict[str, dict[str, fx.Node]] = {}
    for node in ops.compute_nodes(graph):
        for unit, names in context.plan.group(ops.stop_of(node).compute.gradients).items():
            if unit not in filling or not filling[unit].keys().isdisjoint(names):
                filling[unit] = {}
                batches.append((unit, filling[unit]))
            filling[unit].update(dict.fromkeys(names, node))
    for unit, sources in reversed(batches):
        owner, made_by = context.plan.by_name[unit], list(dict.fromkeys(sources.values()))
        following = made_by[-1].next
        # After the frees, so that gradients can be staged in the buffer that the weights had.
        # After the tokens too, which compute waits for.
        while following.target in (*ops.RELEASES, ops.all_to_all):
            following = following.next
        with graph.inserting_before(following):
            names = context.plan.group(sources)[unit]
            keywords = {
                "sum_in": owner.sum_in,
                "to_host": owner.options.offload,
                "unless_accumulating": context.plan.accumulates,
            }
            handle = ops.insert(graph, ops.reduce_scatter, unit, unit, names, *made_by, **keywords)
            ops.insert(graph, ops.wait, unit, handle)


def insert_all_reduces(graph: fx.Graph, context: Context) -> None:
    """On a hybrid mesh: each starts when its input has arrived, and the next reduce has begun."""
    if context.plan.replicas == 1:
        return
    reduces, handles = ops.find(graph, ops.reduce_scatter), []
    for reduce, following in zip_longest(reduces, reduces[1:]):
        unit = ops.unit_of(reduce)
        with graph.inserting_after(following or ops.users(reduce, ops.wait)[0]):
            handles.append(ops.insert(graph, ops.all_reduce, unit, unit, ops.weights_of(reduce)))
    for handle, following in pairwise([*handles, graph.output_node()]):
        with graph.inserting_before(following):
            ops.insert(graph, ops.wait, ops.unit_of(handle), handle)


def insert_accumulates(graph: fx.Graph, context: Context) -> None:
    """Hand gradients over when they have arrived. A hook may then change the weights.

    So this also waits for the last reader of those in the piece that made the gradients.
    The next reduce starts first: it frees its gradients, and runs beside the hooks.
    """
    last_readers = {
        (name, ops.stop_of(node).piece): node
        for node in ops.compute_nodes(graph)
        for name in ops.weights_of(node)
    }
    reduces = ops.find(graph, ops.reduce_scatter)
    for reduce, last in zip(reduces, ops.find(graph, ops.all_reduce) or reduces, strict=True):
        unit, names = ops.unit_of(reduce), ops.weights_of(reduce)
        piece = ops.stop_of(reduce.all_input_nodes[-1]).piece
        readers = filter(None, (last_readers.get((name, piece)) for name in names))
        place = max([*last.users, *readers])
        with graph.inserting_after(place.next if place.next.target is last.target else place):
            ops.insert(graph, ops.accumulate_grad, unit, unit, names)
