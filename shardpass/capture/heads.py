"""Under a budget, a graph that would return large logits returns the head's operands instead.

The caller gets lazy logits of those, so that its own loss runs in tiles; see `deferred.py`.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardpass.compat import without_autocast
from shardpass.options import Settings
from shardpass.passes.compat import plain_size
from shardpass.passes.ir.graphs import returned_by, subgraph
from shardpass.passes.ir.tiles import sum_dtype
from shardpass.passes.planning.savings import DEFERRED_SHARE
from shardpass.passes.transforms.ignored_rows import skip_ignored_rows

from . import compat
from .deferred import Origin, head
from .dynamo_graphs import chain_to, value_of
from .rows import rows_in_a_tile
from .split_weights import Backend
from .stand_in import StandIn

_LINEAR = torch.nn.functional.linear
#: What may follow the head, as in a soft cap. Autocast changes none of them.
_AFTER_THE_HEAD = ("mul", "truediv", "tanh", "float", "contiguous")
# Of a tile's size in float32: the logits, their casts and softmax, and gradients of those.
_VALUES_IN_A_TILE = 6


class _Found(NamedTuple):
    position: int
    linear: fx.Node
    rest: list[fx.Node]


def defer_logits(
    rest: Backend, module: fx.GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    budget, graph = settings.memory_budget, module.graph
    # At a graph break, the next graph is likely to compute the loss.
    is_last = budget is not None and compat.ending_of(module)[1] is None
    found = _find_head(graph, inputs) if is_last else None
    if budget is None or found is None:
        return rest(module, inputs)
    position, linear, after = found
    logits, weight = value_of(linear), linear.all_input_nodes[1]
    rows_of, dtype = _rows_for(graph, logits.shape[:-1]), logits.dtype
    is_fixed = all(type(size) is int for size in logits.shape)
    if not rows_of or (is_fixed and not _is_large(logits.numel(), value_of(weight), dtype, budget)):
        return rest(module, inputs)

    finish = fx.GraphModule(module, subgraph(after, after[-1], [linear])) if after else None
    weight_at, count = graph.find_nodes(op="placeholder").index(weight), len(linear.all_input_nodes)
    _return_operands(found, dtype)
    module.recompile()
    compiled = rest(module, inputs)

    def run(*inputs: Any) -> Any:
        stand_in, rows = inputs[weight_at], rows_of(inputs)
        is_lazy = _is_large(rows * len(stand_in), stand_in, dtype, budget)
        if is_lazy and (calls := stand_in.source.runner.calls) and calls[-1].recording:
            calls[-1].recording.outside.for_the_loss = _for_the_loss(rows, stand_in, dtype)
        results = list(compiled(*inputs))
        (hidden, weight, *bias), results = results[-count:], results[:-count]
        with without_autocast():
            if is_lazy:
                origin = Origin([each.detach() for each in (hidden, weight, *bias)], notify=_warn)
                disabled = stand_in.source.runner.planner.plan.disabled
                origin.skips_rows = skip_ignored_rows.__name__ not in disabled
                value = head(hidden, weight, bias[0] if bias else None, origin)
            else:
                value = _LINEAR(hidden, weight, *bias)
            results.insert(position, finish.forward(value) if finish else value)
        return results

    return run


def _return_operands(found: _Found, dtype: torch.dtype) -> None:
    """Copies of them follow the graph's other outputs, and the logits go."""
    position, linear, after = found
    graph, operands = linear.graph, linear.all_input_nodes
    with graph.inserting_before(linear):
        copies = [graph.call_method("to", (each, dtype), {"copy": True}) for each in operands]
    for copy in copies:
        copy.meta["nn_module_stack"] = linear.meta.get("nn_module_stack")
    outputs = returned_by(graph)
    graph.output_node().args = ((*outputs[:position], *outputs[position + 1 :], *copies),)
    for node in reversed([linear, *after]):
        graph.erase_node(node)


def _find_head(graph: fx.Graph, inputs: Sequence[Any]) -> _Found | None:
    placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
    weights = {node for node, value in placeholders if isinstance(value, StandIn) and value.source}
    for position, node in enumerate(outputs := returned_by(graph)):
        if not isinstance(node, fx.Node) or outputs.count(node) > 1:
            continue
        chain = chain_to(node, _AFTER_THE_HEAD)
        if chain[0].target is not _LINEAR or any(len(each.users) > 1 for each in chain):
            continue
        hidden, *others = chain[0].all_input_nodes
        values = [value_of(each) for each in (hidden, *chain)]
        is_plain = all(type(value) is compat.FakeTensor and value.ndim > 1 for value in values)
        if is_plain and others and weights.issuperset(others) and not chain[0].kwargs:
            shapes = [value_of(each).shape for each in others]
            is_head = len(shapes[0]) == 2 and shapes[1:] in ([], [shapes[0][:1]])
            is_wide = is_head and shapes[0][0] >= 2 * shapes[0][1]
            if is_wide and len({value.requires_grad for value in values[1:]}) == 1:
                return _Found(position, chain[0], chain[1:])
    return None


def _rows_for(graph: fx.Graph, leading: Sequence[Any]) -> Callable[[Sequence[Any]], int] | None:
    """How many rows the logits of a call will have, if its inputs tell."""
    placeholders = enumerate(graph.find_nodes(op="placeholder"))
    symbols = {
        at: plain_size(v) for at, n in placeholders if isinstance(v := value_of(n), torch.SymInt)
    }
    rows = plain_size(math.prod(leading))
    if isinstance(rows, int):
        return lambda inputs: rows
    if not rows.free_symbols <= {*symbols.values()}:
        return None
    return lambda inputs: int(rows.xreplace({each: inputs[at] for at, each in symbols.items()}))


def _is_large(elements: int, weight: Tensor, dtype: torch.dtype, budget: int) -> bool:
    """The copy of the weight, and its gradient in tiles, must be worth it."""
    return 4 * elements > max(budget // DEFERRED_SHARE, weight.numel() * dtype.itemsize)


def _for_the_loss(rows: int, weight: Tensor, dtype: torch.dtype) -> int:
    classes, width = weight.shape
    tile = _VALUES_IN_A_TILE * rows_in_a_tile(rows, width) * classes * max(dtype.itemsize, 4)
    gradients = (classes + rows) * width * sum_dtype(dtype).itemsize
    return tile + gradients if torch.is_grad_enabled() else tile


def _warn(operator: str) -> None:
    warnings.warn(
        f"shardpass had to make the logits for {operator}, and the memory budget does not count "
        "them. See 'A loss outside the model' in docs/activations.md for what runs in tiles.",
        stacklevel=1,
    )
