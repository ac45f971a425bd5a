"""Outline the compute between communication nodes, so that a backend can compile it.

A backend sees one stretch at a time, as a pure function. So it cannot move a read of a weight past
its free, and the order of everything with an effect stays the outer graph's.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from shardpass.passes.compat import schema_of
from shardpass.passes.ir.aliasing import aliased_input, is_random, memory_roots, written_by
from shardpass.passes.ir.sizes import is_number, tensors_of

# One operator has nothing to be fused with.
_FEWEST_OPERATORS = 2


def outline_stretches(graph: fx.Graph, register: Callable[[fx.Graph], str]) -> None:
    """Replace each stretch with a call of the submodule whose name `register` returns for it."""
    for nodes in find_stretches(graph):
        inside = set(nodes)
        inputs = list(dict.fromkeys(s for n in nodes for s in n.all_input_nodes if s not in inside))
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        with graph.inserting_before(nodes[0]):
            call = graph.call_module(register(_extract(nodes, inputs, outputs)), tuple(inputs))
            call.meta["module"] = nodes[-1].meta.get("module", "")
            for index, output in enumerate(outputs):
                value = graph.call_function(operator.getitem, (call, index))
                output.replace_all_uses_with(value, partial(_is_outside, inside))
                value.meta = dict(output.meta)
        for node in reversed(nodes):
            graph.erase_node(node)


def _is_outside(stretch: set[fx.Node], node: fx.Node) -> bool:
    return node not in stretch


def find_stretches(graph: fx.Graph) -> list[list[fx.Node]]:
    roots = memory_roots(graph)
    sharers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        sharers[roots[node]].append(node)
    writes = [(node, roots[written]) for node in graph.nodes for written in written_by(node)]
    outside = {node for node in graph.nodes if not _can_compile(node)}
    while True:
        stretch_of = _number_stretches(graph, outside)
        # A backend need not keep views as views. Memory that is written to is therefore either
        # made and changed within one stretch, or stays in the outer graph with all its views.
        shared = {
            node
            for writer, root in writes
            if root not in stretch_of or stretch_of[root] != stretch_of.get(writer)
            for node in (writer, *sharers[root])
        }
        shared = {n.all_input_nodes[0] if n.target is operator.getitem else n for n in shared}
        if shared <= outside:
            break
        outside |= shared
    stretches: dict[int, list[fx.Node]] = defaultdict(list)
    for node, number in stretch_of.items():
        stretches[number].append(node)
    return [nodes for nodes in stretches.values() if sum(map(_works, nodes)) >= _FEWEST_OPERATORS]


def _can_compile(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if node.target is operator.getitem or is_number(node):
        return True
    schema = schema_of(node.target)
    # Random operators stay eager, and so draw the numbers that the unsharded model draws.
    is_plain = schema is not None and schema.name.startswith(("aten::", "prims::"))
    return is_plain and bool(tensors_of(node)) and not is_random(node)


def _number_stretches(graph: fx.Graph, outside: set[fx.Node]) -> dict[fx.Node, int]:
    numbers = itertools.count()
    current = next(numbers)
    stretch_of: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if node.target is operator.getitem and node.args[0] in stretch_of:
            stretch_of[node] = stretch_of[node.args[0]]
        elif node in outside or node.target is operator.getitem:
            current = next(numbers)
        else:
            stretch_of[node] = current
    return stretch_of


def _works(node: fx.Node) -> bool:
    is_operator = schema_of(node.target) is not None and not is_number(node)
    return is_operator and (not aliased_input(node) or bool(written_by(node)))


def _extract(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    """With names by position, so that the stretches of like blocks have the same code."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for index, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{index}")
        copies[node].meta["val"] = node.meta.get("val")
    for node in nodes:
        target: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.call_function(target, args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))
    return graph
