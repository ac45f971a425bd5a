"""What an operator does to the rows of lazy logits, by the rules of `passes/ir/axes.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.passes.compat import schema_of
from shardpass.passes.ir.axes import RESHAPES, SHAPE_ARGUMENTS, Application, Axis

from .rows import Operand, Operation, Rows, Selection, Table

# A plain operand is copied, if the lazy one has this many times its elements, or if it is a row.
_LARGER = 4


def selected(call: Application, rows: Rows) -> list[Rows] | None:
    """For each result, if an operator only picks and arranges entire rows of its one operand."""
    source = call.operands[0][1]
    widths = {(result.shape[-1:], result.dtype) for result in call.results}
    if len(call.operands) > 1 or widths != {(source.shape[-1:], source.dtype)}:
        return None
    if call.name in (*RESHAPES, "alias", "clone"):
        return [rows]
    last = Axis((source.ndim - 1,), tuple(result.ndim - 1 for result in call.results))
    is_view = all(each.alias_info for each in schema_of(call.op).returns)
    if not is_view or call.name in SHAPE_ARGUMENTS or last not in call.axes():
        return None
    args, kwargs = call.arguments(call.given | {"self": _numbers(source.shape[:-1], source)})
    return [Selection(rows, each) for each in compat.tree_leaves(call.op(*args, **kwargs))]


def looked_up(
    source: Tensor, rows: Rows, indices: Sequence[Any]
) -> tuple[Rows, Sequence[int]] | None:
    """`source[mask]` and the like, with its shape, if that leaves the last dimension alone."""
    if not all(type(index) is Tensor for index in indices):
        return None
    masks = torch.bool, torch.uint8
    if sum(index.ndim if index.dtype in masks else 1 for index in indices) >= source.ndim:
        return None
    numbers = _numbers(source.shape[:-1], source)[tuple(indices)]
    return Selection(rows, numbers), (*numbers.shape[:-1], source.shape[-1])


def row_by_row(call: Application, lazy: Mapping[int, Rows]) -> tuple[Operation, list[bool]] | None:
    """With whether each result is a sum over the rows. `lazy` has operands by their `id`."""
    first, source = next((at, t) for at, (_, t) in enumerate(call.operands) if id(t) in lazy)
    leading, separable = source.shape[:-1], call.axes()
    axes = [a for dim in range(len(leading)) for a in separable if a.operands[first] == dim]
    if not leading or len(axes) < len(leading) or call.name in (*SHAPE_ARGUMENTS, *RESHAPES):
        return None
    places = list(zip(*(axis.results for axis in axes), strict=True))
    if not set(places) <= {tuple(range(len(leading))), (None,) * len(leading)}:
        return None
    given = dict(call.given)
    for at, (name, tensor) in enumerate(call.operands):
        own_dims = [axis.operands[at] for axis in axes]
        dims = {own - dim for dim, own in enumerate(own_dims) if own is not None}
        if given[name] is not tensor:  # one of a list
            return None
        if id(tensor) in lazy:
            if tensor.shape[:-1] != leading or own_dims != list(range(len(leading))):
                return None
            given[name] = Operand(lazy[id(tensor)], len(leading), tensor.shape[-1:])
        elif tensor.numel() > max(source.numel() // _LARGER, source.shape[-1]) or len(dims) > 1:
            return None
        elif dims:
            count = len(leading) + dims.pop()
            own = tensor.shape[:count]
            others = (size for dim, size in enumerate(own) if dim not in own_dims)
            if count > len(leading) or math.prod(others) != 1:  # as in a matmul
                return None
            table = Table(tensor.detach().clone().reshape(math.prod(own), -1))
            rows = Selection(table, _numbers(own, tensor).expand(*leading, 1))
            given[name] = Operand(rows, count, tensor.shape[count:])
        else:
            given[name] = tensor.detach().clone()
    return Operation(call.op, *call.arguments(given)), [None in each for each in places]


def _numbers(leading: Sequence[int], like: Tensor) -> Tensor:
    return torch.arange(math.prod(leading), device=like.device).view(*leading, 1)
