"""Graphs in Graphviz's DOT language."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from itertools import pairwise

from torch import fx

from .listing import Line, folded_lines, printable, statement

_INSERTED = ', style=filled, fillcolor="#cfe3fa"'


def to_dot(graphs: Mapping[str, fx.Graph], full: bool) -> str:
    """A cluster for each titled graph. Arrows carry values, and dotted ones give the order."""
    body = ['node [shape=box, fontname="monospace"];']
    for number, (title, graph) in enumerate(graphs.items()):
        statements = [f"label={_quoted(title)};", *_statements(graph, f"g{number}_", full)]
        body += [f"subgraph cluster_{number} {{", *(f"  {text}" for text in statements), "}"]
    return "\n".join(["digraph shardpass {", *(f"  {text}" for text in body), "}", ""])


def _statements(graph: fx.Graph, prefix: str, full: bool) -> Iterator[str]:
    lines = folded_lines(graph)
    if full:
        lines = [Line(statement(node), [node]) for line in lines for node in line.nodes]
    place = {node: index for index, line in enumerate(lines) for node in line.nodes}
    edges = set()
    for index, line in enumerate(lines):
        yield f"{prefix}{index} [label={_quoted(line.text)}{_INSERTED * line.is_inserted}];"
        sources = (_producer(source) for node in line.nodes for source in node.all_input_nodes)
        edges |= {(place[source], index) for source in sources if place.get(source, index) != index}
    for edge in sorted({*edges, *pairwise(range(len(lines)))}):
        yield f"{prefix}{edge[0]} -> {prefix}{edge[1]}{' [style=dotted]' * (edge not in edges)};"


def _producer(node: fx.Node) -> fx.Node:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def _quoted(text: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
