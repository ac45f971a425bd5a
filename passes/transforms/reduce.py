"""Send each unit's gradients on their way as soon as the last of them exists."""

from __future__ import annotations

from itertools import zip_longest

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Context


def insert_reduces(graph: fx.Graph, context: Context) -> None:
    """One reduce-scatter for each unit, and another if a second forward gave it gradients too."""
    batches: list[tuple[str, dict[str, fx.Node]]] = []
    filling: dict[str, dict[str, fx.Node]] = {}
    for node in ops.compute_nodes(graph):
        for unit, names in context.plan.group(node.meta["compute"].gradients).items():
            if unit not in filling or not filling[unit].keys().isdisjoint(names):
                filling[unit] = {}
                batches.append((unit, filling[unit]))
            filling[unit].update(dict.fromkeys(names, node))
    for unit, sources in reversed(batches):
        options, made_by = context.plan.by_name[unit].options, list(dict.fromkeys(sources.values()))
        following = made_by[-1].next
        # After the frees, so that gradients can be staged in the buffer that the weights had.
        # After the tokens too, which compute waits for.
        while following.target in (*ops.RELEASES, ops.all_to_all):
            following = following.next
        with graph.inserting_before(following):
            names = context.plan.group(sources)[unit]
            handle = ops.insert(graph, ops.reduce_scatter, unit, unit, names, *made_by)
            ops.insert(graph, ops.wait, unit, handle)
        precision = options.mixed_precision
        steps = {
            "sum_in": precision and (precision.reduce_dtype or precision.param_dtype),
            "to_host": options.offload,
            "unless_accumulating": context.plan.accumulates,
        }
        handle.kwargs = {key: value for key, value in steps.items() if value}


def insert_all_reduces(graph: fx.Graph, context: Context) -> None:
    """On a hybrid mesh: each starts when its input has arrived, and the next reduce has begun."""
    handles = ops.find(graph, ops.reduce_scatter) if context.plan.replicas > 1 else []
    for handle, following in zip_longest(handles, handles[1:]):
        unit = ops.unit_of(handle)
        with graph.inserting_after(following or ops.users(handle, ops.wait)[0]):
            ops.insert(graph, ops.all_reduce, unit, unit, ops.weights_of(handle))
