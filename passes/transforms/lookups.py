"""Send only the rows of an embedding that a call names, and only those rows' gradients."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardpass.passes.ir.aliasing import named_arguments, remove_dead_nodes
from shardpass.passes.ir.graphs import returned_by
from shardpass.passes.ir.lookups import fetch_rows, send_rows
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.plan import Plan, Weight
from shardpass.passes.ir.recording import Captured
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import Sizes, as_traced, example

aten = torch.ops.aten
# The indices of all ranks must be this many times fewer than the table's rows: when it is traced,
# and from then on. That leaves room for microbatches that would have shared one gather.
_TIMES_FEWER, _TIMES_FEWER_LATER = 4, 2
# A smaller table takes less time than the rounds that its rows need.
_FEWEST_BYTES = 2**20


def may_travel_by_rows(name: str, plan: Plan) -> bool:
    unit = plan.home[name]
    weight = unit.weights[unit.params.index(name)]
    is_plain = type(weight) is Weight and (len(weight.shape), weight.dim, weight.parts) == (2, 0, 1)
    is_free = plan.world_size > 1 and not (weight.is_tied or unit.options.offload)
    return (
        is_plain and is_free and weight.dtype.is_floating_point and weight.nbytes >= _FEWEST_BYTES
    )


def note_outgrown(
    captured: Captured, sizes: Sequence[tuple[int, int]], ranks: int
) -> frozenset[int]:
    """The tables that some call has given too many indices. They are gathered from then on."""
    if not sizes:
        return captured.outgrown
    forward = captured.graphs.forward
    for lookup in forward.find_nodes(op="call_function", target=aten.embedding.default):
        table, indices = lookup.all_input_nodes[0], example(lookup.args[1])
        if "weight" in table.meta and table.meta["input"] not in captured.outgrown:
            count = Sizes(forward, dict(sizes)).numel(indices)
            if _TIMES_FEWER_LATER * ranks * count > as_traced(example(table).shape[0]):
                captured.outgrown |= {table.meta["input"]}
    return captured.outgrown


def look_up_rows(graphs: GraphPair, context: RegionContext) -> None:
    for table in graphs.forward.find_nodes(op="placeholder"):
        at, users = table.meta["input"], list(table.users)
        if at not in context.tables or [user.target for user in users] != [aten.embedding.default]:
            continue
        lookup, rows = users[0], example(table).shape[0]
        count = math.prod(map(as_traced, example(lookup.args[1]).shape))
        if 0 < _TIMES_FEWER * context.world_size * count <= as_traced(rows):
            with graphs.forward.inserting_before(lookup):
                fetched = _exchange(fetch_rows, (lookup.args[1],), lookup, at, context)
                fetched.meta["val"] = (example(lookup),)
                picked = graphs.forward.call_function(operator.getitem, (fetched, 0))
            lookup.replace_all_uses_with(picked, propagate_meta=True)
            graphs.forward.erase_node(lookup)
            if graphs.backward:
                _send_back(graphs.backward, at, context)


def _send_back(graph: fx.Graph, at: int, context: RegionContext) -> None:
    output, gradients = graph.output_node(), returned_by(graph)
    dense = gradients[at]
    if getattr(dense, "target", None) is not aten.embedding_dense_backward.default:
        return
    given = named_arguments(dense.target, dense.args, dense.kwargs)
    if not given["scale_grad_by_freq"] and list(dense.users) == [output]:
        with graph.inserting_before(dense):
            arguments = given["indices"], given["grad_output"], given["padding_idx"]
            _exchange(send_rows, arguments, dense, at, context)
        output.args = ((*gradients[:at], None, *gradients[at + 1 :]),)
        remove_dead_nodes(graph)


def _exchange(target: Any, args: Any, old: fx.Node, at: int, context: RegionContext) -> fx.Node:
    node, value = old.graph.call_function(target, args), example(old)
    nbytes = as_traced(value.shape[-1]) * value.itemsize + torch.int64.itemsize
    node.meta.update(table=at, bytes=nbytes, ranks=context.world_size, val=())
    node.meta["module"] = old.meta.get("module", "")
    return node
