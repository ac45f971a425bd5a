"""Nodes and regions as text for people."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import fx

from .aliasing import aliased_input
from .region import Region
from .sizes import tensors_of

_OPS_SHOWN = 4
# Like blocks share their regions.
_summaries: WeakKeyDictionary[Region, str] = WeakKeyDictionary()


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
    region = getattr(node.meta.get("stop"), "region", None)
    return _operators(region.nodes if region else [node])


def _operators(nodes: list[fx.Node]) -> list[fx.Node]:
    nodes = [inner for each in nodes for inner in (each, *each.meta.get("inner", ()))]
    return [
        each for each in nodes if each.op == "call_function" and each.target is not operator.getitem
    ]


def printable(text: str) -> str:
    """With control characters, which could hide or reorder text, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(nodes: Iterable[fx.Node], most: int) -> str:
    """The commonest operators, as in "mm x7, add x6, ..."."""
    counts = Counter(map(op_name, dict.fromkeys(nodes)))
    shown = [f"{name} x{n}" if n > 1 else name for name, n in counts.most_common(most)]
    return ", ".join([*shown, "..."] if len(counts) > most else shown)


def summary_of(region: Region) -> str:
    if region not in _summaries:
        nodes = _operators(region.nodes)
        _summaries[region] = counted(
            [n for n in nodes if not aliased_input(n)] or nodes, _OPS_SHOWN
        )
    return _summaries[region]
