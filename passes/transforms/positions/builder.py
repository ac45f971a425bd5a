"""Writes the graph of one rank, node by node, and works out each node's fake value on the way."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardpass.passes.compat import plain_size, storage_id
from shardpass.passes.ir.aliasing import named_arguments
from shardpass.passes.ir.axes import Application
from shardpass.passes.ir.positions import trade
from shardpass.passes.ir.sizes import example, order_of
from shardpass.passes.transforms.editing import SizeNodes
from shardpass.runtime.positions import Move, Share

aten = torch.ops.aten


def shape_of(value: Any) -> list[Any]:
    return list(map(plain_size, example(value).shape))


def has_several_results(node: fx.Node) -> bool:
    """A lazy result's example is all that it holds."""
    return isinstance(example(node), (tuple, list)) and "is_deferred" not in node.meta


class Builder:
    def __init__(self, inputs: Sequence[fx.Node], rank: int, ranks: int) -> None:
        self.graph, self.rank, self.ranks = fx.Graph(), rank, ranks
        self.inputs = {node: self.graph.node_copy(node) for node in inputs}
        #: What each new node gets in `meta`, and the latest weight that was read.
        self.meta: dict[str, Any] = {}
        self.weight = next(node.meta["input"] for node in inputs if "weight" in node.meta)
        #: Gives a number, or a node at the top of the graph that computes a symbolic size.
        self.number = SizeNodes(self.inputs[inputs[-1]]).of

    def value(self, size: Any) -> Any:
        """As a `SymInt`. A branch on it becomes one of Dynamo's guards."""
        return example(self.number(size))

    def numbers(self, sizes: Any) -> Any:
        return fx.node.map_aggregate(sizes, self.number)

    def emit(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        examples: Any = fx.map_arg((args, kwargs), example)
        node.meta.update(self.meta, val=target(*examples[0], **examples[1]))
        return node

    def apply(self, call: Application, given: dict[str, Any]) -> list[fx.Node]:
        """The operator on other arguments, with a node for each of its results."""
        args, kwargs = call.arguments(given)
        defaults = named_arguments(call.op, (), {})  # which later passes expect to be left out
        kwargs = {name: value for name, value in kwargs.items() if value != defaults[name]}
        return self.results(self.emit(call.op, *args, **kwargs))

    def results(self, node: fx.Node) -> list[fx.Node]:
        if not has_several_results(node):
            return [node]
        return [self.emit(operator.getitem, node, at) for at in range(len(example(node)))]

    def reshape(self, value: fx.Node, shape: Sequence[Any]) -> fx.Node:
        sizes = self.numbers(list(shape))
        reshaped = example(value).reshape(list(map(example, sizes)))
        if storage_id(reshaped) != storage_id(example(value)):
            value = self.emit(aten.clone.default, value, memory_format=torch.contiguous_format)
        return self.emit(aten.view.default, value, sizes)

    def blank(self, like: Any) -> fx.Node:
        """A tensor without values, that is laid out as another."""
        like = example(like)
        layout = self.numbers(list(like.shape)), order_of(like)
        return self.emit(aten.empty_permuted.default, *layout, dtype=like.dtype, device=like.device)

    def take(self, whole: fx.Node, share: Share, copies: bool) -> fx.Node:
        """This rank's part of a tensor that it has all of. A view would keep the rest alive."""
        dim, shape, (start, stop) = share.dim, shape_of(whole), share.ranges[self.rank]
        before, after = -share.ranges[0][0], share.ranges[-1][1] - share.length
        if before != 0 or after != 0:  # a convolution's padding, which is on the last dimension
            whole = self.emit(aten.constant_pad_nd.default, whole, self.numbers([before, after]))
        if is_merged := (share.outer, share.inner) != (1, 1):
            factors = share.outer, share.length, share.inner
            whole = self.reshape(whole, [*shape[:dim], *factors, *shape[dim + 1 :]])
        bounds = self.numbers([start + before, stop + before])
        part = self.emit(aten.slice.Tensor, whole, dim + is_merged, *bounds)
        if copies:
            part = self.emit(aten.clone.default, part)
            part.meta["is_share"] = True
        return self.reshape(part, share.shape(shape, self.rank)) if is_merged else part

    def trade(self, moves: Sequence[Move], tensors: Sequence[fx.Node], cause: str) -> list[fx.Node]:
        """`cause` names the operator that needs all positions, if that is why."""
        given = self.numbers(tuple(moves))
        node = self.graph.call_function(trade, (self.rank, self.ranks, given, *tensors))
        pairs = zip(fx.map_arg(given, example), map(example, tensors), strict=True)
        work = [(bool(s.ranges), s.dim, s.is_sum) for move in moves for s in move[:2]]
        node.meta.update(self.meta, val=tuple(move.allocate(t, self.rank) for move, t in pairs))
        node.meta.update(inner=[], experts=self.weight, parts=self.ranks, work=work, cause=cause)
        return self.results(node)
