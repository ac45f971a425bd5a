"""The nodes of a step graph. The functions only name them: the executor gives them their meaning.

A step graph also calls region graphs, as `call_module` nodes. Its edges carry weights and their
gradients. Activations pass from one compute node to the next, whose order is the model's own.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import has_side_effect

from .plan import Plan

REGION, EAGER, COLLECT, BETWEEN = "region", "eager", "collect", "between"
EXCHANGE, VOTE = "exchange", "vote"


class Compute(NamedTuple):
    """What a compute node has in `meta["compute"]`. The executor knows the node by it."""

    kind: str
    #: The weights that it reads, and those whose whole gradients it hands to a reduce.
    reads: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()
    #: For an exchange of tokens, and for the vote before them: the unit with the experts.
    experts: str = ""


@has_side_effect
def all_gather(unit: str, weights: tuple[str, ...], **on_the_way: Any) -> None:
    """Start to gather these weights of a unit or a bucket. Keywords state casts and copies."""


@has_side_effect
def reclaim(unit: str, weights: tuple[str, ...], **on_the_way: Any) -> None:
    """Take back what forward kept. If that is gone or out of date, this gathers again."""


@has_side_effect
def reduce_scatter(unit: str, weights: tuple[str, ...], *sources: Any, **on_the_way: Any) -> None:
    """Start to average the whole gradients that `sources` made into each rank's shards.

    With `unless_accumulating=True`, a backward under `no_sync` only adds them up.
    """


@has_side_effect
def all_reduce(unit: str, weights: tuple[str, ...]) -> None:
    """Start to average reduced shards across replicas, unless `no_sync` holds them back."""


@has_side_effect
def wait(collective: Any) -> None:
    """Finish a gather or a reduce. A gather's value is its whole weights, in a dict by name."""


@has_side_effect
def free(gather: Any, unless_accumulating: bool = False) -> None:
    """Give a gather's buffer back, or under `no_sync` perhaps hold it for the next microbatch."""


@has_side_effect
def keep(gather: Any) -> None:
    """Like `free` for this graph, but the weights stay gathered for backward."""


@has_side_effect
def eager(reason: str, *weights: Any) -> None:
    """Code that no graph holds. Python runs it, and the executor waits for its turn."""


@has_side_effect
def sum_gradients(unit: str) -> None:
    """Autograd adds up a unit's gradients from eager code and from several graphs."""


@has_side_effect
def vote(unit: str) -> None:
    """Ask whether all ranks run the graph that follows. If not, its experts are gathered."""


@has_side_effect
def all_to_all(unit: str, what: str) -> None:
    """Exchange counts, tokens or their gradients among the ranks that divide a layer's experts."""


@has_side_effect
def to_host(module: str) -> None:
    """Start to copy what a module's graph has saved. The copy before it frees its device memory."""


@has_side_effect
def from_host(module: str) -> None:
    """Start to copy that back. The module's backward waits for it."""


GATHERS = (all_gather, reclaim)
STARTS = (*GATHERS, reduce_scatter)
RELEASES = (free, keep)
ALL = (*STARTS, wait, *RELEASES, all_reduce)


def find(graph: fx.Graph, *targets: Callable[..., Any]) -> list[fx.Node]:
    """The nodes that call one of `targets`, in the order in which they run."""
    return [node for node in graph.nodes if node.target in targets]


def compute_nodes(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if "compute" in node.meta]


def region_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that run a part of a captured graph: regions, and exchanges of tokens."""
    return [node for node in graph.nodes if "region" in node.meta]


def users(node: fx.Node, *targets: Callable[..., Any]) -> list[fx.Node]:
    return [user for user in node.users if user.target in targets]


def start_of(node: fx.Node) -> fx.Node:
    """The node that started the collective that a node belongs to."""
    start: Any = node.args[0] if node.target in (wait, *RELEASES) else node
    return start


def unit_of(node: fx.Node) -> str:
    """The unit or bucket of a collective."""
    return str(start_of(node).args[0])


def weights_of(node: fx.Node) -> tuple[str, ...]:
    """The names of the parameters that a node moves or reads; empty for other nodes."""
    if "compute" in node.meta:
        return node.meta["compute"].reads
    names: Any = start_of(node).args[1] if node.target in ALL else ()
    return tuple(names)


def units_of(node: fx.Node) -> tuple[str, ...]:
    """The names of the units that a node moves or reads; empty for other nodes."""
    if node.target is all_to_all:
        return (unit_of(node),)
    if not (weights := weights_of(node)):
        return ()
    plan: Plan = node.graph.output_node().meta["plan"]
    return tuple(dict.fromkeys(plan.home[name].name for name in weights))


def insert(graph: fx.Graph, target: Callable[..., Any], unit: str, *args: Any) -> fx.Node:
    """Add a node at the graph's insertion point, named after its unit."""
    return graph.create_node("call_function", target, args, name=node_name(target.__name__, unit))


def node_name(action: str, unit: str) -> str:
    return f"{action}_{re.sub(r'[^0-9a-zA-Z]+', '_', unit) or 'root'}"
