"""How the outputs of Dynamo's graph map to the results of the graph that runs.

An autograd Function cannot return tensors that share memory with each other or with its inputs
and still allow writes to them. So the graph returns the base and the view's geometry, and the
view is made outside, where autograd sees it. A view of a weight thereby becomes a stand-in.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardpass.passes.compat import storage_id

from .compat import view_base


class CannotCapture(Exception):
    """This graph must run eagerly. The message says why."""


@dataclass(frozen=True)
class Output:
    #: Whether `index` counts the graph's inputs instead of its results.
    is_input: bool
    index: int
    #: For a view: the result where its sizes, strides and offset begin, and its dimensions.
    geometry: tuple[int, int] | None = None
    is_detached: bool = False


@dataclass(frozen=True)
class OutputLayout:
    outputs: list[Output]
    #: For each tensor among the results: the output that it is, and whether it is only its base.
    origins: dict[int, tuple[int, bool]]

    def assemble(self, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        values = []
        for output in self.outputs:
            value = (inputs if output.is_input else results)[output.index]
            if output.is_detached:
                value = value.detach()
            if output.geometry:
                start, ndim = output.geometry
                *numbers, offset = results[start : start + 2 * ndim + 1]
                offset += value.storage_offset()
                value = value.as_strided(numbers[:ndim], numbers[ndim:], offset)
            values.append(value)
        return tuple(values)


def lay_out(
    inputs: Sequence[Any], weights: Collection[int], outputs: Sequence[Any]
) -> tuple[OutputLayout, list[Any]]:
    """The layout for traced outputs, and the results that the graph must return for it."""
    tensors = {i: value for i, value in enumerate(inputs) if isinstance(value, Tensor)}
    by_identity = {id(value): i for i, value in tensors.items()}
    by_storage = {storage_id(value): i for i, value in tensors.items()}
    distinct = {id(o): o for o in outputs if isinstance(o, Tensor) and o.requires_grad}
    sharers = Counter(id(view_base(output)) for output in distinct.values())
    results: list[Any] = []
    positions: dict[int, int] = {}
    origins: dict[int, tuple[int, bool]] = {}

    def result(value: Any, position: int) -> int:
        if id(value) not in positions:
            positions[id(value)] = len(results)
            origins[len(results)] = (position, value is not outputs[position])
            results.append(value)
        return positions[id(value)]

    def view(value: Tensor, base: Tensor, is_input: bool, index: int) -> Output:
        if value.dtype != base.dtype or value.is_conj() or value.is_neg():
            raise CannotCapture("it returns a view that reinterprets another tensor")
        geometry = (len(results), value.ndim)
        results.extend((*value.shape, *value.stride()))
        results.append(value.storage_offset() - base.storage_offset())
        return Output(is_input, index, geometry, is_detached=not value.requires_grad)

    def place(position: int, value: Any) -> Output:
        if not isinstance(value, Tensor):
            return Output(False, result(value, position))
        if type(value) is not type(next(iter(tensors.values()))) or value.is_sparse:
            raise CannotCapture(f"it returns a {type(value).__name__} that is not dense and plain")
        if id(value) in by_identity:
            return Output(True, by_identity[id(value)])
        base = view_base(value)
        index = by_identity.get(id(base), by_storage.get(storage_id(value)))
        if index is not None and (index in weights or value.requires_grad):
            return view(value, tensors[index], True, index)
        if value is not base and value.requires_grad and sharers[id(base)] > 1:
            return view(value, base, False, result(base, position))
        return Output(False, result(value, position))

    return OutputLayout([place(*pair) for pair in enumerate(outputs)], origins), results
