"""Drop the operators that autograd runs only because it sees one at a time.

A linear layer's backward transposes its weight twice, and its gradient too. Such views are a third
of the operators in a transformer's backward, and each costs the host a call.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size, is_same_stride, on_traced_values, schema_of
from shardpass.passes.ir.aliasing import (
    aliased_input,
    is_understood,
    memory_roots,
    remove_dead_nodes,
    writers_of,
)
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import example, is_contiguous

aten = torch.ops.aten


def simplify(graphs: GraphPair, context: RegionContext) -> None:
    """Each value that remains keeps its elements and its layout."""
    for graph in graphs:
        if any(torch.Tag.inplace_view in getattr(n.target, "tags", ()) for n in graph.nodes):
            continue  # it would reshape all tensors that have become one
        roots = memory_roots(graph)
        changed = writers_of(graph.nodes, roots)
        unchanged = {node for node in graph.nodes if roots[node] not in changed}
        for node in list(graph.nodes):
            _join_views(node)
            _join_slices(node, unchanged)
            if (same := _same_as(node, unchanged)) is None:
                continue
            # Forward's results keep their identity, and so does what other code is given.
            is_gradient = graph is graphs.backward and same.op == "call_function"
            for user in list(node.users):
                is_aten = schema_of(user.target) is not None and is_understood(user)
                if is_aten or (user.op == "output" and is_gradient and len(same.users) == 1):
                    user.replace_input_with(node, same)
        remove_dead_nodes(graph)


def _same_as(node: fx.Node, unchanged: Container[fx.Node]) -> fx.Node | None:
    """An earlier node that can stand for this one."""
    source: Any = node.args[0] if node.args else None
    if node.target is aten.t.default and source.target is aten.t.default:
        return source.args[0]
    if node.target is aten.view.default:
        return source if _is_alike(example(source), example(node)) else None
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 1:  # a square's derivative
        is_only_read = not any(map(aliased_input, node.users))
        is_copy = node in unchanged and source in unchanged and is_only_read
        return source if is_copy and _is_alike(example(source), example(node)) else None
    return None


def _join_views(node: fx.Node) -> None:
    """Reshape a contiguous tensor once."""
    inner: Any = node.args[0] if node.target is aten.view.default else None
    if inner is None or inner.target not in (aten.view.default, aten._unsafe_view.default):
        return
    base = example(inner.args[0])
    # A view of an unsafe view shares its count of writes with that, and not with its base.
    is_free = inner.target is aten.view.default or len(inner.users) == 1
    if is_free and _is_tensor(base) and is_contiguous(base) and is_same_stride(base.stride(-1), 1):
        node.target, node.args = inner.target, (inner.args[0], *node.args[1:])


def _join_slices(node: fx.Node, unchanged: Container[fx.Node]) -> None:
    """The gradient of a tensor that was cut in two needs no zeros, as in a rotary embedding."""
    terms: Any = node.args if node.target is aten.add.Tensor and not node.kwargs else ()
    if [getattr(term, "target", None) for term in terms] != [aten.slice_backward.default] * 2:
        return
    cuts = [term.args[2:] for term in terms]
    if any(type(number) is not int or number < 0 for cut in cuts for number in cut):
        return
    first, second = terms if cuts[0] < cuts[1] else terms[::-1]
    (dim, start, middle, step), (*place, _, other_step) = first.args[2:], second.args[2:]
    if (start, place, step, other_step) != (0, [dim, middle], 1, 1):
        return
    parts = [first.args[0], second.args[0]]
    are_whole = all(_is_alike(example(term), example(node)) for term in terms)
    if are_whole and all(each in unchanged for each in (*parts, *terms)):
        with on_traced_values():
            joined = torch.cat(list(map(example, parts)), dim)
        if _is_alike(joined, example(node)):
            node.target, node.args = aten.cat.default, (parts, dim)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.ndim > 0


def _is_alike(one: Any, other: Any) -> bool:
    if not (_is_tensor(one) and _is_tensor(other)):
        return False
    return (
        (one.dtype, one.ndim) == (other.dtype, other.ndim)
        and all(map(is_same_size, one.shape, other.shape))
        and all(map(is_same_stride, one.stride(), other.stride()))
    )
