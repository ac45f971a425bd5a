"""Leave the rows whose label is ignored out of the last block's matmuls in backward.

Their gradients are zero from the loss back to the last attention. Each matmul looks at the gradient
that it gets, so the result is right whatever else has read the block's output.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from shardpass.passes.ir.aliasing import memory_roots, writers_of
from shardpass.passes.ir.graphs import reachable
from shardpass.passes.ir.modules import is_within
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import as_traced, example
from shardpass.passes.ir.zero_rows import mm_of_rows, mm_over_rows, nonzero_rows

aten = torch.ops.aten
# A smaller matmul, or one with a thinner weight such as an adapter's, does not repay the look.
_FEWEST_ROWS, _THINNEST = 32, 16


def last_block(plan: Plan) -> list[str]:
    """The last member of a stack, if there is one. A wrong guess only costs the looks."""
    for name in (name for unit in reversed(plan.units) for name in reversed(unit.params)):
        parts = name.split(".")[:-1]
        for depth, part in enumerate(parts, 1):
            if part.isdigit():
                return [".".join(parts[:depth])]
    return []


def skip_zero_rows(graphs: GraphPair, context: RegionContext) -> None:
    if not (graph := graphs.backward) or not context.last_block:
        return
    roots, looks = memory_roots(graph), dict[fx.Node, fx.Node]()
    changed = writers_of(graph.nodes, roots)
    gradients = reachable((n for n in graph.nodes if "tangent" in n.meta), lambda n: n.users)
    for node in list(graph.nodes):
        is_wanted = any(is_within(node.meta.get("module", ""), m) for m in context.last_block)
        if not (is_wanted and node.target is aten.mm.default and not node.kwargs):
            continue
        target, gradient = _by_rows(node, gradients)
        if gradient is None or roots[gradient] in changed:
            continue
        if gradient not in looks:
            with graph.inserting_before(node):
                looks[gradient] = graph.call_function(nonzero_rows, (gradient,))
            looks[gradient].meta.update(val=(), inner=[], module=node.meta.get("module", ""))
        node.target, node.args, node.meta["inner"] = target, (*node.args, looks[gradient]), []


def _by_rows(matmul: fx.Node, gradients: Collection[fx.Node]) -> tuple[Any, fx.Node | None]:
    """What can take a matmul's place, and the gradient whose rows count. `None` if nothing can."""
    left, right = matmul.all_input_nodes[0], matmul.all_input_nodes[-1]
    rows, inner, columns = map(as_traced, (*example(left).shape, example(right).shape[1]))
    target, candidates = mm_of_rows, [left]
    if left.target is aten.t.default:  # a weight's gradient, which is a sum over the rows
        target, candidates = mm_over_rows, [left.all_input_nodes[0], right]
        rows, inner = inner, rows
    if rows < _FEWEST_ROWS or _THINNEST * min(inner, columns) < max(inner, columns):
        return target, None
    return target, next((each for each in candidates if each in gradients), None)
