"""Keep attention from holding tensors of queries by keys, which are called squares here.

Those are a fused kernel's mask, or the scores of attention that a model writes out. One pass has
backward make them again, before `recompute`. The other runs what is left in tiles of queries.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from contextlib import suppress

import networkx as nx
import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size
from shardpass.passes.ir.aliasing import aliased_input, is_random, remove_dead_nodes
from shardpass.passes.ir.attention import attention, attention_backward
from shardpass.passes.ir.axes import RESHAPES, Application
from shardpass.passes.ir.graphs import maker_of, reachable
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import Sizes, as_traced, example, tensors_of
from shardpass.passes.ir.tiles import Tiling

from .editing import remake_inputs
from .following import NotSeparable
from .repeat import Lineage, can_repeat, repeat_in_backward
from .tiling import run_in_tiles

aten = torch.ops.aten
#: With fewer queries or keys, a square is no larger than the block's other activations.
SHORTEST = 512
_TILING = Tiling(16, longest=512)
_MATMULS = (aten.bmm.default, aten.baddbmm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
# A GPU's kernels take a mask whose rows are padded to a multiple of this.
_ALIGNMENT = 16


def remake_attention_scores(graphs: GraphPair, context: RegionContext) -> None:
    if not (context.remakes_scores and graphs.backward):
        return
    if not (shared := _squares(graphs.forward)):
        return
    _give_each_reader_its_mask(graphs.forward)
    squares = shared.intersection(graphs.forward.nodes) | _squares(graphs.forward)
    lineage = Lineage(graphs.forward)
    returned = {lineage.origin[each] for each in graphs.results if isinstance(each, fx.Node)}
    groups = {
        node: number
        for number, nodes in enumerate(_connected(_unchanged(squares, lineage)))
        if returned.isdisjoint(nodes)
        for node in nodes
    }
    repeat_in_backward(graphs, lineage, groups.get)


def tile_attention(graphs: GraphPair, context: RegionContext) -> None:
    if not (context.tiles_attention and any(map(_squares, graphs))):
        return
    for graph in graphs:
        _give_each_reader_its_mask(graph)
    trial = graphs.copy()
    with suppress(NotSeparable):
        if trial.backward:
            # Forward must be the same whichever results get a gradient, so no other value goes.
            read = {n for k in trial.backward.nodes if _mask_of(k) for n in k.all_input_nodes}
            _tile_all(trial.backward)
            remove_dead_nodes(trial.backward)
            _stop_saving(trial, {node for node in read if not node.users})
        _tile_all(trial.forward)
        graphs.forward, graphs.backward = trial.forward, trial.backward


def tile_squares_around(start: fx.Node) -> None:
    """Run the squares that are joined to `start`, and what reads them, in tiles of their rows."""
    _tile(_joined(start), start)


def largest_square(forward: fx.Graph, sizes: Sizes) -> int:
    """In bytes."""
    squares = map(example, _starts(forward))
    return max((sizes.numel(each) * each.itemsize for each in squares), default=0)


def _mask_of(node: fx.Node) -> fx.Node | None:
    """For a fused kernel or its backward. Tiles would draw other numbers for dropout."""
    if not str(node.target).startswith("aten._scaled_dot_product"):
        return None
    given = Application.of(node).given
    is_plain = not (given.get("dropout_p") or given.get("is_causal"))
    return given.get("attn_mask", given.get("attn_bias")) if is_plain else None


def _starts(graph: fx.Graph) -> list[fx.Node]:
    found = []
    for node in graph.nodes:
        start = node if node.target in _SOFTMAXES else _mask_of(node)
        shape = example(start).shape if start else ()
        if start and len(shape) > 2 and min(map(as_traced, shape[-2:])) >= SHORTEST:
            is_attention = start is not node or any(n.target in _MATMULS for n in _joined(node))
            if is_attention:
                found.append(start)
    return found


def _squares(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for start in _starts(graph):
        if start not in found:
            found |= _joined(start)
    return found


def _joined(start: fx.Node) -> set[fx.Node]:
    queries, keys = map(as_traced, example(start).shape[-2:])

    def is_square(node: fx.Node) -> bool:
        maker = maker_of(node)
        is_dropout = maker.target is aten.native_dropout.default  # whose two results are squares
        value = example(maker)[0] if is_dropout else example(maker)
        if node.op != "call_function" or not isinstance(value, Tensor) or value.ndim < 2:
            return False
        sizes = [as_traced(size) for size in value.shape[-2:]]
        return any(n == queries and 0 <= m - keys <= _ALIGNMENT for n, m in (sizes, sizes[::-1]))

    def joined(node: fx.Node) -> Iterable[fx.Node]:
        sources = [] if node.target in _MATMULS else node.all_input_nodes
        return filter(is_square, (*node.users, *sources))

    return reachable(filter(is_square, [start]), joined)


def _connected(nodes: Collection[fx.Node]) -> list[set[fx.Node]]:
    edges: nx.Graph = nx.Graph()
    for node in sorted(nodes):
        edges.add_node(node)
        edges.add_edges_from((node, each) for each in node.all_input_nodes if each in nodes)
    return list(nx.connected_components(edges))


def _unchanged(squares: set[fx.Node], lineage: Lineage) -> set[fx.Node]:
    """Those that give the same values when they run again, at any later time."""
    found = set(filter(can_repeat, squares))

    def is_steady(source: fx.Node, reader: fx.Node) -> bool:
        origin = lineage.origin[source]
        writers = lineage.writers.get(origin, ())
        if origin in found:
            return found.issuperset(writers)
        if lineage.may_change(source) and source in squares:
            return False  # a table of masks, which would have to be copied
        is_own = origin.op == "call_function"
        return all(is_own and writer < reader for writer in writers)

    while stale := {n for n in found if not all(is_steady(s, n) for s in (n, *n.all_input_nodes))}:
        found -= stale
    return found


def _give_each_reader_its_mask(graph: fx.Graph) -> None:
    """Layers share a mask, which would have to live from the first of them to the last."""
    if not (squares := _squares(graph)):
        return
    lineage, masks = Lineage(graph), dict[fx.Node, None]()
    for node in sorted(_unchanged(squares, lineage)):
        is_pure = not (is_random(node) or lineage.writers.get(lineage.origin[node]))
        sources = squares.intersection(node.all_input_nodes)
        if is_pure and node.target not in _MATMULS and masks.keys() >= sources:
            masks[node] = None
    for reader in [n for n in graph.nodes if n not in masks and n.op != "output"]:
        remake_inputs(reader, masks.__contains__, module=reader.meta.get("module", ""))
    remove_dead_nodes(graph)


def _tile_all(graph: fx.Graph) -> None:
    for start in reversed(_starts(graph)):  # a kernel's backward frees its recompute's statistics
        if start.target in _SOFTMAXES:
            squares = _joined(start) if start.users else set()  # or earlier tiles have it
            if squares and not any(map(is_random, squares)):
                with suppress(NotSeparable):
                    _tile(squares, start)
        for kernel in [user for user in start.users if _mask_of(user) is start]:
            squares = _joined(start) if len(start.users) == 1 else set()
            _call_by_queries(kernel)
            _tile(squares, kernel)


def _tile(squares: set[fx.Node], start: fx.Node) -> None:
    """What has no rule, such as a table's lookup, is made whole, and the tiles take its pieces."""
    nodes = {start, *squares, *(user for node in squares for user in node.users)}
    nodes = {n for n in nodes if n.op == "call_function" and _has_a_rule(n)}
    for node in sorted(nodes):  # a view of something whole is no work for a tile
        if (base := aliased_input(node)) and base not in nodes:
            nodes.remove(node)
    nodes |= {user for node in nodes for user in node.users if user.target is operator.getitem}
    shape = tensors_of(start)[0].shape
    nodes = next(each for each in _connected(nodes | {start}) if start in each)
    run_in_tiles(start.graph, nodes, _TILING, start, [(len(shape) - 2, shape[-2], 1)])


