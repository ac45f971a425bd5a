"""The sizes of a graph's values in one call. A graph that serves many shapes has symbols."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import (
    expression_of,
    hint_of,
    is_same_size,
    is_same_stride,
    likely_expression_of,
)


def size_inputs(graph: fx.Graph) -> dict[int, torch.SymInt]:
    """The inputs of a captured forward that are symbolic sizes, by position."""
    return {
        node.meta["input"]: node.meta["val"]
        for node in graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("val"), torch.SymInt)
    }


def example(value: Any) -> Any:
    """What a node produced while tracing. Any other argument is its own example."""
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def tensors_of(node: fx.Node) -> list[Tensor]:
    """The dense tensors that a node produced while tracing."""
    value = node.meta.get("val")
    values = value if isinstance(value, (tuple, list)) else (value,)
    return [v for v in values if isinstance(v, Tensor) and v.layout == torch.strided]


def as_traced(number: int | torch.SymInt) -> int:
    return hint_of(number) if isinstance(number, torch.SymInt) else number


def traced_bytes(node: fx.Node) -> int:
    """At the sizes of the call that was traced, for choices that hold for all calls."""
    return sum(math.prod(map(as_traced, t.shape)) * t.itemsize for t in tensors_of(node))


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))


def order_of(value: Any) -> tuple[int, ...]:
    """A tensor's dimensions, from the largest stride to the smallest. Expanded ones stay put."""
    strides = dict(enumerate(map(as_traced, example(value).stride())))
    others = iter(sorted(filter(strides.get, strides), key=lambda dim: -strides[dim]))
    return tuple(next(others) if stride else dim for dim, stride in strides.items())


def is_contiguous(value: Tensor, order: Sequence[int] = ()) -> bool:
    """In every call that the trace serves, with its dimensions in this order or in their own."""
    order = order or range(value.ndim)
    sizes = [value.shape[dim] for dim in order]
    return all(
        is_same_size(sizes[at], 1) or is_same_stride(value.stride(dim), math.prod(sizes[at + 1 :]))
        for at, dim in enumerate(order)
    )


class Sizes:
    def __init__(self, forward: fx.Graph, inputs: Mapping[int, int], share: float = 1) -> None:
        """`inputs` has the call's value for each of the graph's `size_inputs`.

        A rank's experts get `share` times the rows that an even router would send them.
        """
        self._forward, self._inputs, self._share = forward, inputs, share
        symbols = size_inputs(forward)
        self._symbols = {expression_of(symbols[index]): value for index, value in inputs.items()}
        self._known: dict[Any, int] = {}

    def with_share(self, share: float) -> Sizes:
        return Sizes(self._forward, self._inputs, share)

    def of(self, number: int | torch.SymInt) -> int:
        if not isinstance(number, torch.SymInt):
            return number
        expression = likely_expression_of(number, self._share)
        if expression not in self._known:
            value = expression if expression.is_number else expression.xreplace(self._symbols)
            is_solved = isinstance(value, int) or value.is_number
            self._known[expression] = int(value) if is_solved else hint_of(number)
        return self._known[expression]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self.of, tensor.shape))

    def example(self, node: fx.Node) -> Any:
        """A node's value in this call, with tensors on the meta device."""

        def concrete(value: Any) -> Any:
            if isinstance(value, Tensor):
                return torch.empty(self.shape(value), dtype=value.dtype, device="meta")
            return self.of(value)

        return fx.node.map_aggregate(node.meta.get("val"), concrete)

    def numel(self, tensor: Tensor) -> int:
        return math.prod(self.shape(tensor))

    def allocated(self, tensor: Tensor) -> int:
        """The bytes that stay allocated while this tensor is alive, even if it views only some."""
        return self.of(tensor.untyped_storage().nbytes())

    def is_contiguous(self, tensor: Tensor) -> bool:
        expected = 1
        for size, stride in zip(self.shape(tensor)[::-1], tensor.stride()[::-1], strict=True):
            if size > 1 and self.of(stride) != expected:
                return False
            expected *= size
        return True
