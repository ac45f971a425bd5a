"""A step graph as text for people: a line for each node."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import fx

from . import ops
from .aliasing import aliased_input
from .plan import unit_label
from .sizes import tensors_of

_OPS_SHOWN = 4
# Like blocks share their regions.
_summaries: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class Line(NamedTuple):
    text: str
    #: The unit that the line is about, if it names a block among like ones.
    subject: str = ""
    node: fx.Node | None = None
    #: For a line that stands for others: those.
    hidden: Sequence[Line] = ()

    @property
    def is_inserted(self) -> bool:
        return self.node is not None and (
            "compute" not in self.node.meta or self.node.target in (ops.all_to_all, ops.vote)
        )


def lines_of(graph: fx.Graph) -> list[Line]:
    """Compute is indented, and what the passes inserted is not."""
    return [_line(node) for node in graph.nodes if node.op != "output"]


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


def operators_of(node: fx.Node) -> list[fx.Node]:
    """What a node of a step graph runs: a region's operators, or else itself."""
    nodes = node.meta["region"].nodes if "region" in node.meta else [node]
    nodes = [inner for each in nodes for inner in (each, *each.meta.get("inner", ()))]
    return [
        each for each in nodes if each.op == "call_function" and each.target is not operator.getitem
    ]


def printable(text: str) -> str:
    """With control characters, which could hide or reorder text, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _line(node: fx.Node) -> Line:
    if node.target is ops.all_to_all:
        return Line(f"{op_name(node):<14} {node.args[0]}  [{node.args[1]}]", node=node)
    if node.target is ops.vote:
        return Line(f"{op_name(node):<14} {node.args[0]}  [to send tokens]", node=node)
    if "compute" in node.meta:
        unit = node.meta["unit"]
        return Line(f"    {op_name(node):<10} {_work(node, unit_label(unit))}", unit, node)
    if node.target in (ops.to_host, ops.from_host):
        return Line(f"{op_name(node):<14} {node.args[0]}  [activations]", node=node)
    if node.target not in ops.ALL:
        return Line(statement(node), node=node)
    notes = [_keyword(key, value) for key, value in node.kwargs.items()]
    if node.target is ops.wait:
        notes.append(op_name(ops.start_of(node)))
    elif node.target not in ops.RELEASES:
        notes.insert(0, f"{(count := len(ops.weights_of(node)))} weight{'s' * (count != 1)}")
    text = f"{op_name(node):<14} {unit_label(ops.unit_of(node))}"
    return Line(f"{text}  [{', '.join(notes)}]" if notes else text, node=node)


def _keyword(key: str, value: Any) -> str:
    words = key.replace("_", " ")
    return words if value is True else f"{words} {str(value).removeprefix('torch.')}"


def _work(node: fx.Node, unit: str) -> str:
    if node.target is ops.sum_gradients:
        return unit
    if node.target is ops.eager:
        return f"{unit}: {node.args[0]}" if ops.weights_of(node) else str(node.args[0])
    if (region := node.meta["region"]) not in _summaries:
        nodes = operators_of(node)
        counts = Counter(map(op_name, [each for each in nodes if not aliased_input(each)] or nodes))
        shown = [f"{name} x{n}" if n > 1 else name for name, n in counts.most_common(_OPS_SHOWN)]
        _summaries[region] = ", ".join([*shown, *["..."] * (len(counts) > _OPS_SHOWN)])
    return f"{unit}: {_summaries[region]}"
