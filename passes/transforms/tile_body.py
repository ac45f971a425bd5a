"""The graph for one tile: each operator as it was, on pieces of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from shardpass.passes.ir.aliasing import memory_roots, writers_of
from shardpass.passes.ir.axes import RESHAPES, SHAPE_ARGUMENTS
from shardpass.passes.ir.sizes import example, is_contiguous
from shardpass.passes.ir.tiles import sum_dtype

from .following import NotSeparable, Place, Step, is_shift, value_of

aten = torch.ops.aten


class Body:
    def __init__(
        self, nodes: Sequence[fx.Node], steps: Mapping[fx.Node, Step], size: Callable[[Any], Any]
    ) -> None:
        """`size` gives a node of the outer graph for a symbolic size."""
        self.graph, self._steps, self._size = fx.Graph(), steps, size
        self._tile = self.graph.placeholder("tile")
        #: The placeholder for each value from outside.
        self.inputs: dict[fx.Node, fx.Node] = {}
        self._inside, self._values = set(nodes), dict[fx.Node, fx.Node]()
        written = writers_of(nodes, memory_roots(nodes[0].graph))
        for node in nodes:
            if node in steps:
                self._values[node] = self._run(node, steps[node])
            else:
                self._values[node] = self.graph.node_copy(node, self._values.__getitem__)
            if node in written:  # only then are a tile's reshapes sure to be views too
                if not is_contiguous(example(node)):
                    raise NotSeparable(f"{node} is written to, and is not contiguous")
                self._values[node] = self.graph.call_method("contiguous", (self._values[node],))

    def place_of(self, node: fx.Node) -> Place | None:
        maker, index = value_of(node, self._inside)
        return self._steps[maker].results[index]

    def hand_back(self, index: int, node: fx.Node) -> None:
        value = self._values[node]
        if place := self.place_of(node):
            self._call("put", index, value, *self._where(place))
            return
        # At once, so that a term is not held to the end of the tile.
        with self.graph.inserting_after(value):
            if value.target is aten.mm.default:
                self._call("add_matmul", index, *value.args)
                self.graph.erase_node(value)
            else:
                self._call("add", index, value)

    def _run(self, node: fx.Node, step: Step) -> fx.Node:
        call, places, result = step.call, iter(step.operands), step.results[0]
        tensors = {id(each) for _, each in call.operands}

        def piece(source: fx.Node) -> fx.Node:
            place = next(places) if id(source) in tensors else None
            if source in self._values:
                return self._values[source]
            whole = self._input(source)
            return self._call("take", whole, *self._where(place)) if place else whole

        given: Any = dict(fx.map_arg(call.given, piece))
        if result and call.name in (*RESHAPES, *SHAPE_ARGUMENTS):
            whole = [self._number(size) for size in example(node).shape]
            shape = self._call("shape", whole, result.dim, result.span)
            if call.name in RESHAPES:
                return self.graph.call_function(aten.reshape.default, (given["self"], shape))
            given[SHAPE_ARGUMENTS[call.name]] = shape
        if is_shift(step):
            part = result if call.name == "slice" else step.operands[0]
            bounds: Any = fx.Proxy(self._call("bounds", part and part.span))
            given |= {"start": bounds[0].node, "end": bounds[1].node}
        if result is None and call.name in ("sum", "mean"):
            return self._sum(node, given)
        return self.graph.call_function(call.op, *call.arguments(given))

    def _sum(self, node: fx.Node, given: dict[str, Any]) -> fx.Node:
        """A tile's sum may overflow in float16 where the mean of all does not."""
        whole = example(node.args[0])
        dims = given.get("dim") or list(range(whole.ndim))
        args = given["self"], dims, given.get("keepdim", False)
        dtype = sum_dtype(example(node).dtype)
        total = self.graph.call_function(aten.sum.dim_IntList, args, {"dtype": dtype})
        if self._steps[node].call.name == "sum":
            return total
        count = self._number(math.prod(whole.shape[dim] for dim in dims))
        return self.graph.call_function(aten.div.Tensor, (total, count))

    def _where(self, place: Place) -> tuple[Any, ...]:
        return place.dim, self._number(place.inner), place.span

    def _number(self, size: Any) -> Any:
        found = self._size(size)
        return self._input(found) if isinstance(found, fx.Node) else found

    def _input(self, node: fx.Node) -> fx.Node:
        if node not in self.inputs:
            with self.graph.inserting_after(next(reversed(self.inputs.values()), self._tile)):
                self.inputs[node] = self.graph.placeholder(f"input_{len(self.inputs)}")
        return self.inputs[node]

    def _call(self, method: str, *args: Any) -> fx.Node:
        return self.graph.call_method(method, (self._tile, *args))
