"""The kinds of node in a step graph. Each is defined once, as a subclass of `NodeKind`."""

from __future__ import annotations

from typing import Any

from torch import fx

from shardpass.passes.ir.listing import statement
from shardpass.runtime.executor import Executor

from .activations import from_host, to_host
from .base import (
    Collective,
    GraphNotes,
    NodeKind,
    compute_nodes,
    find,
    insert,
    is_compute,
    node_name,
    notes_of,
    start_of,
    stop_of,
    unit_of,
    users,
    wait,
)
from .compute import all_to_all, eager, region, sum_gradients, vote
from .gradients import accumulate_grad, all_reduce, reduce_scatter
from .rows import fetch_rows, send_rows
from .weights import all_gather, free, keep, reclaim

__all__ = [
    "Collective",
    "GraphNotes",
    "NodeKind",
    "accumulate_grad",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "compute_nodes",
    "eager",
    "fetch_rows",
    "find",
    "free",
    "from_host",
    "insert",
    "is_compute",
    "keep",
    "node_name",
    "notes_of",
    "reclaim",
    "reduce_scatter",
    "send_rows",
    "start_of",
    "stop_of",
    "sum_gradients",
    "to_host",
    "unit_of",
    "users",
    "vote",
    "wait",
]

GATHERS = (all_gather, reclaim)
RELEASES = (free, keep)


class _Function(NodeKind):
    """A plain function that a user's pass has added."""

    def run(self, node: fx.Node, executor: Executor) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), executor.values.get)
        return node.target(*args, **kwargs) if callable(node.target) else None

    def text(self, node: fx.Node) -> str:
        return statement(node)


_function = _Function("function")


def kind_of(node: fx.Node) -> NodeKind:
    if isinstance(node.target, NodeKind):
        return node.target
    return region if is_compute(node) else _function


def weights_of(node: fx.Node) -> tuple[str, ...]:
    """The names of the parameters that a node moves or reads; empty for other nodes."""
    return kind_of(node).weights(node)


def units_of(node: fx.Node) -> tuple[str, ...]:
    """The names of the units that a node moves or reads; empty for other nodes."""
    if node.target in (all_to_all, fetch_rows, send_rows):
        return (unit_of(node),)
    if not (weights := weights_of(node)):
        return ()
    home = notes_of(node.graph).plan.home
    return tuple(dict.fromkeys(home[name].name for name in weights))
