"""Recipes for the rows of logits and of what is computed from them, and their runs in tiles.

All values are matrices here. A recipe holds copies of what it reads, and never changes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardpass import compat
from shardpass.passes.ir.tiles import Tiling, add_matmul, picked_tiles, sum_dtype

from .state import Numerics

#: Of a head's input, weight and bias, in the dtype that tiles add up in.
Gradients = list[Tensor | None]


def rows_in_a_tile(rows: int, width: int) -> int:
    """Beyond a quarter of the head's width, a tile's values would outweigh the head itself."""
    return Tiling(16, longest=max(width // 4, 32)).step(rows)


class Rows:
    #: The heads that a gradient of these rows reaches, and how many rows a tile has.
    heads: frozenset[Head] = frozenset()
    step = 1

    def make(self, at: Tensor, tile: Tile) -> Tensor:
        """The rows with these numbers."""
        raise NotImplementedError


class Tile:
    """What has been made for one run of rows, so that nothing is made twice."""

    def __init__(self) -> None:
        self.values: dict[tuple[Rows, Tensor], Tensor] = {}
        self.leaves: list[tuple[Head, Tensor, Tensor]] = []

    def value(self, rows: Rows, at: Tensor) -> Tensor:
        if (rows, at) not in self.values:
            self.values[rows, at] = rows.make(at, self)
        return self.values[rows, at]


class Head(Rows):
    """`linear(hidden, weight, bias)`."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.operands, self._numerics = (hidden, weight, bias), Numerics.current()
        self.step, self.wanted = rows_in_a_tile(*hidden.shape), (False, False, False)
        #: Whether the user may want the gradient of some value on the way from here to the loss.
        self.is_watched = False
        #: What the running backward has found for the operands, after autograd's number for it.
        self.found: dict[int, Gradients] = {}

    @property
    def heads(self) -> frozenset[Head]:  # type: ignore[override]
        return frozenset([self] if any(self.wanted) else [])

    def make(self, at: Tensor, tile: Tile) -> Tensor:
        hidden, weight, bias = self.operands
        with self._numerics.restored():
            value = torch.nn.functional.linear(hidden[at], weight, bias)
        if self.heads and torch.is_grad_enabled():
            tile.leaves.append((self, at, value.requires_grad_()))
        return value

    def zeros(self) -> Gradients:
        return [
            each.new_zeros(each.shape, dtype=sum_dtype(each.dtype))
            if each is not None and is_wanted
            else None
            for each, is_wanted in zip(self.operands, self.wanted, strict=True)
        ]

    def add_gradients(self, totals: Gradients, at: Tensor, grad: Tensor) -> None:
        (hidden, weight, _), (of_hidden, of_weight, of_bias) = self.operands, totals
        if of_hidden is not None:
            of_hidden.index_put_((at,), (grad @ weight).to(of_hidden.dtype), accumulate=True)
        if of_weight is not None:
            add_matmul(of_weight, grad.t(), hidden[at])
        if of_bias is not None:
            of_bias.add_(grad.sum(0, dtype=of_bias.dtype))


