"""Leave the rows whose label is ignored out of the head and its loss, in forward and backward.

This is the chunked loss, with tiles that take only the other rows. The logits are made if they are
read, and then with all their rows.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import fx

from shardpass.passes.compat import is_same_size
from shardpass.passes.ir.aliasing import named_arguments, written_by
from shardpass.passes.ir.axes import RESHAPES, Application
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import Chunking, RegionContext
from shardpass.passes.ir.sizes import example, is_contiguous, is_number
from shardpass.passes.ir.tiles import Tiling

from .editing import emit
from .following import NotSeparable
from .loss import TILES, chunk_with
from .stretches import MATMULS
from .tiling import run_in_tiles

aten = torch.ops.aten


def skip_ignored_rows(graphs: GraphPair, context: RegionContext) -> None:
    if context.skips_rows is not None:
        chunking = Chunking(context.skips_rows, defers_above=0)
        chunk_with(_tile_labelled_rows, graphs, context._replace(chunking=chunking))


def _tile_labelled_rows(nodes: set[fx.Node], of_forward: Collection[fx.Node]) -> None:
    """`of_forward` has those of `nodes` that compute the loss, and not its gradients."""
    matmul = min(node for node in nodes if node.target in MATMULS)
    losses = [node for node in of_forward if node.target is aten.nll_loss.default]
    # Then no other term has the ignored rows, and their gradients are zero.
    others = (node for node in of_forward if node in nodes and node not in losses)
    if len(losses) != 1 or any(not _is_read_only_by(node, nodes, of_forward) for node in others):
        raise NotSeparable("the loss is more than one cross entropy")
    given = named_arguments(losses[0].target, losses[0].args, losses[0].kwargs)
    rows, labels = example(matmul).shape[0], given["target"]
    if example(labels).ndim != 1 or not is_same_size(example(labels).shape[0], rows):
        raise NotSeparable("the labels are for other rows than the head's")
    if any(map(written_by, nodes)):
        raise NotSeparable("a view that is written to cannot be left out")
    _flatten(nodes, rows)
    with matmul.graph.inserting_before(losses[0]):
        classes = emit(matmul.graph, aten._to_copy.default, labels, dtype=torch.int64)
        counted = emit(matmul.graph, aten.ne.Scalar, classes, given["ignore_index"])
    run_in_tiles(matmul.graph, nodes, Tiling(TILES), matmul, [(0, rows, 1)], only=counted)


def _is_read_only_by(node: fx.Node, nodes: set[fx.Node], of_forward: Collection[fx.Node]) -> bool:
    """Whether it leads to the one loss, and to nothing else but that loss's gradients."""
    readers = [user for user in node.users if not is_number(user)]
    return nodes.issuperset(readers) and any(user in of_forward for user in readers)


def _flatten(nodes: set[fx.Node], rows: int) -> None:
    """Drop the views that split the rows into sequences, so that any rows can make a tile."""
    for node in sorted(nodes):
        value = example(node)
        if getattr(value, "ndim", 0) <= 2:
            continue
        name, sources = Application.of(node).name, [n for n in node.all_input_nodes if n in nodes]
        others = [example(n) for n in node.all_input_nodes if n not in nodes and not is_number(n)]
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_flat = is_contiguous(value) and is_same_size(math.prod(value.shape[:-1]), rows)
        if not (is_flat and sources) or any(each.ndim > 1 for each in others):
            raise NotSeparable(f"{node} needs the sequences apart")
        if name in RESHAPES:
            node.replace_all_uses_with(sources[0])
            node.graph.erase_node(node)
            nodes.remove(node)
        elif is_elementwise or name == "_to_copy":
            node.meta["val"] = value.view(rows, value.shape[-1])
        else:
            raise NotSeparable(f"{node} needs the sequences apart")
