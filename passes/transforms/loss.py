"""Run a wide projection and its loss a few rows at a time, with no matmul repeated.

Backward is linear in the gradient that it gets. So forward runs the loss's backward too, tile by
tile and for a gradient of one, and backward only scales what that gave. The operators are those
that autograd traced, so a `detach` or an ignored label means what it meant.

If the loss does use the logits, backward runs as traced, on values that it makes again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.ir.aliasing import (
    aliased_input,
    is_random,
    memory_roots,
    named_arguments,
    remove_dead_nodes,
    writers_of,
    written_by,
)
from shardpass.passes.ir.graphs import (
    ancestors,
    copy_of,
    inputs_of,
    reachable,
    returned_by,
    subgraph,
)
from shardpass.passes.ir.partition import GraphPair, weights_and_their_copies
from shardpass.passes.ir.positions import trade
from shardpass.passes.ir.region import Operators, RegionContext
from shardpass.passes.ir.sizes import as_traced, example, is_number, traced_bytes

from .editing import SizeNodes, emit
from .following import NotSeparable
from .prune import prune_backward
from .repeat import Lineage, repeat_in_backward
from .stretches import MATMULS, tile_rows, wide_around, widens

aten = torch.ops.aten
TILES = 16
_NONE, _MEAN, _SUM = range(3)
#: Takes the nodes that are to run in tiles, and those that forward had of them.
Tiler = Callable[[set[fx.Node], Collection[fx.Node]], None]


def chunk_loss(graphs: GraphPair, context: RegionContext) -> None:
    if context.chunking is not None:
        chunk_with(lambda nodes, _: tile_rows(nodes, TILES), graphs, context)


def chunk_with(tile: Tiler, graphs: GraphPair, context: RegionContext) -> None:
    if graphs.backward is None:
        return
    for index, node in reversed(list(enumerate(graphs.forward.nodes))):
        # In float16, gradients for a loss scale of one would underflow.
        if widens(node) and example(node).dtype != torch.float16 and _rows_from(node):
            trial = graphs.copy()
            try:
                tile(*_chunk(trial, list(trial.forward.nodes)[index], context))
            except NotSeparable:
                continue
            graphs.forward, graphs.backward = trial.forward, trial.backward
            return


def defer_wide_results(joint: fx.Graph, unused: Collection[int], operators: Operators) -> None:
    """In a joint trace: have logits beside a loss be made only when they are read."""
    output, (results, gradients) = joint.output_node(), returned_by(joint)
    results, end = list(results), next((n for n in joint.nodes if "tangent" in n.meta), output)
    for at in unused:
        matmuls = [node for node in ancestors([results[at]]) if node.target in MATMULS]
        if matmuls and widens(head := max(matmuls)):
            with_rows = _with_rows(_rows_from(head))
            if results[at] in with_rows:
                lazy = _deferred(results[at], results, with_rows, 0, operators, end)
                results[at] = lazy or results[at]
    output.args = ((results, gradients),)


def _rows_from(matmul: fx.Node) -> list[fx.Node]:
    """What follows from a matmul until only scalars are left. Empty if another matmul does."""
    found, node = {matmul: None}, matmul
    while (node := node.next).op != "output" and "tangent" not in node.meta:
        if node.target is trade:
            continue
        if any(s in found and getattr(example(s), "ndim", 1) for s in node.all_input_nodes):
            if node.target in MATMULS:
                return []
            if not is_number(node):
                found[node] = None
    return list(found)


def _with_rows(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return {node for node in nodes if getattr(example(node), "ndim", 0)}


def _chunk(
    graphs: GraphPair, matmul: fx.Node, context: RegionContext
) -> tuple[set[fx.Node], list[fx.Node]]:
    forward, backward, chunking = graphs.forward, graphs.backward, context.chunking
    assert backward is not None and chunking is not None
    for node in _rows_from(matmul):
        if node.target is aten.nll_loss_forward.default:
            count_labels_first(node)
    of_forward = _rows_from(matmul)
    with_rows = _with_rows(of_forward)
    scale, moved, ends = _loss_backward(graphs, matmul, with_rows, context)
    copies = _run_in_forward(graphs, scale, moved)
    operators = [copies[node] for node in moved if node.op != "placeholder"]
    section = _row_wise(operators, with_rows, matmul).union(of_forward)
    if not {copies[end] for end in ends} <= section:
        raise NotSeparable("a gradient does not come from the rows")

    saved = [_save(graphs, copies[end]) for end in ends]
    repeated = repeat_in_backward(graphs, Lineage(forward), lambda node: node in with_rows or None)
    if context.absent >= chunking.expected_absent:
        for end, placeholder in zip(ends, saved, strict=True):
            end.replace_all_uses_with(_scaled(placeholder, scale, end))
        wide = (node for node in moved if copies[node] in section)
        remove_dead_nodes(backward, harmless={*repeated, *wide})
    if (limit := chunking.defers_above) is not None:
        for result in with_rows.intersection(graphs.results):
            end = forward.output_node()
            if lazy := _deferred(result, graphs.results, with_rows, limit, context.operators, end):
                end.replace_input_with(result, lazy)
    remove_dead_nodes(forward)
    return section.intersection(forward.nodes), of_forward


def _scaled(gradient: fx.Node, scale: fx.Node, place: fx.Node) -> fx.Node:
    """Zeros stay zeros: a batch without labels has no gradient, even if its scale is 1 / 0."""
    graph = place.graph
    with graph.inserting_before(place):
        size = emit(graph, aten.linalg_vector_norm.default, gradient, 1)
        is_zero = emit(graph, aten.eq.Scalar, size, 0)
        factor = emit(graph, aten.masked_fill.Scalar, scale, is_zero, 0)
        scaled = emit(graph, aten.mul.Tensor, gradient, factor)
    for node in (size, is_zero, factor, scaled):
        node.meta["module"] = place.meta.get("module", "")
    return scaled


def count_labels_first(node: fx.Node) -> None:
    """The mean's divisor depends on the labels alone, and each tile's backward needs it."""
    graph, given = node.graph, named_arguments(node.target, node.args, node.kwargs)
    scores, labels, weight, reduction, ignored = given.values()
    with graph.inserting_before(node):
        classes = emit(graph, aten._to_copy.default, labels, dtype=torch.int64)  # maybe of bytes
        counted = emit(graph, aten.ne.Scalar, classes, ignored)
        if weight is not None:
            classes = emit(graph, aten.mul.Tensor, classes, counted)
            weights = emit(graph, aten.index_select.default, weight, 0, classes)
            counted = emit(graph, aten.mul.Tensor, weights, counted)
        count = emit(graph, aten.sum.default, counted)
        count = emit(graph, aten._to_copy.default, count, dtype=example(scores).dtype)
        args = scores, labels, weight, _NONE if reduction == _NONE else _SUM, ignored
        loss = graph.call_function(aten.nll_loss.default, args)
        loss.meta.update(node.meta, val=example(node)[0])
        loss = emit(graph, aten.div.Tensor, loss, count) if reduction == _MEAN else loss
    for part in list(node.users):
        part.replace_all_uses_with((loss, count)[part.args[1]])  # type: ignore[index]
        graph.erase_node(part)
    graph.erase_node(node)


def _loss_backward(
    graphs: GraphPair, matmul: fx.Node, with_rows: set[fx.Node], context: RegionContext
) -> tuple[fx.Node, list[fx.Node], list[fx.Node]]:
    """Of backward: the scalar that all else is linear in, what it leads to, and where that ends.

    Each of the second has in `meta["operands"]` its arguments if only the loss gets a gradient.
    """
    assert graphs.backward is not None and context.chunking is not None
    for node in graphs.backward.nodes:
        node.meta["original"] = node
    pruned = GraphPair(graphs.forward, copy_of(graphs.backward))
    likely = context._replace(absent=context.chunking.expected_absent, unwanted=frozenset())
    prune_backward(pruned, likely)
    assert pruned.backward is not None
    nodes, values = list(pruned.backward.nodes), graphs.saved
    saved = {node: values[node.meta["saved"]] for node in nodes if "saved" in node.meta}
    readers = (user for node, value in saved.items() if value in with_rows for user in node.users)
    wide = {n for reader in readers for n in wide_around(reader, matmul) if _is_wider(n, matmul)}
    feeding = ancestors(wide)
    ends = [n for n in nodes if n not in feeding and not wide.isdisjoint(n.all_input_nodes)]
    tangents = {node for node in ancestors(ends) if "tangent" in node.meta}
    # Tiles cannot wait for their own sum, and a custom Function's backward need not be linear.
    sums = reachable([matmul], lambda n: filterfalse(is_number, n.users)) - with_rows
    barred = tangents | {n for n in nodes if n.meta.get("is_custom")}
    barred |= {node for node, value in saved.items() if value in sums}
    # The earliest, so that tiles divide by a count of labels where eager code does.
    scalars = (n for n in nodes if getattr(example(n), "ndim", 1) == 0 and n in feeding)
    scale = next((n for n in scalars if barred.isdisjoint(ancestors(ends, but=n))), None)
    if scale is None or not tangents or ends[-1].op == "output":
        raise NotSeparable("the gradients do not come from one scalar")
    needed = ancestors(ends, but=scale)
    written = {w for n in nodes if n not in needed for w in written_by(n)}
    if needed & (written - set(ends)):
        raise NotSeparable("other code writes to what the gradients are made of")
    for node in needed:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _original)
        _original(node).meta["operands"] = node.target, args, kwargs
    return _original(scale), list(map(_original, sorted(needed))), list(map(_original, ends))


def _original(node: fx.Node) -> fx.Node:
    return node.meta["original"]


def _is_wider(node: fx.Node, matmul: fx.Node) -> bool:
    value, width = example(node), as_traced(example(matmul.args[-2]).shape[1])
    is_tensor = isinstance(value, Tensor) and value.ndim > 1
    return is_tensor and (as_traced(value.shape[-1]) > width or node.target is aten.t.default)


def _run_in_forward(
    graphs: GraphPair, scale: fx.Node, moved: list[fx.Node]
) -> dict[fx.Node, fx.Node]:
    forward, saved, like = graphs.forward, graphs.saved, example(scale)
    inputs = {node.meta["input"]: node for node in forward.find_nodes(op="placeholder")}
    with forward.inserting_before(forward.output_node()):
        one = forward.call_function(
            aten.ones.default, ([],), {"dtype": like.dtype, "device": like.device}
        )
        one.meta["val"], copies = like, {scale: one}
        for node in moved:
            if node.op == "placeholder":
                is_saved = "saved" in node.meta
                copies[node] = saved[node.meta["saved"]] if is_saved else inputs[node.meta["input"]]
            else:
                target, *operands = node.meta["operands"]
                args, kwargs = fx.map_arg(operands, copies.__getitem__)
                copies[node] = forward.create_node(node.op, target, args, kwargs)
                copies[node].meta = {k: node.meta[k] for k in ("val", "module") if k in node.meta}
    return copies


def _row_wise(copies: list[fx.Node], with_rows: set[fx.Node], matmul: fx.Node) -> set[fx.Node]:
    """`with_rows`, the copies that are wide and take memory, and those that follow from either."""
    rows, roots = as_traced(example(matmul).shape[0]), memory_roots(matmul.graph)
    of_weights, found = weights_and_their_copies(roots.keys(), roots), set(with_rows)
    for node in copies:
        if node.op == "call_function" and isinstance(example(node), Tensor):
            count = math.prod(map(as_traced, example(node).shape[:-1]))
            is_wide = _is_wider(node, matmul) and rows // 2 <= count <= rows
            is_source = is_wide and node not in of_weights and not aliased_input(node)
            if is_source or not found.isdisjoint(node.all_input_nodes):
                found.add(node)
    return found


def _save(graphs: GraphPair, value: fx.Node) -> fx.Node:
    """Backward's placeholder for one more saved value."""
    assert graphs.backward is not None
    index, output = len(graphs.saved), graphs.forward.output_node()
    output.args = ((*graphs.results, *graphs.saved, value),)
    with graphs.backward.inserting_before():
        placeholder = graphs.backward.placeholder(f"unscaled_{index}")
    placeholder.meta.update(val=example(value), saved=index)
    return placeholder


