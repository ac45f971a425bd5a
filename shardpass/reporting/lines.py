"""A step graph as text for people: a line for each node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from shardpass.passes import ops


class Line(NamedTuple):
    text: str
    #: The unit that the line is about, if it names a block among like ones.
    subject: str = ""
    node: fx.Node | None = None
    #: For a line that stands for others: those.
    hidden: Sequence[Line] = ()

    @property
    def is_inserted(self) -> bool:
        """Compute is indented, and what the passes inserted is not."""
        return self.node is not None and not self.text.startswith(" ")


def lines_of(graph: fx.Graph) -> list[Line]:
    lines = []
    for node in graph.nodes:
        if node.op != "output":
            line = Line(ops.kind_of(node).text(node), node=node)
            lines.append(
                line if line.is_inserted else line._replace(subject=ops.stop_of(node).unit)
            )
    return lines