def _has_a_rule(node: fx.Node) -> bool:
    call = Application.of(node)
    return call.name in RESHAPES or bool(call.axes())


def _call_by_queries(kernel: fx.Node) -> None:
    """Each device's kernels lay out their statistics in another way, so tiles keep none."""
    graph, given, mask = kernel.graph, Application.of(kernel).given, _mask_of(kernel)
    operands = [given[name] for name in ("query", "key", "value")]
    is_grouped = not is_same_size(*(example(each).shape[-3] for each in operands[:2]))
    gradient = given.get("grad_out", given.get("grad_out_"))
    for part in [part for part in kernel.users if not part.users]:
        graph.erase_node(part)
    used = {part: part.args[1] for part in kernel.users}
    if any(index >= (3 if gradient else 1) for index in used.values()):  # type: ignore[operator]
        raise NotSeparable("a mask needs a gradient, or backward needs the kernel's statistics")
    options = {"scale": given["scale"], "enable_gqa": is_grouped}
    if gradient:
        kernel.target, kernel.meta["val"] = attention_backward, example(kernel)[:3]
        kernel.args, kernel.kwargs = (gradient, *operands, mask), options
        return
    kernel.target, kernel.meta["val"] = attention, example(kernel)[0]
    kernel.args, kernel.kwargs = (*operands, mask), options
    for part in used:
        part.replace_all_uses_with(kernel)
        graph.erase_node(part)


def _stop_saving(graphs: GraphPair, placeholders: set[fx.Node]) -> None:
    assert graphs.backward is not None
    results, saved, kept = graphs.results, graphs.saved, list[fx.Node]()
    for node in graphs.backward.find_nodes(op="placeholder"):
        if "saved" in node.meta and node in placeholders:
            graphs.backward.erase_node(node)
        elif "saved" in node.meta:
            kept.append(saved[node.meta["saved"]])
            node.meta["saved"] = len(kept) - 1
    graphs.forward.output_node().args = ((*results, *kept),)
    remove_dead_nodes(graphs.forward)