def _deferred(
    result: fx.Node,
    results: Iterable[Any],
    with_rows: set[fx.Node],
    limit: int,
    operators: Operators,
    end: fx.Node,
) -> fx.Node | None:
    """For a large result: a node before `end` with copies of what it takes to make it when read."""
    forward, value = result.graph, example(result)
    steps = sorted(with_rows & ancestors([result]))
    inputs = inputs_of(steps)
    held = sum(map(traced_bytes, inputs))
    may_grow = not all(isinstance(size, int) for size in value.shape)
    is_large = may_grow or traced_bytes(result) > max(limit, 2 * held)
    roots = memory_roots(forward)
    changed = writers_of((node for node in forward.nodes if node not in steps), roots)
    others = (each for each in results if isinstance(each, fx.Node) and each is not result)
    if not is_large or changed.keys() & steps or roots[result] in map(roots.get, others):
        return None
    if any(map(is_random, steps)):  # which would draw other numbers than the loss saw
        return None
    graph = subgraph(steps, steps[-1], inputs)
    for node in graph.nodes:
        has_vector = node.target is aten.addmm.default and example(node.args[0]).ndim == 1
        if (node.target is aten.mm.default or has_vector) and not node.kwargs:
            node.target = operators.lazy_matmul
    sizes = SizeNodes(steps[0].prev)
    layout = [list(map(sizes.of, part)) for part in (value.shape, value.stride())]
    target = _deferring(fx.GraphModule({}, graph).forward, value, operators)
    with forward.inserting_before(end):
        node = forward.call_function(target, (*layout, *inputs))
    tensors = [each for each in map(example, inputs) if isinstance(each, Tensor)]
    node.meta.update(val=tuple(map(torch.empty_like, tensors)), inner=[], is_deferred=True)
    return node


def _deferring(
    make: Callable[..., Tensor], like: Tensor, operators: Operators
) -> Callable[..., Tensor]:
    def when_read(shape: list[int], strides: list[int], *inputs: Any) -> Tensor:
        return operators.defer(make, inputs, shape, strides, like.dtype, like.device)

    return when_read
