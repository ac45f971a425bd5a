"""The rules that a step graph must obey. Each yields what it finds wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import fx

from shardpass.errors import VerificationError

from . import ops
from .ir.plan import Context

Rule = Callable[[fx.Graph, Context], Iterator[str]]
_WIRE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def nodes_are_well_formed(graph: fx.Graph, context: Context) -> Iterator[str]:
    seen: set[fx.Node] = set()
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if source not in seen:
                yield f"{node} uses {source} before it exists"
        seen.add(node)
        if isinstance(kind := node.target, ops.NodeKind):
            yield from kind.problems(node, context.plan)
        elif node.op not in ("call_function", "output") and not ops.is_compute(node):
            yield f"{node} is a {node.op} node, and a pass may add only call_function nodes"


def keywords_are_obeyed(graph: fx.Graph, context: Context) -> Iterator[str]:
    for node in graph.nodes:
        if not (isinstance(node.target, ops.NodeKind) or ops.is_compute(node)):
            continue
        known = ops.kind_of(node).keywords
        for key, value in node.kwargs.items():
            if key not in known:
                yield f"{node} has {key}=, and takes only {', '.join(known) or 'arguments'}"
            elif value is not None and not isinstance(value, known[key]):
                yield f"{node} has {key}={value!r}, which is no {known[key].__name__}"
            elif isinstance(value, torch.dtype) and value not in _WIRE_DTYPES:
                yield f"{node} has {key}={value}, which is no floating-point dtype of 16 to 64 bits"


def compute_keeps_its_order(graph: fx.Graph, context: Context) -> Iterator[str]:
    expected = ops.notes_of(graph).order
    if ops.compute_nodes(graph) != expected:
        yield (
            "a region, an all_to_all or an eager piece was moved, added or removed; the model's "
            "code orders them"
        )


def weights_come_from_gathers(graph: fx.Graph, context: Context) -> Iterator[str]:
    for node in ops.compute_nodes(graph):
        waits = (s for s in node.all_input_nodes if s.target is ops.wait)
        gathers = [s for s in waits if ops.start_of(s).target in ops.GATHERS]
        if len(gathers) < len(node.all_input_nodes):
            yield f"{node} takes a value that is not the wait for a gather, and would ignore it"
        given = {name for source in gathers for name in ops.weights_of(source)}
        for name in sorted(set(ops.weights_of(node)) - given):
            yield f"{node} reads {name} without a gather"
    for handle in ops.find(graph, *ops.GATHERS):
        if not any(done.users for done in ops.users(handle, ops.wait)):
            yield f"{handle} gathers weights that nothing reads"


def collectives_are_waited_on_once(graph: fx.Graph, context: Context) -> Iterator[str]:
    for handle in (node for node in graph.nodes if isinstance(node.target, ops.Collective)):
        if (count := len(ops.users(handle, ops.wait))) != 1:
            yield f"{handle} is waited on {count} times"


def weights_are_freed_once_after_their_last_reader(
    graph: fx.Graph, context: Context
) -> Iterator[str]:
    for handle in ops.find(graph, *ops.GATHERS):
        releases = ops.users(handle, *ops.RELEASES)
        if len(releases) != 1:
            yield f"{handle} is freed {len(releases)} times"
            continue
        for reader in (r for done in ops.users(handle, ops.wait) for r in _readers(done)):
            if reader > releases[0]:
                yield f"{reader} reads unit {ops.unit_of(handle)!r} after {releases[0]}"


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """What a node of the user's returns may be a view of the weights that it took."""
    for user in node.users:
        yield user
        if not ops.is_compute(user):
            yield from _readers(user)


def gradients_are_reduced_once(graph: fx.Graph, context: Context) -> Iterator[str]:
    sources = ops.compute_nodes(graph)
    made = {(node, name) for node in sources for name in ops.stop_of(node).compute.gradients}
    counts: Counter[tuple[fx.Node, str]] = Counter()
    for handle in ops.find(graph, ops.reduce_scatter):
        for name in ops.weights_of(handle):
            found = [(s, name) for s in handle.all_input_nodes if (s, name) in made]
            counts.update(found)
            if len(found) != 1:
                yield f"{handle} takes {len(found)} gradients of {name}"
    for source, name in sorted(made, key=str):
        if counts[source, name] != 1:
            yield f"the gradient of {name} is reduced {counts[source, name]} times"


def one_reduce_is_in_flight(graph: fx.Graph, context: Context) -> Iterator[str]:
    running = None
    for node in ops.find(graph, ops.reduce_scatter, ops.wait):
        if node.target is ops.reduce_scatter and running:
            yield f"{node} starts before {running} is waited on"
        if ops.start_of(node).target is ops.reduce_scatter:
            running = node if node.target is ops.reduce_scatter else None


def replicas_are_averaged_once(graph: fx.Graph, context: Context) -> Iterator[str]:
    reduce = ops.reduce_scatter if context.plan.replicas > 1 else None
    return _follows_once(graph, ops.all_reduce, reduce, "reduce", "is not averaged across replicas")


def gradients_are_accumulated_once(graph: fx.Graph, context: Context) -> Iterator[str]:
    last = ops.all_reduce if context.plan.replicas > 1 else ops.reduce_scatter
    return _follows_once(
        graph, ops.accumulate_grad, last, "average", "does not reach its parameter"
    )


def _follows_once(
    graph: fx.Graph, kind: ops.NodeKind, collective: ops.NodeKind | None, noun: str, otherwise: str
) -> Iterator[str]:
    """One node of this kind takes the gradients of each wait for that collective."""
    arrived: list[tuple[str, ...]] = []
    for node in ops.find(graph, ops.wait, kind):
        if ops.start_of(node).target is collective:
            arrived.append(ops.weights_of(node))
        elif node.target is kind and ops.weights_of(node) in arrived:
            arrived.remove(ops.weights_of(node))
        elif node.target is kind:
            yield f"{node} does not follow the wait for its {noun}"
    for names in arrived:
        yield f"the gradient of {names[0]} {otherwise}"


def verify(graph: fx.Graph, context: Context, rules: Sequence[Rule], after: str) -> None:
    """Raise for the first rule that is broken, since the later ones rely on it."""
    for rule in rules:
        if problems := list(rule(graph, context)):
            raise VerificationError(
                f"The pass {after} breaks a rule of the {context.phase} step graph, that "
                f"{rule.__name__.replace('_', ' ')}: {'; '.join(problems[:3])}. Set "
                "SHARDPASS_DUMP to a folder to see the graph after each pass."
            )
