"""Replaces nodes that work row by row with one node that runs them a few rows at a time."""

from __future__ import annotations

import operator
from collections.abc import Collection
from functools import reduce
from typing import Any

import torch
from torch import fx

from shardpass.passes.compat import box_inputs, expression_of
from shardpass.passes.ir.aliasing import has_effect, memory_roots, written_by
from shardpass.passes.ir.partition import inputs_of, subgraph
from shardpass.passes.ir.tiles import looping

from .tile_body import Body, NotRowWise, example

aten = torch.ops.aten
_SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def run_in_tiles(graph: fx.Graph, nodes: Collection[fx.Node], tiles: int) -> None:
    """The rows meant are those of the first product among `nodes`."""
    ordered = [node for node in graph.nodes if node in nodes and node.target not in _SIZES]
    first = ordered[0]
    for size in [user for node in ordered for user in node.users if user.target in _SIZES]:
        size.replace_all_uses_with(size_before(first, example(size)))
        graph.erase_node(size)
    later = _dependants_between(graph, ordered)
    body = Body(ordered)
    leaving = [n for n in ordered if any(user not in nodes for user in n.users)]
    if len(set(map(memory_roots(graph).get, leaving))) < len(leaving):
        raise NotRowWise("two results share memory, and each would get its own")
    shapes = [body.hand_back(index, node) for index, node in enumerate(leaving)]
    shapes = [shape and [size_before(first, size) for size in shape] for shape in shapes]
    length = size_before(first, body.length)

    body.graph.output(None)
    dtypes = [example(node).dtype for node in leaving]
    box_inputs(body.graph)
    run = fx.GraphModule({}, body.graph).forward
    target = looping(run, [rows for _, rows in body.inputs], dtypes, body.kept, tiles)
    with graph.inserting_before(ordered[-1].next):
        call = graph.call_function(target, (length, *(node for node, _ in body.inputs)))
        call.meta.update(val=tuple(map(example, leaving)), inner=_inner(ordered), tiles=tiles)
        call.meta["sums"] = [example(node) for node in leaving if not node.meta["has_rows"]]
        replacements = {}
        for index, (node, shape) in enumerate(zip(leaving, shapes, strict=True)):
            made = [call, graph.call_function(operator.getitem, (call, index))]
            made += [graph.call_function(aten.view.default, (made[1], shape))] if shape else []
            for each in made:
                each.meta = {
                    "val": example(node),
                    "module": node.meta.get("module", ""),
                    **each.meta,
                }
            replacements[node] = made[-1]
    for node in reversed(later):
        made[-1].append(node)
    for node in reversed(ordered):
        if node in replacements:
            node.replace_all_uses_with(replacements[node])
        graph.erase_node(node)


def _dependants_between(graph: fx.Graph, ordered: list[fx.Node]) -> list[fx.Node]:
    """The other nodes that have to move behind the last, since they use what tiles make."""
    inside, later, node = set(ordered), dict[fx.Node, None](), ordered[0]
    roots = memory_roots(graph)
    own = {roots[each] for each in ordered if roots[each] in inside}
    read = {roots[source] for each in ordered for source in each.all_input_nodes}
    while node is not ordered[-1].next:
        written = {roots[each] for each in written_by(node)}
        if node in inside:
            if not later.keys().isdisjoint(node.all_input_nodes) or written - own:
                raise NotRowWise(f"{node} needs all rows first, or writes to an input")
            if any(roots[source] in written for each in later for source in each.all_input_nodes):
                raise NotRowWise(f"{node} changes what another node has yet to read")
        elif any(source in inside or source in later for source in node.all_input_nodes):
            if has_effect(node):
                raise NotRowWise(f"{node} cannot move")
            later[node] = None
            read |= {roots[source] for source in node.all_input_nodes}
        elif written & read and _was_read(node, written, inside | later.keys(), roots):
            raise NotRowWise(f"{node} changes an input")
        node = node.next
    return list(later)


def _was_read(
    writer: fx.Node, written: set[fx.Node], moving: set[fx.Node], roots: dict[fx.Node, fx.Node]
) -> bool:
    node = writer
    while (node := node.prev).op != "root":
        if node in moving and any(roots[source] in written for source in node.all_input_nodes):
            return True
    return False


def _inner(nodes: list[fx.Node]) -> list[fx.Node]:
    graph = subgraph(nodes, None, inputs_of(nodes))
    return [node for node in graph.nodes if node.op not in ("placeholder", "output")]


def size_before(place: fx.Node, size: Any) -> Any:
    """A number, or a node before `place` that has the value of a symbolic size."""
    expression = expression_of(size) if isinstance(size, torch.SymInt) else size
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    node = place
    while (node := node.prev).op != "root":
        if isinstance(example(node), torch.SymInt) and expression_of(example(node)) == expression:
            return node
    if not (expression.is_Add or expression.is_Mul):
        raise NotRowWise(f"no node has the size {size}")

    def combine(first: Any, second: Any) -> fx.Node:
        operation = operator.add if expression.is_Add else operator.mul
        with place.graph.inserting_before(place):
            node = place.graph.call_function(operation, (first, second))
        node.meta["val"] = operation(example(first), example(second))
        return node

    return reduce(combine, [size_before(place, term) for term in expression.args])