class Table(Rows):
    """A narrow operand, such as labels."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def make(self, at: Tensor, tile: Tile) -> Tensor:
        return self._matrix[at]


class Selection(Rows):
    def __init__(self, source: Rows, numbers: Tensor) -> None:
        self._source, self._numbers = source, numbers.reshape(-1)
        self.heads, self.step = source.heads, source.step

    def make(self, at: Tensor, tile: Tile) -> Tensor:
        return tile.value(self._source, self._numbers[at])


class Detached(Rows):
    def __init__(self, source: Rows) -> None:
        self._source, self.step = source, source.step

    def make(self, at: Tensor, tile: Tile) -> Tensor:
        return tile.value(self._source, at).detach()


class Operand(NamedTuple):
    rows: Rows
    #: How many of its dimensions count rows, and the sizes of the others.
    leading: int
    trailing: Sequence[int]


class Operation(Rows):
    """An operator that treats each row by itself. Its arguments keep their dimensions."""

    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        operands = [each for each in args if isinstance(each, Operand)]
        self._op, self._arguments, self._numerics = op, (args, kwargs), Numerics.current()
        self.heads = frozenset().union(*(each.rows.heads for each in operands))
        self.step = max(each.rows.step for each in operands)

    def results(self, at: Tensor, tile: Tile) -> list[Tensor]:
        def piece(value: Any) -> Any:
            if not isinstance(value, Operand):
                return value
            shape = *[1] * (value.leading - 1), len(at), *value.trailing
            return tile.value(value.rows, at).reshape(shape)

        args, kwargs = self._arguments
        with self._numerics.restored():
            return compat.tree_leaves(self._op(*map(piece, args), **kwargs))

    def make(self, at: Tensor, tile: Tile) -> Tensor:
        return self.results(at, tile)[0].reshape(len(at), -1)


@contextmanager
def _apart(has_gradients: bool) -> Iterator[None]:
    """The caller's autocast has had its say, and its checkpoint must not see what tiles save."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with compat.without_autocast(), torch.no_grad():
        if has_gradients:
            with compat.with_autograd(), hooks:
                yield
        else:
            yield


def whole(rows: Rows, like: Tensor, device: torch.device) -> Tensor:
    """All rows, laid out as `like`."""
    count = like.numel() // like.shape[-1]
    matrix = torch.empty(count, like.shape[-1], dtype=like.dtype, device=device)
    with _apart(has_gradients=False):
        for start in range(0, count, rows.step):
            at = torch.arange(start, min(start + rows.step, count), device=device)
            matrix[start : start + len(at)] = Tile().value(rows, at)
    if (value := matrix.view(like.shape)).stride() == like.stride():
        return value
    return torch.empty_like(like, device=device).copy_(value)


@dataclass(eq=False)
class Reduction:
    """An operation with narrow results: a few numbers for each row, or sums over all rows."""

    operation: Operation
    count: int
    device: torch.device
    #: For each result: its layout, and whether it is a sum. A mean is a sum of weighted terms.
    likes: Sequence[Tensor]
    are_sums: Sequence[bool]
    is_mean: bool
    #: The numbers of the rows that count, if all results are zero for the others.
    only: Tensor | None = None

    def run(self, grad: Tensor | None = None) -> tuple[list[Tensor], dict[Head, Gradients]]:
        """With a gradient of the first result, also the heads' gradients."""
        results = [
            torch.zeros(like.shape, dtype=sum_dtype(like.dtype), device=self.device)
            for like in self.likes
        ]
        totals = {head: head.zeros() for head in self.operation.heads if grad is not None}
        numbers = torch.arange(self.count, device=self.device) if self.only is None else self.only
        for at in picked_tiles(numbers, self.operation.step):
            self._run_tile(at, results, grad, totals)
        return [each.to(like.dtype) for each, like in zip(results, self.likes, strict=True)], totals

    def _run_tile(
        self, at: Tensor, results: list[Tensor], grad: Tensor | None, totals: dict[Head, Gradients]
    ) -> None:
        tile, share = Tile(), len(at) / self.count if self.is_mean else 1
        with _apart(has_gradients=grad is not None):
            pieces = self.operation.results(at, tile)
            tile.values.clear()
            with torch.no_grad():
                for result, piece, is_sum in zip(results, pieces, self.are_sums, strict=True):
                    if is_sum:
                        result.add_(piece.reshape(result.shape), alpha=share)
                    else:
                        matrix = result.view(self.count, -1)
                        matrix[at] = piece.reshape(len(at), -1).to(result.dtype)
            if grad is None or not pieces[0].requires_grad:
                return
            own = grad * share if self.are_sums[0] else grad.reshape(self.count, -1)[at]
            leaves = [leaf for *_, leaf in tile.leaves]
            found = torch.autograd.grad(
                pieces[0], leaves, own.reshape(pieces[0].shape), allow_unused=True
            )
        with _apart(has_gradients=False):
            for (head, rows, _), each in zip(tile.leaves, found, strict=True):
                if each is not None:
                    head.add_gradients(totals[head], rows, each)
