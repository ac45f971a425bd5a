"""Lets a dry run go through a region's operators once, and not for each block that shares it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardpass import compat
from shardpass.capture.compat import without_dispatch_modes
from shardpass.capture.direct_calls import only_computes
from shardpass.capture.lowering import Lowered
from shardpass.passes.compat import storage_id

from .fake_mode import MostlyFakeMode


class _Result(NamedTuple):
    #: The first of the inputs, and then of the results, that has the same memory.
    memory: int
    elements: int
    dtype: torch.dtype
    layout: tuple[Any, ...]


class RegionShapes:
    def __init__(self, mode: MostlyFakeMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, list[_Result] | None] = {}

    def run(self, lowered: Lowered, inputs: list[Any], is_backward: bool) -> Any:
        key = lowered, *map(_signature, inputs)
        if known := self._known.get(key):
            return self._like(known, inputs)
        results = lowered.run(list(inputs), is_backward)
        if key not in self._known:
            # Results that have values may steer eager code, so those are always computed.
            is_plain = all(compat.is_fake(r) and r.device == self._mode.device for r in results)
            may_skip = is_plain and only_computes(lowered.module.graph)
            self._known[key] = _describe(results, inputs) if may_skip else None
        return results

    def _like(self, known: Sequence[_Result], inputs: Sequence[Any]) -> list[Tensor]:
        results, storages = [], dict[int, Tensor]()
        for memory, elements, dtype, layout in known:
            if memory < len(inputs):
                results.append(inputs[memory].as_strided(*layout))
                continue
            with without_dispatch_modes():
                if memory not in storages:
                    storages[memory] = torch.empty(elements, dtype=dtype, device="meta")
                results.append(self._mode.hollow(storages[memory].as_strided(*layout)))
        return results


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _signature(value: Any) -> Hashable:
    return (type(value), value.dtype, _layout(value)) if isinstance(value, Tensor) else repr(value)


def _describe(results: Sequence[Tensor], inputs: Sequence[Any]) -> list[_Result] | None:
    values, described = [*inputs, *results], []
    memories = [storage_id(value) if isinstance(value, Tensor) else None for value in values]
    for result in results:
        first = memories.index(storage_id(result))
        elements = result.untyped_storage().nbytes() // result.itemsize
        if values[first].dtype != result.dtype or not isinstance(elements, int):
            return None
        described.append(_Result(first, elements, result.dtype, _layout(result)))
    return described
