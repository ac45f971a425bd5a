"""Adds nodes to a region graph, each with the example value that later passes read."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from shardpass.passes.compat import on_traced_values, plain_size
from shardpass.passes.ir.sizes import example

from .following import NotSeparable

#: By the name of SymPy's class.
_ARITHMETIC = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def emit(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    with on_traced_values():
        node.meta["val"] = target(*map(example, args), **kwargs)
    return node


def clone_before(reader: fx.Node, value: fx.Node) -> fx.Node:
    with reader.graph.inserting_before(reader):
        clone = emit(reader.graph, torch.ops.aten.clone.default, value)
    clone.meta["module"] = reader.meta.get("module", "")
    return clone


def remake_inputs(reader: fx.Node, is_remade: Callable[[fx.Node], bool], **meta: Any) -> None:
    """Give a node its own copy of each such input, and of each such value that those read."""
    copies: dict[fx.Node, fx.Node] = {}

    def own(node: fx.Node) -> fx.Node:
        if node not in copies and is_remade(node):
            copies[node] = reader.graph.node_copy(node, own)
            copies[node].meta.update(meta)
        return copies.get(node, node)

    for source in filter(is_remade, reader.all_input_nodes):
        with reader.graph.inserting_before(reader):
            reader.replace_input_with(source, own(source))


class SizeNodes:
    """Finds the nodes that have symbolic sizes up to `last`, and computes other sizes behind it."""

    def __init__(self, last: fx.Node) -> None:
        sizes = (node for node in last.graph.nodes if isinstance(example(node), torch.SymInt))
        self._known = {plain_size(example(node)): node for node in sizes if node <= last}
        self._last = last

    def of(self, size: Any) -> Any:
        """A number, or a node."""
        if isinstance(size := plain_size(size), int):
            return size
        if size not in self._known:
            name, terms = type(size).__name__, size.args
            if size.is_Pow and terms[1].is_Integer and terms[1] > 0:
                name, terms = "Mul", terms[:1] * int(terms[1])
            if name not in _ARITHMETIC:
                raise NotSeparable(f"no input gives the size {size}")
            operands = list(map(self.of, terms))
            self._known[size] = reduce(partial(self._combine, _ARITHMETIC[name]), operands)
        return self._known[size]

    def _combine(self, operation: Any, first: Any, second: Any) -> fx.Node:
        with self._last.graph.inserting_after(self._last):
            self._last = emit(self._last.graph, operation, first, second)
        return self._last
