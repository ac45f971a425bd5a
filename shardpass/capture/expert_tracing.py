"""What stands before and after a layer's experts while they are traced.

Between the two, the number of rows is a symbol without a value. So the trace holds for whatever
arrives, and shows whether each row is computed by itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import expect, expression_of, is_same_size
from shardpass.passes.ir import experts
from shardpass.passes.ir.aliasing import is_random, memory_roots, written_by
from shardpass.passes.ir.axes import RESHAPES, SHAPE_ARGUMENTS, Application, Axis
from shardpass.passes.ir.graphs import nodes_from
from shardpass.passes.ir.listing import op_name
from shardpass.passes.ir.partition import if_used
from shardpass.passes.ir.sizes import example, is_number, tensors_of
from shardpass.runtime.tokens import is_idle

from . import compat


class CannotSendTokens(Exception):
    def __init__(self, module: str, reason: str) -> None:
        super().__init__(module, reason)
        self.module, self.reason = module, reason


@dataclass(eq=False)
class Layer:
    module: str
    #: The position of one of its weights among the graph's inputs.
    position: int
    parts: int
    #: A checksum of what its experts compute.
    work: int
    #: The rows that arrive. A checkpoint traces a layer twice, and both get the same number.
    count: Any = field(default=None, repr=False)

    def node(self, target: Callable[..., Any], args: Sequence[Any], make: Any) -> Any:
        notes = {"experts": self.position, "parts": self.parts, "work": self.work}
        return compat.traced_call(target, args, make, {**notes, "holder": self.module})


@dataclass
class Routing:
    layer: Layer
    route: Tensor
    order: Tensor
    #: The rows that left.
    count: Any
    #: The offsets and the experts' numbers for the rows that arrived, and then those rows.
    arrived: list[Tensor] = field(init=False)
    #: The last node before those of the experts.
    start: fx.Node = field(init=False)

    def dispatch(self, rows: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self._moved(experts.dispatch, (), rows, self.layer.count)

    def combine(self, rows: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self._moved(experts.combine, (self.count,), rows, self.count)

    def _moved(self, target: Any, extra: Any, rows: Sequence[Tensor], count: Any) -> Any:
        def make() -> tuple[Tensor, ...]:
            return tuple(each.new_empty(count, *each.shape[1:]) for each in rows)

        return self.layer.node(target, (self.route, self.order, *extra, *rows), make)


def send_away(layer: Layer, offsets: Tensor, *rows: Tensor) -> Routing:
    count = rows[0].shape[0]
    if layer.count is None:
        layer.count = compat.unknown_size(2)  # so that no operator takes it for a broadcast
        expect(layer.count, count)
    each = -(-len(offsets) // layer.parts)

    def make() -> tuple[Tensor, ...]:
        route = torch.empty(2, layer.parts, each + 2, dtype=torch.int64, device="cpu")
        order, ids = (offsets.new_empty(layer.count, dtype=torch.int64) for _ in range(2))
        return route, order, offsets.new_empty(each), ids

    route, order, *counted = layer.node(experts.count_tokens, (offsets, layer.parts, count), make)
    routing = Routing(layer, route, order, count)
    routing.arrived = [*counted, *_Move.apply(routing.dispatch, routing.combine, *rows)]
    routing.start = compat.newest_node()
    return routing


def bring_back(routing: Routing, rows: Tensor) -> Tensor:
    _check_rows_stay_apart(routing)
    return _Move.apply(routing.combine, routing.dispatch, rows)[0]


def for_all_rows(routing: Routing, weight: Tensor) -> Tensor:
    """A weight as the experts read it."""
    return _ForAllRows.apply(weight, routing.route) if weight.requires_grad else weight


@torch.library.custom_op("shardpass::clear_if_idle", mutates_args=["gradient"])
def clear_if_idle(gradient: Tensor, route: Tensor) -> None:
    """A rank that gets no token computes on a row of zeros, of which a norm makes NaN."""
    if is_idle(route):
        gradient.zero_()


class _ForAllRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, route: Tensor) -> Tensor:
        ctx.route = route
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        clear_if_idle(grad, ctx.route)
        return grad, None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, *rows: Tensor) -> tuple[Tensor, ...]:
        ctx.back, moved = back, there(rows)
        ctx.set_materialize_grads(False)
        pairs = zip(moved, rows, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        return moved

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [grad for grad in grads if grad is not None]
        moved = iter(ctx.back(present) if present else ())
        return None, None, *(None if grad is None else next(moved) for grad in grads)


def _check_rows_stay_apart(routing: Routing) -> None:
    count, roots = routing.layer.count, memory_roots(routing.start.graph)
    refuse = partial(CannotSendTokens, routing.layer.module)
    if expression_of(count).is_number:
        raise refuse("its experts take their number of rows for fixed")
    for node in nodes_from(routing.start.next):
        if is_random(node):
            raise refuse(f"its experts draw random numbers in {op_name(node)}")
        is_own = all(roots[written] > routing.start for written in written_by(node))
        if not (is_own and _keeps_dimension_0(node, count)):
            raise refuse(f"{op_name(node)}, between its grouped matmuls, may mix rows or experts")


def check_custom_backwards(joint: fx.Graph) -> None:
    """PyTorch's own derivatives keep rows apart if forward does. A custom Function's need not."""
    marks = joint.find_nodes(op="call_function", target=if_used)
    ours = {*marks, *(mark.args[1] for mark in marks)}
    custom = [n for n in joint.nodes if n.meta.get("is_custom") and n not in ours]
    for exchange in joint.find_nodes(op="call_function", target=experts.count_tokens):
        count = tensors_of(exchange)[1].shape[0]
        for node in custom:
            tensors = (t for each in (node, *node.all_input_nodes) for t in tensors_of(each))
            is_checked = not (experts.is_exchange(node) or experts.is_grouped(node))
            has_rows = any(_has_rows(each, count) for each in tensors)
            if is_checked and has_rows and (is_random(node) or not _keeps_dimension_0(node, count)):
                reason = f"{op_name(node)}, in the backward of a custom Function, may mix rows"
                raise CannotSendTokens(exchange.meta["holder"], reason)


def _has_rows(tensor: Tensor, count: Any, first: int = 0) -> bool:
    return any(is_same_size(size, count) for size in tensor.shape[first:])


def _keeps_dimension_0(node: fx.Node, count: Any) -> bool:
    """It counts the rows or, in a view of the stacked weights, the experts."""
    if is_number(node) or node.op == "get_attr" or node.target is operator.getitem:
        return True
    call = Application.of(node)
    # How many rows arrive may shape a tensor, but must not go into its values.
    if any(map(is_number, node.all_input_nodes)) and call.name not in (*SHAPE_ARGUMENTS, "slice"):
        return False
    if any(_has_rows(each, count, first=1) for each in tensors_of(node)):
        return False
    if experts.is_grouped(node):
        return True
    with_rows = tuple(0 if _has_rows(example(each), count) else None for _, each in call.operands)
    results = (0,) * len(call.results)
    if 0 in with_rows or any(_has_rows(each, count) for each in tensors_of(node)):
        return Axis(with_rows, results) in call.axes()
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if is_elementwise or call.name in ("_to_copy", "detach", "alias", *RESHAPES):
        return True
    return any(axis.results == results and not any(axis.operands) for axis in call.axes())
