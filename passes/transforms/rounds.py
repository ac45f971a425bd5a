"""Bounds what a layer's experts hold, however unevenly the router spreads the tokens.

The graph itself computes only a first round of rows, which is little more than an even share. Each
`combine` gets a copy of the nodes that made its rows, and runs that on the rows that were left, a
round at a time. Those rounds save nothing, so in backward the copy includes their forward.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import fx

from shardpass.passes.compat import is_same_size
from shardpass.passes.ir.aliasing import memory_roots, remove_dead_nodes, writers_of, written_by
from shardpass.passes.ir.experts import Rounds, combine, count_tokens, dispatch, is_exchange
from shardpass.passes.ir.graphs import maker_of, nodes_from, reachable, subgraph
from shardpass.passes.ir.partition import if_used
from shardpass.passes.ir.sizes import example, is_number, tensors_of


def route_in_rounds(joint: fx.Graph) -> None:
    """On a trace that still has its forward and its backward in one graph."""
    for counting in joint.find_nodes(op="call_function", target=count_tokens):
        counting.args = (*counting.args, True)
    in_backward = reachable((n for n in joint.nodes if "tangent" in n.meta), lambda n: n.users)
    for node in joint.find_nodes(op="call_function", target=combine):
        if node not in in_backward:
            _add_rounds(node, [])
    for node in joint.find_nodes(op="call_function", target=dispatch):
        if node in in_backward:
            _add_rounds(*_end_of_backward(node))


def _end_of_backward(arrival: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """The combine that takes the rows' gradients back, and the gradients that sum over rows."""
    route, order = arrival.all_input_nodes[:2]
    count = example(order).shape[0]
    roots, with_rows = memory_roots(arrival.graph), {arrival}
    last, sums = arrival, list[fx.Node]()
    for node in nodes_from(arrival.next, arrival.graph.output_node().prev):
        sources = node.all_input_nodes
        if is_number(node) or with_rows.isdisjoint([*sources, *map(roots.get, sources)]):
            continue
        if is_exchange(node):
            return node, sums
        last = node
        if any(is_same_size(size, count) for t in tensors_of(node) for size in t.shape[:1]):
            with_rows.update([node, *map(roots.__getitem__, written_by(node))])
        elif tensors_of(node):
            sums.append(node)
    # The rows themselves need no gradient.
    with arrival.graph.inserting_after(last):
        node = arrival.graph.call_function(combine, (route, order, maker_of(route).args[2]))
    node.meta = {**arrival.meta, "val": ()}
    return node, sums


def _add_rounds(exchange: fx.Node, sums: list[fx.Node]) -> None:
    graph, rows = exchange.graph, _nodes(exchange.args[3:])
    nodes, given = _makers([*rows, *sums], exchange)
    # One that goes into another is only its start, such as the zeros that a lookup adds to.
    sums = [each for each in sums if each.users.keys().isdisjoint(nodes)]
    counted: dict[int, list[fx.Node]] = defaultdict(list)
    arrived, constants = list[fx.Node](), list[fx.Node]()
    for node in given:
        maker = maker_of(node)
        if maker.target is count_tokens:
            counted[_index(node)].append(node)
        else:
            (arrived if maker.target is dispatch else constants).append(node)
    inputs = [counted[1], counted[2], counted[3], *([node] for node in (*arrived, *constants))]
    body = _body(subgraph(nodes, (*rows, *sums), given), given, inputs)
    sent = [_nodes(maker_of(node).args[2:])[_index(node)] for node in arrived]
    offsets = example(maker_of(exchange.all_input_nodes[0]))[2]
    exchange.meta["rounds"] = Rounds(body, offsets.dtype, len(rows), len(sums), len(sent))
    exchange.meta["val"] = (*example(exchange), *map(example, sums))
    later = reachable(sums, lambda node: (user for user in node.users if user < exchange))
    for node in sorted(later.difference(sums), reverse=True):
        exchange.append(node)
    for at, total in enumerate(sums):
        with graph.inserting_after(exchange):
            picked = graph.call_function(operator.getitem, (exchange, len(rows) + at))
        picked.meta = dict(total.meta)
        total.replace_all_uses_with(picked)
    exchange.args = (*exchange.args, *sums, *sent, *constants)
    for picked in list(exchange.users):  # they are part of its region
        exchange.append(picked)


def _makers(outputs: Sequence[fx.Node], end: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that make these from weights and from what has arrived, and what those read."""
    roots = memory_roots(end.graph)
    writers = writers_of(end.graph.nodes, roots)
    found, given = set(), set()
    pending = [(node, end if node in end.all_input_nodes else node) for node in outputs]
    while pending:
        node, reader = pending.pop()
        if node.op != "call_function" or _is_exchanged(node) or _is_own_size(node):
            given.add(node)
            continue
        earlier = (each for each in writers.get(roots[node], ()) if each < reader)
        pending += [(each, each) for each in earlier if each not in found]
        if node not in found:
            found.add(node)
            pending += [(source, node) for source in node.all_input_nodes]
    return sorted(found), sorted(given)


def _is_exchanged(node: fx.Node) -> bool:
    return node.target is operator.getitem and is_exchange(maker_of(node))


def _is_own_size(node: fx.Node) -> bool:
    """Whether it is a number that does not depend on the rows that arrive."""
    return is_number(node) and example(node).node.hint is not None


def _body(body: fx.Graph, given: list[fx.Node], groups: list[list[fx.Node]]) -> fx.GraphModule:
    """With one placeholder for each group. A checkpoint counts the same tokens twice."""
    old = dict(zip(given, body.find_nodes(op="placeholder"), strict=True))
    with body.inserting_before(next(iter(body.nodes))):
        new = [body.placeholder(f"given_{at}") for at in range(len(groups))]
    for placeholder, group in zip(new, groups, strict=True):
        for node in group:
            placeholder.meta["val"] = example(node)
            old[node].replace_all_uses_with(placeholder)
            body.erase_node(old[node])
    for mark in body.find_nodes(op="call_function", target=if_used):
        mark.replace_all_uses_with(mark.all_input_nodes[0])  # an unused result sends zeros
        body.erase_node(mark)
    remove_dead_nodes(body)
    return fx.GraphModule({}, body)


def _nodes(args: Any) -> list[fx.Node]:
    return list(args)


def _index(picked: fx.Node) -> int:
    index: Any = picked.args[1]
    return index
