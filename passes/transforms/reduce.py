"""Send each unit's gradients on their way as soon as the last of them exists.

A backward graph's output node lists the weights among its gradients in `meta["weights"]`, as a
mapping from position to name.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.aliasing import memory_roots, written_by
from shardpass.passes.ir.plan import Context

from .hybrid import HybridPlan, insert_all_reduces
from .transfer import reduce_steps


def returned_gradients(graph: fx.Graph) -> dict[str, fx.Node]:
    """The whole weight gradients that the graph still returns, by the weight's name."""
    output = graph.output_node()
    values: Any = output.args[0]
    weights = output.meta.get("weights", {})
    return {name: values[index] for index, name in weights.items() if values[index] is not None}


def insert_reduces(graph: fx.Graph, context: Context) -> None:
    """Replace the returned weight gradients with one reduce-scatter for each unit."""
    gradients = returned_gradients(graph)
    if not gradients:
        return
    position = {node: index for index, node in enumerate(graph.nodes)}
    roots = memory_roots(graph)
    last_write = {roots[written]: node for node in graph.nodes for written in written_by(node)}
    last_input = graph.find_nodes(op="placeholder")[-1]
    for unit, names in context.plan.group(gradients).items():
        values = [gradients[name] for name in names]
        producers = [last_input, *values, *(last_write.get(roots[v], v) for v in values)]
        with graph.inserting_before(max(producers, key=position.__getitem__).next):
            handle = ops.insert(graph, ops.reduce_scatter, unit, unit, names, values)
            handle.kwargs = reduce_steps(context.plan.by_name[unit])
            ops.insert(graph, ops.wait, unit, handle)
    if isinstance(context.plan, HybridPlan):
        insert_all_reduces(graph)

    output = graph.output_node()
    returned: Any = output.args[0]
    weights = output.meta["weights"]
    output.args = (tuple(None if i in weights else value for i, value in enumerate(returned)),)
    output.meta["reduced"] = frozenset(gradients)
