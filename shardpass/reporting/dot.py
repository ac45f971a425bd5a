"""Graphs in Graphviz's DOT language."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from itertools import pairwise

from torch import fx

from shardpass.passes import ops
from shardpass.passes.ir.listing import operators_of, printable, statement

from .lines import Line, lines_of

_INSERTED = ', style=filled, fillcolor="#cfe3fa"'


def to_dot(graphs: Mapping[str, fx.Graph], full: bool) -> str:
    """A cluster for each titled graph. Arrows carry values, and dotted ones give the order."""
    body = ['node [shape=box, fontname="monospace"];']
    for number, (title, graph) in enumerate(graphs.items()):
        statements = [f"label={_quoted(title)};", *_statements(graph, f"g{number}_", full)]
        body += [f"subgraph cluster_{number} {{", *(f"  {text}" for text in statements), "}"]
    return "\n".join(["digraph shardpass {", *(f"  {text}" for text in body), "}", ""])


def _statements(graph: fx.Graph, prefix: str, full: bool) -> Iterator[str]:
    lines = lines_of(graph)
    if full:
        nodes = (each for line in lines if line.node for each in operators_of(line.node))
        lines = [Line(statement(node), node=node) for node in nodes]
    place: dict[fx.Node | None, int] = {}
    edges = set()
    for index, line in enumerate(lines):
        is_inserted = line.node and "val" not in line.node.meta and not ops.is_compute(line.node)
        style = _INSERTED if is_inserted else ""
        yield f"{prefix}{index} [label={_quoted(line.text)}{style}];"
        place[line.node] = index  # like blocks share their nodes, so the latest is the one meant
        sources = map(_producer, line.node.all_input_nodes if line.node else ())
        edges |= {(place[source], index) for source in sources if place.get(source, index) != index}
    for edge in sorted({*edges, *pairwise(range(len(lines)))}):
        style = "" if edge in edges else " [style=dotted]"
        yield f"{prefix}{edge[0]} -> {prefix}{edge[1]}{style};"


def _producer(node: fx.Node) -> fx.Node:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def _quoted(text: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
