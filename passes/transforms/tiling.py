"""Replaces nodes that treat an axis index by index with one node that runs them in tiles."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import box_inputs, plain_size
from shardpass.passes.ir.aliasing import has_effect, memory_roots, written_by
from shardpass.passes.ir.graphs import inputs_of, nodes_from, subgraph
from shardpass.passes.ir.sizes import example, is_contiguous, order_of
from shardpass.passes.ir.tiles import Result, Tiling, looping

from .editing import SizeNodes
from .following import NotSeparable, Place, Step, follow
from .tile_body import Body

aten = torch.ops.aten
SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)
#: A dimension, the length of an axis in it, and its entries for each index of that axis.
Choice = tuple[int, Any, Any]


def run_in_tiles(
    graph: fx.Graph,
    nodes: Collection[fx.Node],
    tiling: Tiling,
    start: fx.Node,
    choices: Iterable[Choice],
    only: fx.Node | None = None,
) -> None:
    """Along the first of some axes of `start` that all of `nodes` treat index by index.

    `only` is a mask of the axis. All results must be zero for its other indices, which are skipped.
    """
    ordered = [node for node in graph.nodes if node in nodes and node.target not in SIZES]
    before = SizeNodes(ordered[0].prev).of
    for size in [user for node in ordered for user in node.users if user.target in SIZES]:
        size.replace_all_uses_with(before(example(size)))
        graph.erase_node(size)
    later = _dependants_between(graph, ordered)
    length, steps = _first_separable(set(ordered), start, choices)
    places = (p for step in steps.values() for p in (*step.operands, *step.results) if p)
    if only and any(place != Place(place.dim, plain_size(length)) for place in places):
        raise NotSeparable("a value has other rows than the mask")
    body = Body(ordered, steps, before)
    leaving = [n for n in ordered if any(user not in nodes for user in n.users)]
    roots = set(map(memory_roots(graph).__getitem__, leaving))
    if len(roots) < len(leaving) or not roots <= set(ordered):
        raise NotSeparable("a result shares memory with another value, and would get its own")
    results = [_result(example(node), not body.place_of(node)) for node in leaving]
    shapes = [list(map(before, example(node).shape)) for node in leaving]
    for index, node in enumerate(leaving):
        body.hand_back(index, node)
    body.graph.output(None)
    box_inputs(body.graph)
    target = looping(fx.GraphModule({}, body.graph).forward, results, tiling)
    arguments = before(length), shapes, *body.inputs

    for node in ordered:
        node.meta["is_sum"] = isinstance(example(node), Tensor) and not body.place_of(node)
    with graph.inserting_before(ordered[-1].next):
        last = call = graph.call_function(target, arguments, {"only": only} if only else {})
        call.meta.update(val=tuple(map(example, leaving)), inner=_inner(ordered))
        call.meta.update(tiles=tiling, length=length, module=start.meta.get("module", ""))
        for index, node in enumerate(leaving):
            last = graph.call_function(operator.getitem, (call, index))
            last.meta.update(val=example(node), module=node.meta.get("module", ""))
            node.replace_all_uses_with(last, lambda user: user not in nodes)
    for node in reversed(later):
        last.append(node)
    for node in reversed(ordered):
        graph.erase_node(node)


def _first_separable(
    nodes: set[fx.Node], start: fx.Node, choices: Iterable[Choice]
) -> tuple[Any, Mapping[fx.Node, Step]]:
    for dim, length, inner in choices:
        # An exception that was kept would keep the frames of the running call, and their tensors.
        with suppress(NotSeparable):
            place = Place(dim, plain_size(length), inner=plain_size(inner))
            return length, follow(nodes, start, place)
    raise NotSeparable("the nodes mix every axis")


def _result(value: Any, is_sum: bool) -> Result:
    """Later nodes take views of it, so it keeps its strides."""
    if isinstance(value, Tensor) and not (is_sum and value.dtype == torch.bool):
        order = order_of(value)
        if is_contiguous(value, order):
            return Result(value.dtype, value.device, order, is_sum)
    raise NotSeparable("a result is not dense")


def _dependants_between(graph: fx.Graph, ordered: list[fx.Node]) -> list[fx.Node]:
    """The other nodes that have to move behind the last, since they use what tiles make."""
    inside, later, roots = set(ordered), dict[fx.Node, None](), memory_roots(graph)
    own = {roots[each] for each in ordered if roots[each] in inside}
    # The memory that has been read so far, by tiles and by the nodes that move.
    read, read_later = set[fx.Node](), set[fx.Node]()
    for node in nodes_from(ordered[0], ordered[-1]):
        sources, written = node.all_input_nodes, {roots[each] for each in written_by(node)}
        if node in inside:
            if not later.keys().isdisjoint(sources) or written - own:
                raise NotSeparable(f"{node} needs all rows first, or writes to an input")
            if written & read_later:
                raise NotSeparable(f"{node} changes what another node has yet to read")
            read.update(roots[source] for source in sources)
        elif any(source in inside or source in later for source in sources):
            if has_effect(node):
                raise NotSeparable(f"{node} cannot move")
            later[node] = None
            read_later.update(roots[source] for source in sources)
        elif written & read or written & read_later:
            raise NotSeparable(f"{node} changes an input")
    return list(later)


def _inner(nodes: list[fx.Node]) -> list[fx.Node]:
    graph = subgraph(nodes, None, inputs_of(nodes))
    return [node for node in graph.nodes if node.op not in ("placeholder", "output")]
