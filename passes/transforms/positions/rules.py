"""How an operator runs on shares: by the table of axes, or by a rule for how it mixes positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardpass.passes.compat import (
    exact_quotient,
    has_hint,
    is_same_size,
    is_same_stride,
    plain_size,
)
from shardpass.passes.ir.axes import RESHAPES, SHAPE_ARGUMENTS, Application
from shardpass.passes.ir.sizes import example
from shardpass.passes.ir.tiles import sum_dtype
from shardpass.passes.transforms.following import NotSeparable, Place, places_of
from shardpass.runtime.positions import SUM, WHOLE, Share

from .builder import Builder, shape_of

aten = torch.ops.aten
# Operators would take a part with one position for a broadcast.
_SHORTEST_PART = 2
_KEYS = ("key", "value")
#: By the dimensions of a grouped matmul's operands: where its factors and its result have the rows.
_ROWS_OF_EXPERTS: dict[tuple[int, ...], tuple[Any, ...]] = {
    (2, 3, 1): (0, None, 0),
    (3, 2, 1): (None, 1, 1),
    (2, 2, 1): (1, 0, None),
}
Given = dict[str, Any]


class Step(NamedTuple):
    """How one node runs: the shares that it takes and makes, and what it computes on them."""

    operands: Sequence[Share]
    made: Sequence[Share]
    run: Callable[[Given], Sequence[fx.Node]]
    #: The shares in which later nodes are to get its results, if those are others.
    passed_on: Sequence[Share] = ()


def is_partition(share: Share) -> bool:
    """Whether each index is with just one rank."""
    ends = [0, *(end for part in share.ranges for end in part), share.length]
    return bool(share.ranges) and not share.is_sum and ends[::2] == ends[1::2]


class Rules:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def even(self, dim: int, length: Any, outer: Any = 1, inner: Any = 1) -> Share:
        """Parts of nearly one length, or `WHOLE` if the axis is too short for that."""
        total, ranks = self._builder.value(length), self._builder.ranks
        if total < _SHORTEST_PART * ranks:
            return WHOLE
        cuts = [0, *(plain_size(total * rank // ranks) for rank in range(1, ranks)), length]
        return Share(tuple(pairwise(cuts)), dim, outer, length, inner)

    def along(self, call: Application, at: int, share: Share) -> Step | None:
        """Given the share of one operand or result, if the operator treats that axis by index."""
        if call.name == "native_dropout" and call.given["train"]:
            return Step([share], [share] * 2, lambda given: self._drop_out(call, share, given))
        if call.name == "_to_copy" and call.results[0].device != example(call.given["self"]).device:
            return None  # ranks exchange only what is on their device
        if (offset := _offset(call, share.dim)) is not None:
            return self._shift(call, at, share, offset)
        try:
            places = places_of(call, at, Place(share.dim, share.length, inner=share.inner))
        except NotSeparable:
            return None
        if any(place and place.length != share.length for place in places):
            return None
        values, count = [*(each for _, each in call.operands), *call.results], len(call.operands)
        shares = [
            _placed(share, place, value) if place else WHOLE if index < count else SUM
            for index, (place, value) in enumerate(zip(places, values, strict=True))
        ]
        return Step(shares[:count], shares[count:], lambda g: self.run(call, shares[count], g))

    def run(self, call: Application, result: Share, given: Given) -> Sequence[fx.Node]:
        builder = self._builder
        if call.name in RESHAPES and example(given["self"]).dtype == call.results[0].dtype:
            shape = result.shape(shape_of(call.results[0]), builder.rank)
            return [builder.reshape(given["self"], shape)]
        if call.name in SHAPE_ARGUMENTS and result.ranges:
            shape = result.shape(shape_of(call.results[0]), builder.rank)
            given[SHAPE_ARGUMENTS[call.name]] = builder.numbers(shape)
        if call.name == "mean" and result.is_sum:
            return [self._term_of_mean(call, given)]
        return builder.apply(call, given)

    def mixing(self, call: Application, shares: Sequence[Share]) -> Step | None:
        """For an operator that mixes positions in a known way. `shares` are its operands'."""
        named = {name: share for (name, _), share in zip(call.operands, shares, strict=True)}
        if call.name.startswith("_scaled_dot_product") and "math" not in call.name:
            return self._attend(call, named)
        if call.name in ("convolution", "convolution_backward"):
            return self._convolve(call, named["input"])
        return self._by_experts(call) if call.name == "_grouped_mm" else None

    def _by_experts(self, call: Application) -> Step | None:
        """Each rank takes a run of the rows that are sorted by expert, unless they travel."""
        builder, operands = self._builder, [each for _, each in call.operands]
        dims = _ROWS_OF_EXPERTS.get(tuple(example(each).ndim for each in operands))
        if dims is None:
            return None
        at = next(at for at, dim in enumerate(dims) if dim is not None)
        rows = example(operands[at]).shape[dims[at]]
        if not (has_hint(rows) and (share := self.even(0, plain_size(rows))).ranges):
            return None
        left, right, result = (WHOLE if dim is None else share._replace(dim=dim) for dim in dims)
        start, stop = builder.numbers(share.ranges[builder.rank])

        def run(given: Given) -> Sequence[fx.Node]:
            ends = builder.emit(aten.clamp.default, given["offs"], start, stop)
            return builder.apply(call, given | {"offs": builder.emit(aten.sub.Tensor, ends, start)})

        return Step([left, right, WHOLE], [result if result.ranges else SUM], run)

    def _term_of_mean(self, call: Application, given: Given) -> fx.Node:
        builder, shape, dtype = self._builder, call.shape("self"), call.results[0].dtype
        dims = given.get("dim") or list(range(len(shape)))
        args = given["self"], dims, given.get("keepdim", False)
        total = builder.emit(aten.sum.dim_IntList, *args, dtype=sum_dtype(dtype))
        count = builder.number(math.prod(shape[dim] for dim in dims))
        term = builder.emit(aten.div.Tensor, total, count)
        return builder.emit(aten._to_copy.default, term, dtype=dtype)

    def _drop_out(self, call: Application, share: Share, given: Given) -> list[fx.Node]:
        """The mask is drawn whole, and so is the one that the unsplit call draws."""
        builder, kept = self._builder, 1 - given["p"]
        _, whole = builder.apply(call, given | {"input": builder.blank(call.results[0])})
        mask = builder.take(whole, share, copies=True)
        scale = 1 / kept if kept else 0.0
        dropped = builder.emit(aten.native_dropout_backward.default, given["input"], mask, scale)
        return [dropped, mask]

    def _moved(self, share: Share, offset: Any, length: Any) -> Share | None:
        """The same parts once the axis has grown or shrunk at its ends."""
        cuts = [0, *(plain_size(start + offset) for start, _ in share.ranges[1:]), length]
        ranges = tuple(pairwise(cuts))
        if any(self._builder.value(stop - start) < _SHORTEST_PART for start, stop in ranges):
            return None
        return share._replace(ranges=ranges, length=length)

    def _shift(self, call: Application, at: int, share: Share, offset: Any) -> Step | None:
        """A slice or a padding of the axis changes only the first and the last rank's part."""
        builder, dim = self._builder, share.dim
        length = shape_of(call.operands[0][1] if at else call.results[0])[dim]
        is_alone = (share.outer, share.inner) == (1, 1)
        if not (other := is_alone and self._moved(share, -offset if at else offset, length)):
            return None
        source, result = (other, share) if at else (share, other)
        before = offset if builder.rank == 0 else 0
        has, makes = (b - a for a, b in (each.ranges[builder.rank] for each in (source, result)))

        def run(given: Given) -> Sequence[fx.Node]:
            if call.name == "constant_pad_nd":
                place, widths = 2 * (call.results[0].ndim - 1 - dim), list(given["pad"])
                widths[place : place + 2] = builder.numbers([before, makes - has - before])
                return builder.apply(call, given | {"pad": widths})
            start, count = (-before, makes) if call.name == "slice" else (before, has)
            bounds = {"start": builder.number(start), "end": builder.number(start + count)}
            return self.run(call, result, given | bounds)

        return Step([source], [result], run)

    def _positions(self, share: Share, length: Any) -> Share:
        """Along dimension 2, where attention and convolutions have them."""
        is_there = share.dim == 2 and is_partition(share) and share.length == length
        return share if is_there else self.even(2, length)

    def _convolve(self, call: Application, share: Share) -> Step | None:
        """Each rank gets the few positions of its neighbours that its window reaches."""
        given, shape = call.given, shape_of(call.given["input"])
        if len(shape) != 3 or given["transposed"] or list(given["stride"]) != [1]:
            return None
        padding, dilation = (plain_size(example(given[n][0])) for n in ("padding", "dilation"))
        reach = dilation * (shape_of(given["weight"])[2] - 1)
        share, growth = self._positions(share, shape[2]), 2 * padding - reach
        if not (share.ranges and isinstance(growth, int)):
            return None
        if not (result := self._moved(share, min(growth, 0), shape[2] + growth)):
            return None
        halo = share._replace(
            ranges=tuple((a - padding, b - padding + reach) for a, b in result.ranges)
        )
        shares = {"input": halo, "grad_output": result}
        operands = [shares.get(name, WHOLE) for name, _ in call.operands]

        def run(given: Given) -> Sequence[fx.Node]:
            return self._builder.apply(call, given | {"padding": [0]})

        if call.name == "convolution":
            return Step(operands, [result], run)
        return Step(operands, [halo._replace(is_sum=True), SUM, SUM], run, [share, SUM, SUM])

    def _attend(self, call: Application, shares: dict[str, Share]) -> Step | None:
        """Each rank takes some heads with all positions, so masks stay and the work is even.

        With dropout, the kernel would draw the same numbers for each rank's heads.
        """
        query, key = (shape_of(call.given[name]) for name in ("query", "key"))
        ranks, heads, key_heads = self._builder.ranks, query[1], key[1]
        is_fixed = len(query) == 4 and isinstance(heads, int) and isinstance(key_heads, int)
        if call.given.get("dropout_p") or not is_fixed or heads < ranks:
            return None
        homes = [self._positions(shares[n], shape_of(call.given[n])[2]) for n in ("query", *_KEYS)]
        if not homes[0].ranges:
            return None
        group, cuts = heads // key_heads, [heads * rank // ranks for rank in range(ranks + 1)]
        own = Share(tuple(pairwise(cuts)), 1, 1, heads)
        keys = Share(tuple((a // group, -(-b // group)) for a, b in own.ranges), 1, 1, key_heads)

        def by_heads(value: Any) -> Share:
            value = example(value)
            has_heads = isinstance(value, Tensor) and value.ndim > 2
            return own if has_heads and is_same_size(value.shape[1], heads) else WHOLE

        operands = [keys if name in _KEYS else by_heads(each) for name, each in call.operands]
        made, count = list(map(by_heads, call.results)), 1
        if "backward" in call.name:
            made[1:3], count = [keys._replace(is_sum=not is_partition(keys))] * 2, 3

        def run(given: Given) -> Sequence[fx.Node]:
            # The kernel would not notice, and read other numbers.
            if not all(is_same_stride(example(given[n]).stride(-1), 1) for n in ("query", *_KEYS)):
                raise NotSeparable("fused attention would get other strides than it can read")
            return self._on_heads(call, given, *own.ranges[self._builder.rank], group)

        return Step(operands, made, run, [*homes[:count], *made[count:]])

    def _on_heads(
        self, call: Application, given: Given, start: int, stop: int, group: int
    ) -> Sequence[fx.Node]:
        """Where a rank has uneven parts of groups, each of its heads gets a copy of its keys."""
        builder, keys = self._builder, {name: given[name] for name in _KEYS}
        if start // group == (stop - 1) // group or not (start % group or stop % group):
            return builder.apply(call, given)
        first, device = start % group, call.results[0].device
        heads = builder.emit(aten.arange.start, first, first + stop - start, device=device)
        index = builder.emit(aten.floor_divide.default, heads, group)
        copies = {n: builder.emit(aten.index_select.default, keys[n], 1, index) for n in _KEYS}
        results = builder.apply(call, given | copies)
        if "backward" in call.name:
            for at, name in enumerate(_KEYS, 1):
                zeros = builder.emit(aten.zeros_like.default, keys[name])
                results[at] = builder.emit(aten.index_add.default, zeros, 1, index, results[at])
        return results


def _placed(share: Share, place: Place, value: Any) -> Share:
    outer = exact_quotient(shape_of(value)[place.dim], share.length * place.inner)
    return share._replace(dim=place.dim, outer=outer, inner=place.inner)


def _offset(call: Application, dim: int) -> Any:
    """For an operator that shifts this dimension: where its operand's start lies in its result."""
    if call.name not in ("slice", "slice_backward", "constant_pad_nd"):
        return None
    source, result = example(call.operands[0][1]), call.results[0]
    if call.name == "constant_pad_nd":
        widths = [
            plain_size(example(n)) for n in call.given["pad"][2 * (result.ndim - 1 - dim) :][:2]
        ]
        return widths[0] if any(width != 0 for width in widths) else None
    if call.given["step"] != 1 or is_same_size(source.shape[dim], result.shape[dim]):
        return None
    whole, start = (source if call.name == "slice" else result), example(call.given["start"])
    start = 0 if start is None else start if start >= 0 else max(start + whole.shape[dim], 0)
    return plain_size(-start if call.name == "slice" else start)
