"""The rules that a graph must obey. Each yields what it finds wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from torch import fx

from .errors import VerificationError
from .ir import ops
from .ir.aliasing import memory_roots, readers
from .ir.plan import Context
from .transforms.gather import weights_read
from .transforms.hybrid import HybridPlan
from .transforms.reduce import returned_gradients

Rule = Callable[[fx.Graph, Context], Iterator[str]]


def values_precede_uses(graph: fx.Graph, context: Context) -> Iterator[str]:
    seen: set[fx.Node] = set()
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if source not in seen:
                yield f"{node} uses {source} before it exists"
        seen.add(node)


def weights_come_from_gathers(graph: fx.Graph, context: Context) -> Iterator[str]:
    for name in weights_read(graph):
        yield f"{name} is read without a gather"
    for unit, count in Counter(map(ops.unit_of, ops.find(graph, *ops.GATHERS))).items():
        if count > 1:
            yield f"unit {unit!r} is gathered {count} times"
    for handle in ops.find(graph, *ops.GATHERS):
        read = {w.args[1] for done in ops.users(handle, ops.wait) for w in done.users if w.users}
        for index, name in enumerate(ops.names_of(handle)):
            if index not in read:
                yield f"{handle} gathers {name}, which nothing reads"


def collectives_carry_their_own_weights(graph: fx.Graph, context: Context) -> Iterator[str]:
    plan = context.plan
    for handle in ops.find(graph, *ops.STARTS):
        unit = plan.by_name[ops.unit_of(handle)]
        for name in ops.names_of(handle):
            if plan.owner[name] is not unit:
                yield f"{handle} carries {name}, which travels in {plan.owner[name].name!r}"
        for member in plan.buckets.get(unit.name, ()):
            if member.options.for_travel != unit.options:
                yield f"{handle} carries unit {member.name!r} under options that are not its own"


def handles_are_waited_on(graph: fx.Graph, context: Context) -> Iterator[str]:
    for handle in ops.find(graph, *ops.STARTS):
        allowed = ops.WAITS if handle.target is ops.reduce_scatter else (ops.wait,)
        if (count := len(ops.users(handle, *allowed))) != 1:
            yield f"{handle} is waited on {count} times"


def uses_lie_between_wait_and_free(graph: fx.Graph, context: Context) -> Iterator[str]:
    position = {node: index for index, node in enumerate(graph.nodes)}
    for handle in ops.find(graph, *ops.GATHERS):
        releases = ops.users(handle, *ops.RELEASES)
        if len(releases) != 1:
            yield f"{handle} is freed {len(releases)} times"
            continue
        for whole in (whole for done in ops.users(handle, ops.wait) for whole in done.users):
            for user in readers(whole):
                if position[user] > position[releases[0]]:
                    yield f"{user} uses {whole}, or a view of it, after {releases[0]}"


def gradients_are_reduced_once(graph: fx.Graph, context: Context) -> Iterator[str]:
    for name in returned_gradients(graph):
        yield f"the gradient of {name} leaves the graph whole"
    handles = ops.find(graph, ops.reduce_scatter)
    counts = Counter(name for handle in handles for name in ops.names_of(handle))
    expected = graph.output_node().meta.get("reduced", frozenset())
    for name in sorted({*counts, *expected}):
        if name not in expected:
            yield f"{name} is reduced, but has no gradient"
        elif counts[name] != 1:
            yield f"the gradient of {name} is reduced {counts[name]} times"
    yield from _replicas_are_averaged_once(graph, context)


def _replicas_are_averaged_once(graph: fx.Graph, context: Context) -> Iterator[str]:
    expected = int(isinstance(context.plan, HybridPlan))
    position = {node: index for index, node in enumerate(graph.nodes)}
    all_reduces = ops.find(graph, *ops.ALL_REDUCES)
    for handle in ops.find(graph, ops.reduce_scatter):
        found = [node for node in all_reduces if ops.names_of(node) == ops.names_of(handle)]
        if len(found) != expected:
            yield f"{handle} is followed by {len(found)} all-reduces instead of {expected}"
        elif found and any(position[user] > position[found[0]] for user in handle.users):
            yield f"{found[0]} starts before {handle} is waited on"


def collectives_in_flight_are_bounded(graph: fx.Graph, context: Context) -> Iterator[str]:
    ahead = max((unit.prefetch for unit in context.plan.units), default=0)
    # Where units differ in `prefetch`, one that starts late joins those already under way.
    limits = {ops.all_gather: ahead + 1, ops.reduce_scatter: 1}
    in_flight: Counter[object] = Counter()
    for node in ops.find(graph, *ops.STARTS, ops.wait):
        kind = ops.start_of(node).target
        in_flight[kind] += -1 if node.target is ops.wait else 1
        if node.target in limits and in_flight[kind] > limits[node.target]:
            yield f"{node} puts {in_flight[kind]} collectives of its kind in flight"


def verify(graph: fx.Graph, context: Context, rules: list[Rule], after: str) -> None:
    _refuse([problem for rule in rules for problem in rule(graph, context)], f"after {after}")


def verify_pair(forward: fx.Graph, backward: fx.Graph) -> None:
    """Check what crosses from forward to backward: no whole weight, and only leases that exist."""
    roots = memory_roots(forward)
    problems = [
        f"{value} carries the whole of {roots[value].meta['weight']} out of forward"
        for value in forward.output_node().all_input_nodes
        if "weight" in roots[value].meta
    ]
    kept = {name for node in ops.find(forward, ops.keep) for name in ops.names_of(node)}
    problems += [
        f"backward reclaims {name}, which forward does not keep"
        for node in ops.find(backward, ops.reclaim)
        for name in ops.names_of(node)
        if name not in kept
    ]
    _refuse(problems, "between forward and backward")


def _refuse(problems: list[str], where: str) -> None:
    if problems:
        raise VerificationError(
            f"The graph is invalid {where}: {'; '.join(problems[:5])}. This is a fault in a "
            "shardpass pass. Set SHARDPASS_DUMP to a folder to see the graph after each pass."
        )
