"""Stored tensors that a library converts on loading, read so that a rank reads only its part.

The conversion first runs on meta tensors. Where it only slices, transposes and joins, that shows
which box of which stored tensor each part of a result is. Any other is run when the result is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardpass.runtime.compat import version_of
from shardpass.sharding.boxes import Box

from .stored import StoredTensor

Conversion = Callable[[list[Tensor]], dict[str, Tensor]]


def converted(
    convert: Conversion, sources: Sequence[StoredTensor], dtype: torch.dtype
) -> dict[str, StoredTensor]:
    """The results of `convert`, which is to be given the sources in `dtype`."""

    def hollow() -> list[Tensor]:
        return [torch.empty(each.shape, dtype=dtype, device="meta") for each in sources]

    results: dict[str, StoredTensor] = {
        name: _Computed(convert, sources, dtype, name, tuple(value.shape))
        for name, value in convert(hollow()).items()
    }
    tracer = _Tracer(inputs := hollow(), sources)
    with suppress(RuntimeError):  # a `view` may need the copy that the tracer leaves out
        with tracer:
            traced = convert(inputs)
        results |= {name: found for name, v in traced.items() if (found := tracer.stored_as(v))}
    return results


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], sources: Sequence[StoredTensor]) -> None:
        super().__init__()
        self._known = {t.untyped_storage(): (t, s) for t, s in zip(inputs, sources, strict=True)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.contiguous, Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func in (torch.cat, torch.stack) and args and result.is_contiguous():
            dim = (args[1] if args[1:] else (kwargs or {}).get("dim", 0)) % result.ndim
            parts = [each.unsqueeze(dim) if func is torch.stack else each for each in args[0]]
            stored: list[Any] = list(map(self.stored_as, parts))
            if all(stored):
                self._known[result.untyped_storage()] = result, _Joined(stored, dim)
        return result

    def stored_as(self, view: Tensor) -> StoredTensor | None:
        """`None` unless it is a box of a known tensor, which a reshaped one is not."""
        if view.untyped_storage() not in self._known or not view.numel():
            return None
        base, stored = self._known[view.untyped_storage()]
        if version_of(base) or view.dtype != base.dtype:
            return None
        dim_of = {base.stride(dim): dim for dim in range(base.ndim) if base.size(dim) > 1}
        dims: list[int | None] = [None] * base.ndim
        for dim, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
            if size > 1:
                if stride not in dim_of:
                    return None
                dims[dim_of[stride]] = dim
        start = np.unravel_index(int(view.storage_offset()), base.shape)
        found = _View(stored, tuple(view.shape), [int(index) for index in start], dims)
        inside = found.in_source(Box.whole(view.shape)).overlap(Box.whole(base.shape))
        return found if inside.numel == view.numel() else None


class _View(StoredTensor):
    """`dims` has the view's dimension for each of the source's, or `None` for a single index."""

    def __init__(
        self, source: StoredTensor, shape: tuple[int, ...], start: list[int], dims: list[int | None]
    ) -> None:
        self.shape, self.dtype = shape, source.dtype
        self._source, self._start, self._dims = source, start, dims

    def in_source(self, box: Box) -> Box:
        offsets = [0 if dim is None else box.offsets[dim] for dim in self._dims]
        return Box.of(
            [start + offset for start, offset in zip(self._start, offsets, strict=True)],
            [1 if dim is None else box.sizes[dim] for dim in self._dims],
        )

    def read_into(self, out: Tensor, box: Box) -> None:
        if box.numel:
            inner = self.in_source(box)
            strides = [1 if dim is None else out.stride(dim) for dim in self._dims]
            self._source.read_into(out.as_strided(inner.sizes, strides), inner)

    def verify(self, box: Box) -> None:
        if box.numel:
            self._source.verify(self.in_source(box))


class _Joined(StoredTensor):
    def __init__(self, parts: Sequence[StoredTensor], dim: int) -> None:
        self._parts, end, first = [], 0, parts[0].shape
        for part in parts:
            offsets = [end if each == dim else 0 for each in range(len(first))]
            self._parts.append((Box.of(offsets, part.shape), part))
            end += part.shape[dim]
        self.shape, self.dtype = (*first[:dim], end, *first[dim + 1 :]), parts[0].dtype

    def read_into(self, out: Tensor, box: Box) -> None:
        for place, part in self._parts:
            if (common := box.overlap(place)).numel:
                part.read_into(common.view(out, box), _relative(common, place))

    def verify(self, box: Box) -> None:
        for place, part in self._parts:
            if (common := box.overlap(place)).numel:
                part.verify(_relative(common, place))


def _relative(box: Box, to: Box) -> Box:
    return Box.of([a - b for a, b in zip(box.offsets, to.offsets, strict=True)], box.sizes)


class _Computed(StoredTensor):
    def __init__(
        self,
        convert: Conversion,
        sources: Sequence[StoredTensor],
        cast_to: torch.dtype,
        name: str,
        shape: tuple[int, ...],
    ) -> None:
        self.shape, self.dtype = shape, sources[0].dtype
        self._convert, self._sources, self._cast_to, self._name = convert, sources, cast_to, name

    def read_into(self, out: Tensor, box: Box) -> None:
        inputs = [source.read().to(self._cast_to) for source in self._sources]
        out.copy_(box.view(self._convert(inputs)[self._name]))

    def verify(self, box: Box) -> None:
        for source in self._sources:
            source.verify(Box.whole(source.shape))
