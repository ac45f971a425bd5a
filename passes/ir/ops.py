"""The nodes that passes insert.

Each takes the graph's first input, the runtime, and only forwards to it. A graph thus holds no
state, and runs against a real runtime, a dry one or a recorder in a test.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, fx


class Runtime(Protocol):
    """What gives the inserted nodes their meaning."""

    def all_gather(self, unit: str, names: tuple[str, ...]) -> Any: ...
    def reduce_scatter(self, unit: str, names: tuple[str, ...], grads: Sequence[Tensor]) -> Any: ...
    def all_reduce(self, unit: str, names: tuple[str, ...]) -> None: ...
    def all_reduce_later(self, unit: str, names: tuple[str, ...]) -> None: ...
    def wait(self, handle: Any) -> Sequence[Tensor]: ...
    def wait_later(self, handle: Any) -> None: ...
    def free(self, handle: Any) -> None: ...
    def keep(self, handle: Any) -> None: ...


def all_gather(runtime: Runtime, unit: str, names: tuple[str, ...], **steps: Any) -> Any:
    """Start to gather these weights of a unit, and return a handle.

    `steps` state the casts and copies on the way. The runtime has them from the same plan.
    """
    return runtime.all_gather(unit, names)


def reclaim(runtime: Runtime, unit: str, names: tuple[str, ...], **steps: Any) -> Any:
    """Take back what forward kept. If the lease has ended since, this gathers again."""
    return runtime.all_gather(unit, names)


def reduce_scatter(
    runtime: Runtime, unit: str, names: tuple[str, ...], grads: Sequence[Tensor], **steps: Any
) -> Any:
    """Start to average whole gradients into each rank's shard, and return a handle."""
    return runtime.reduce_scatter(unit, names, grads)


def all_reduce(runtime: Runtime, unit: str, names: tuple[str, ...]) -> None:
    """Start to average a unit's reduced shards across replicas, unless `no_sync` holds them back.

    The next all-reduce, or the end of backward, waits for it.
    """
    runtime.all_reduce(unit, names)


def all_reduce_later(runtime: Runtime, unit: str, names: tuple[str, ...]) -> None:
    """The all-reduce of a reduce that outlasts the graph. It starts once that has finished."""
    runtime.all_reduce_later(unit, names)


def wait(runtime: Runtime, handle: Any) -> Sequence[Tensor]:
    """Finish a collective. A gather yields its whole weights."""
    return runtime.wait(handle)


def wait_later(runtime: Runtime, handle: Any) -> None:
    """Let a reduce outlast the graph: the next reduce, or the end of backward, waits for it."""
    runtime.wait_later(handle)


def free(runtime: Runtime, handle: Any) -> None:
    """Give a gather's buffer back. Its weights and all views of them are invalid afterwards."""
    runtime.free(handle)


def keep(runtime: Runtime, handle: Any) -> None:
    """Like `free` for this graph, but the runtime holds the weights for backward."""
    runtime.keep(handle)


GATHERS = (all_gather, reclaim)
STARTS = (*GATHERS, reduce_scatter)
WAITS = (wait, wait_later)
RELEASES = (free, keep)
ALL_REDUCES = (all_reduce, all_reduce_later)
ALL = (*STARTS, *WAITS, *RELEASES, *ALL_REDUCES)


def find(graph: fx.Graph, *targets: Callable[..., Any]) -> list[fx.Node]:
    """The nodes that call one of `targets`, in the order in which they run."""
    return [node for node in graph.nodes if node.target in targets]


def users(node: fx.Node, *targets: Callable[..., Any]) -> list[fx.Node]:
    return [user for user in node.users if user.target in targets]


def start_of(node: fx.Node) -> fx.Node:
    """The node that started the collective that an inserted node belongs to."""
    start = node if node.target in (*STARTS, *ALL_REDUCES) else node.args[1]
    assert isinstance(start, fx.Node)
    return start


def unit_of(node: fx.Node) -> str:
    return str(start_of(node).args[1])


def names_of(node: fx.Node) -> tuple[str, ...]:
    names: Any = start_of(node).args[2]
    return tuple(names)


def identifier(name: str) -> str:
    """A module's or weight's name, fit to be a variable in generated code."""
    return re.sub(r"[^0-9a-zA-Z]+", "_", name) or "root"


def insert(graph: fx.Graph, target: Callable[..., Any], unit: str, *args: Any) -> fx.Node:
    """Add an op at the graph's insertion point, named after its unit."""
    runtime = next(iter(graph.nodes))
    name = f"{target.__name__}_{identifier(unit)}"
    return graph.create_node("call_function", target, (runtime, *args), name=name)
