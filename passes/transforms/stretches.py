"""Run a stretch that widens rows and narrows them again, such as an MLP, in tiles.

This follows the recompute: a wide value that is saved has to exist whole.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from contextlib import suppress

import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size, plain_size
from shardpass.passes.ir.aliasing import aliased_input
from shardpass.passes.ir.graphs import reachable
from shardpass.passes.ir.modules import is_within
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import as_traced, example, tensors_of
from shardpass.passes.ir.tiles import Tiling

from .following import NotSeparable
from .tiling import run_in_tiles

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.addmm.default)
_TILES = 8
# With fewer rows than this, a tile's matmuls would mostly read their weights.
_FEWEST_ROWS = 32


def tile_stretches(graphs: GraphPair, context: RegionContext) -> None:
    if not context.in_tiles:
        return
    for graph in graphs:
        seen: set[fx.Node] = set()
        for node in list(graph.nodes):
            is_wanted = any(is_within(node.meta.get("module", ""), u) for u in context.in_tiles)
            if node not in seen and is_wanted and widens(node):
                wide = wide_around(node, node)
                nodes = wide | {user for each in wide for user in each.users}
                seen |= nodes
                views = {each for each in nodes if aliased_input(each) in wide}
                is_saved = any(u.op == "output" for n in wide for u in n.users)
                is_saved |= any(user not in nodes for view in views for user in view.users)
                if not is_saved:
                    with suppress(NotSeparable):
                        tile_rows(nodes, _TILES)


def tile_rows(nodes: Collection[fx.Node], tiles: int) -> None:
    """By the rows of the first matmul, or by the longest dimension that views split them into."""
    matmul = min(node for node in nodes if node.target in MATMULS)
    rows = example(matmul).shape[0]
    choices = {(plain_size(rows), 1): (0, rows, 1)}
    for shape in (tensor.shape for node in sorted(nodes) for tensor in tensors_of(node)):
        if is_same_size(math.prod(shape[:-1]), rows):
            for dim, size in enumerate(shape[:-1]):
                inner = math.prod(shape[dim + 1 : -1])
                choices[plain_size(size), plain_size(inner)] = 0, size, inner
    longest = sorted(choices.values(), key=lambda choice: -as_traced(choice[1]))
    worthwhile = [choice for choice in longest if as_traced(choice[1]) > 1]
    run_in_tiles(matmul.graph, nodes, Tiling(tiles), matmul, worthwhile)


def widens(node: fx.Node) -> bool:
    """Whether a node is a matmul that makes many rows at least twice as wide."""
    if node.target not in MATMULS:
        return False
    rows, inner = map(as_traced, example(node.args[-2]).shape)
    return rows >= _FEWEST_ROWS and as_traced(example(node).shape[1]) >= 2 * inner


def wide_around(start: fx.Node, matmul: fx.Node) -> set[fx.Node]:
    """The values that are joined to `start`, and whose rows are wider than the matmul's input.

    A matmul that makes such a value belongs to them, and one that takes it ends them.
    """
    rows, width = map(as_traced, example(matmul.args[-2]).shape)

    def is_wide(node: fx.Node) -> bool:
        value = example(node)
        if not isinstance(value, Tensor) or value.ndim < 2 or node.op != "call_function":
            return False
        if node.target is aten.t.default:
            source = node.all_input_nodes[0]
            return source.target is not aten.t.default and is_wide(source)
        *leading, last = map(as_traced, value.shape)
        return last > width and rows // 2 <= math.prod(leading) <= rows  # a shift drops some

    def joined(node: fx.Node) -> Iterable[fx.Node]:
        sources = [] if node.target in MATMULS else node.all_input_nodes
        users = (user for user in node.users if user.target not in MATMULS)
        return filter(is_wide, (*sources, *users))

    return reachable([start], joined)
