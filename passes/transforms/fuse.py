"""Group the operators of each region for a backend to compile.

A backend sees one group at a time, as a pure function. So the order of everything with an effect
stays the region's.
"""

from __future__ import annotations

import operator
from collections import defaultdict

import torch
from torch import fx

from shardpass.passes.compat import schema_of
from shardpass.passes.ir.aliasing import (
    aliased_input,
    is_builtin,
    is_random,
    memory_roots,
    written_by,
)
from shardpass.passes.ir.experts import is_grouped
from shardpass.passes.ir.graphs import maker_of
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import is_number, tensors_of

# One operator has nothing to be fused with.
_FEWEST_OPERATORS = 2


def group_for_fusion(graphs: GraphPair, context: RegionContext) -> None:
    """Give the nodes of each group its number. What the model compiles needs no backend."""
    for graph in graphs:
        if context.is_compiled or any("is_compiled" in node.meta for node in graph.nodes):
            for number, nodes in enumerate(find_groups(graph, only_marked=not context.is_compiled)):
                for node in nodes:
                    node.meta["group"] = number


def find_groups(graph: fx.Graph, only_marked: bool = False) -> list[list[fx.Node]]:
    roots = memory_roots(graph)
    sharers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        sharers[roots[node]].append(node)
    writes = [(node, roots[written]) for node in graph.nodes for written in written_by(node)]
    outside = {node for node in graph.nodes if not _can_compile(node)}
    if only_marked:
        outside |= {node for node in graph.nodes if "is_compiled" not in node.meta}
    while True:
        group_of = _number_groups(graph, outside)
        # A backend need not keep views as views. Memory that is written to is therefore either
        # made and changed within one group, or stays in the outer graph with all its views.
        shared = {
            node
            for writer, root in writes
            if root not in group_of or group_of[root] != group_of.get(writer)
            for node in (writer, *sharers[root])
        }
        shared = set(map(maker_of, shared))
        if shared <= outside:
            break
        outside |= shared
    groups: dict[int, list[fx.Node]] = defaultdict(list)
    for node, number in group_of.items():
        groups[number].append(node)
    return [nodes for nodes in groups.values() if sum(map(_works, nodes)) >= _FEWEST_OPERATORS]


def _can_compile(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if node.target is operator.getitem or is_number(node):
        return True
    if is_grouped(node) and tensors_of(node)[0].dtype != torch.bfloat16:
        return False  # Inductor has a grouped matmul for that dtype alone
    # Random operators stay eager, and so draw the numbers that the unsharded model draws.
    return is_builtin(node) and bool(tensors_of(node)) and not is_random(node)


def _number_groups(graph: fx.Graph, outside: set[fx.Node]) -> dict[fx.Node, int]:
    current, group_of = 0, dict[fx.Node, int]()
    for node in graph.nodes:
        if node.meta.get("region") != node.prev.meta.get("region"):
            current += 1
        if node.target is operator.getitem and node.args[0] in group_of:
            group_of[node] = group_of[node.args[0]]
        elif node in outside or node.target is operator.getitem:
            current += 1
        else:
            group_of[node] = current
    return group_of


def _works(node: fx.Node) -> bool:
    is_operator = schema_of(node.target) is not None and not is_number(node)
    return is_operator and (not aliased_input(node) or bool(written_by(node)))
