"""Follows one axis through some nodes of a graph, forwards and backwards, by `ir/axes.py`."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import fx

from shardpass.passes.compat import exact_quotient, is_same_size, plain_size
from shardpass.passes.ir.axes import RESHAPES, Application
from shardpass.passes.ir.sizes import example
from shardpass.passes.ir.tiles import WHOLE, Span

_END = 2**63 - 1


class NotSeparable(Exception):
    """These nodes cannot run on pieces of the axis. The graph still computes what it did."""


class Place(NamedTuple):
    """Where the axis lies in a value. Its sizes are numbers or SymPy's expressions."""

    dim: int
    #: How many of the axis's indices the value has, and which.
    length: Any
    span: Span = WHOLE
    #: The entries of the dimension that belong to one index, if a reshape has merged others in.
    inner: Any = 1


class Step(NamedTuple):
    """How one node runs on a piece. `None` is an operand that stays whole, or a sum's term."""

    call: Application
    operands: Sequence[Place | None]
    results: Sequence[Place | None]


def follow(nodes: Collection[fx.Node], start: fx.Node, place: Place) -> dict[fx.Node, Step]:
    """`place` is that of the first result of `start`. Nodes that only pick a result get no step."""
    known: dict[tuple[fx.Node, int], Place | None] = {(start, 0): place}
    steps: dict[fx.Node, Step] = {}
    pending = [start]
    while pending:
        if (node := pending.pop()) in steps:
            continue
        call = Application.of(node)
        values = [value_of(each, nodes) for _, each in call.operands]
        values += [(node, at) for at in range(len(call.results))]
        found = next(((at, p) for at, each in enumerate(values) if (p := known.get(each))), None)
        if found is None:
            raise NotSeparable(f"{node} needs a sum over all pieces")
        places, count = places_of(call, *found), len(call.operands)
        steps[node] = Step(call, places[:count], places[count:])
        for at, ((maker, index), own) in enumerate(zip(values, places, strict=True)):
            if maker in nodes:
                if (own is None and at < count) or known.setdefault((maker, index), own) != own:
                    raise NotSeparable(f"{node} mixes the axis of {maker}")
                pending += [maker, *_readers(maker, nodes)]
    if lost := [n for n in nodes if n not in steps and value_of(n, nodes)[0] is n]:
        raise NotSeparable(f"{lost[0]} does not have the axis")
    return steps


def value_of(node: fx.Node, nodes: Collection[fx.Node]) -> tuple[fx.Node, int]:
    """The node that made a value, with its place among that node's results."""
    is_part = node.target is operator.getitem and node in nodes and node.args[0] in nodes
    return node.args if is_part else (node, 0)  # type: ignore[return-value]


def is_shift(step: Step) -> bool:
    """Whether a slice, or its backward, cuts the axis itself."""
    return step.call.name.startswith("slice") and step.operands[0] != step.results[0]


def _readers(maker: fx.Node, nodes: Collection[fx.Node]) -> list[fx.Node]:
    users = [user for user in maker.users if user in nodes]
    if users and users[0].target is operator.getitem:
        return [reader for user in users for reader in _readers(user, nodes)]
    return users


def places_of(call: Application, at: int, place: Place) -> list[Place | None]:
    """Of all operands and results, given that of one."""
    for axis in call.axes():
        if (dims := (*axis.operands, *axis.results))[at] == place.dim:
            return [None if dim is None else place._replace(dim=dim) for dim in dims]
    if len(call.operands) == 1 and call.name in (*RESHAPES, "slice", "slice_backward"):
        tensors = example(call.operands[0][1]), call.results[0]
        shapes = tensors[at].shape, tensors[1 - at].shape
        if call.name in RESHAPES:
            other = _reshaped(place, *shapes) if tensors[0].dtype == tensors[1].dtype else None
        else:
            other = _shifted(call, place, *shapes, is_whole=(call.name == "slice") == (at == 0))
        if other:
            return [other, place] if at else [place, other]
    raise NotSeparable(f"{call.op} mixes the axis")


def _reshaped(place: Place, ours: Sequence[Any], theirs: Sequence[Any]) -> Place | None:
    stride = place.inner * math.prod(map(plain_size, ours[place.dim + 1 :]))
    for dim, size in enumerate(theirs):
        inner = exact_quotient(stride, math.prod(map(plain_size, theirs[dim + 1 :])))
        if inner is not None and exact_quotient(plain_size(size), place.length * inner):
            return place._replace(dim=dim, inner=inner)
    return None


def _shifted(
    call: Application, place: Place, ours: Sequence[Any], theirs: Sequence[Any], is_whole: bool
) -> Place | None:
    """`is_whole` says whether `place` is in the value that the slice is taken from."""
    start, end = call.given["start"] or 0, call.given["end"]
    span = start, None if end in (None, _END) else end
    is_plain = call.given["step"] == 1 and not any(isinstance(n, fx.Node) for n in span)
    is_alone = is_same_size(ours[place.dim], place.length) and place.inner == 1
    if call.given["dim"] % len(ours) != place.dim or not (is_plain and is_alone):
        return None
    if place.span != (WHOLE if is_whole else span):
        return None
    return Place(place.dim, plain_size(theirs[place.dim]), span if is_whole else WHOLE)
