"""Bring whole weights into a graph just before their first use, and free them after their last."""

from __future__ import annotations

import operator

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.aliasing import readers
from shardpass.passes.ir.plan import Context

from .transfer import gather_steps


def weights_read(graph: fx.Graph) -> dict[str, fx.Node]:
    """The weight placeholders that have a use, by name, in the order of their first use."""
    return {
        source.meta["weight"]: source
        for node in graph.nodes
        for source in node.all_input_nodes
        if source.op == "placeholder" and "weight" in source.meta
    }


def insert_gathers(graph: fx.Graph, context: Context) -> None:
    """Replace the weight placeholders with one gather for each unit, of the weights it reads."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    placeholders = weights_read(graph)
    for unit, names in context.plan.group(placeholders).items():
        uses = (user for name in names for user in placeholders[name].users)
        start = ops.reclaim if context.is_backward and unit in context.kept else ops.all_gather
        with graph.inserting_before(min(uses, key=position.__getitem__)):
            handle = ops.insert(graph, start, unit, unit, names)
            handle.kwargs = gather_steps(context.plan.by_name[unit], names)
            wholes = ops.insert(graph, ops.wait, unit, handle)
            for index, name in enumerate(names):
                whole = graph.create_node(
                    "call_function", operator.getitem, (wholes, index), name=ops.identifier(name)
                )
                whole.meta = {"weight": name, "val": placeholders[name].meta.get("val")}
                placeholders[name].replace_all_uses_with(whole)
    for node in graph.find_nodes(op="placeholder"):
        if "weight" in node.meta:
            graph.erase_node(node)


def insert_frees(graph: fx.Graph, context: Context) -> None:
    """Release each gather after the last use of any of its weights, or of a view of one."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for handle in ops.find(graph, *ops.GATHERS):
        (wholes,) = ops.users(handle, ops.wait)
        uses = (user for whole in wholes.users for user in readers(whole))
        unit = ops.unit_of(handle)
        release = ops.keep if unit in context.kept and not context.is_backward else ops.free
        with graph.inserting_after(max(uses, key=position.__getitem__)):
            ops.insert(graph, release, unit, handle)
