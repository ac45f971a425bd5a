"""Walks through graphs, and copies of their parts. FX's nodes compare by their place in a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from torch import fx

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """With the starts themselves."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def ancestors(nodes: Iterable[fx.Node], but: fx.Node | None = None) -> set[fx.Node]:
    """With the nodes themselves. The walk stops short of `but`."""
    return reachable(nodes, lambda n: () if n is but else n.all_input_nodes).difference([but])


def nodes_from(node: fx.Node, last: fx.Node | None = None) -> Iterator[fx.Node]:
    """Up to and including `last`, or to the end of the graph."""
    while node.op != "root" and node.prev is not last:
        yield node
        node = node.next


def maker_of(node: fx.Node) -> fx.Node:
    """The node itself, or the one of whose results it picks one."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def returned_by(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def copy_of(graph: fx.Graph, copies: dict[fx.Node, fx.Node] | None = None) -> fx.Graph:
    """`copies` gets the copy of each node."""
    copied = fx.Graph()
    copied.output(copied.graph_copy(graph, {} if copies is None else copies))
    return copied


def inputs_of(nodes: Collection[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return list(dict.fromkeys(s for n in nodes for s in n.all_input_nodes if s not in inside))


def subgraph(nodes: Collection[fx.Node], outputs: Any, inputs: Iterable[fx.Node] = ()) -> fx.Graph:
    """A copy of `nodes`, with a placeholder for each of `inputs`.

    Nodes are named by position, so that like blocks have the same code. FX's `fuse_as_graphmodule`
    would keep the names, and pick the inputs and outputs itself.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for at, source in enumerate(inputs):
        kind = "weight" if "weight" in source.meta else "input"
        copies[source] = graph.placeholder(f"{kind}_{at}")
        copies[source].meta["val"] = source.meta.get("val")
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        copies[node].meta = dict(node.meta)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return graph
