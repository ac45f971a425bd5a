"""A graph as text for people: every inserted node, and a line for each run of compute."""

from __future__ import annotations

import operator
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from torch import fx

from . import ops
from .aliasing import aliased_input
from .modules import module_names, unit_around
from .plan import unit_label
from .sizes import tensors_of

_OPS_SHOWN = 4


class Line(NamedTuple):
    text: str
    nodes: list[fx.Node]

    @property
    def is_inserted(self) -> bool:
        return self.nodes[0].target in ops.ALL


def fold(graph: fx.Graph) -> list[str]:
    """The graph's lines, with the compute between two inserted nodes folded by module."""
    return [line.text if line.is_inserted else f"    {line.text}" for line in folded_lines(graph)]


def folded_lines(graph: fx.Graph) -> list[Line]:
    nodes = [
        node
        for node in graph.nodes
        if node.op in ("call_function", "call_module") and node.target is not operator.getitem
    ]
    units = {ops.unit_of(node) for node in ops.find(graph, *ops.STARTS)}
    modules = module_names(graph)
    lines: list[Line] = []
    for is_inserted, run in groupby(nodes, key=lambda node: node.target in ops.ALL):
        if is_inserted:
            lines += (Line(_inserted_line(node), [node]) for node in run)
        else:
            by_module = groupby(run, key=lambda node: _folded_module(modules[node], units))
            lines += (_compute_line(module, list(part)) for module, part in by_module)
    return lines


def op_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def statement(node: fx.Node) -> str:
    """One node in full, with the dtypes and shapes of its results."""
    arguments = [*map(str, node.args), *(f"{key}={value}" for key, value in node.kwargs.items())]
    types = ", ".join(
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        for tensor in tensors_of(node)
    )
    return f"{node.name}{types and ': '}{types} = {op_name(node)}({', '.join(arguments)})"


def printable(text: str) -> str:
    """With control characters, which could hide or reorder text, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _folded_module(module: str, units: set[str]) -> str:
    """A module's name, cut off one level below the unit that contains it."""
    unit = unit_around(module, units)
    return ".".join(module.split(".")[: unit.count(".") + 2]) if unit else module


def _inserted_line(node: fx.Node) -> str:
    line = f"{op_name(node):<14} {unit_label(ops.unit_of(node))}"
    if node.target in (*ops.STARTS, *ops.ALL_REDUCES):
        count = len(ops.names_of(node))
        steps = (_step(key, value) for key, value in node.kwargs.items())
        return f"{line}  [{count} weight{'s' * (count != 1)}{''.join(steps)}]"
    if node.target in ops.WAITS:
        return f"{line}  [{op_name(ops.start_of(node))}]"
    return line


def _step(key: str, value: object) -> str:
    words = f", {key.replace('_', ' ')}"
    return words if value is True else f"{words} {str(value).removeprefix('torch.')}"


def _compute_line(module: str, nodes: list[fx.Node]) -> Line:
    work = [node for node in nodes if not aliased_input(node)] or nodes
    counts = Counter(map(op_name, work))
    shown = [f"{name} x{n}" if n > 1 else name for name, n in counts.most_common(_OPS_SHOWN)]
    more = ", ..." if len(counts) > _OPS_SHOWN else ""
    return Line(f"{unit_label(module)}: {', '.join(shown)}{more}", nodes)
