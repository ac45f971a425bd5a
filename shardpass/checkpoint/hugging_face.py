"""Hugging Face's files under the keys of a live transformers model.

The files may lack the base model's prefix, use older names, or hold apart what the model has
fused, such as experts. transformers knows how to turn a model's state into its files; run on meta
tensors, that shows which box of which weight each stored tensor is.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardpass.sharding.boxes import Box

from . import compat
from .stored import StoredTensor

_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class _Patch(NamedTuple):
    """Where a stored tensor lies in a weight."""

    key: str
    shape: tuple[int, ...]
    box: Box
    #: The weight's dimension for each stored one; `None` for those of size 1.
    dims: tuple[int | None, ...]


def under_model_keys(
    model: nn.Module, entries: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """`saved` with the keys of `entries` wherever they can be had. Other models get it as it is."""
    transformers = sys.modules.get("transformers")
    if not transformers or (entries.keys() <= saved.keys() and not _misfits(entries, saved)):
        return dict(saved)
    base: Any = getattr(model, "get_base_model", lambda: model)()
    if not isinstance(base, transformers.PreTrainedModel):
        return dict(saved)
    # PEFT wraps the model, and each layer that it adapts.
    wrapper = next(f"{name}." for name, module in model.named_modules() if module is base)
    names = {name.removeprefix(wrapper).replace(".base_layer.", "."): name for name in entries}
    found = _converted(base, {key: entries[name] for key, name in names.items()}, saved)
    converted = {names.get(key, key): stored for key, stored in found.items()}
    return max(
        dict(saved),
        converted,
        key=lambda spelling: (len(entries.keys() & spelling), -len(_misfits(entries, spelling))),
    )


def _misfits(entries: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, value in entries.items()
        if isinstance(value, Tensor) and isinstance(stored := saved.get(name), StoredTensor)
        if stored.shape != value.shape
    ]


def _converted(model: Any, entries: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    patches = _patches(model, entries)
    known = {*entries, *(patch.key for own in patches.values() for patch in own)}
    saved = {key if key in known else _modern(key): value for key, value in saved.items()}
    prefix = f"{model.base_model_prefix}."
    spellings = [
        saved,
        {key if key in known else prefix + key: value for key, value in saved.items()},
        {key.removeprefix(prefix): value for key, value in saved.items()},
    ]
    found = max(spellings, key=lambda spelling: len(known & spelling.keys()))
    for name, own in patches.items():
        shape = tuple(entries[name].shape)
        is_covered = sum(patch.box.numel for patch in own) == Box.whole(shape).numel
        is_stored = all(getattr(found.get(p.key), "shape", None) == p.shape for p in own)
        if name not in found and is_covered and is_stored:
            found[name] = _Patchwork(shape, [(patch, found.pop(patch.key)) for patch in own])
    for name in _misfits(entries, found):
        found[name] = _transposed(model, name, found[name], tuple(entries[name].shape))
    return found


def _transposed(
    model: Any, name: str, stored: StoredTensor, shape: tuple[int, ...]
) -> StoredTensor:
    """Some conversions, in either direction, transpose whatever lacks the model's shape."""
    hollow = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    for patch in _patches(model, {name: hollow}).get(name, ()):
        if patch.shape == shape and patch.box.numel == hollow.numel():
            dims = [patch.dims.index(d) if d in patch.dims else None for d in range(hollow.ndim)]
            whole = _Patch(name, stored.shape, Box.whole(shape), tuple(dims))
            return _Patchwork(shape, [(whole, stored)])
    return stored


def _modern(key: str) -> str:
    for old, new in _OLD_ENDINGS.items():
        if key.endswith(old):
            return key.removesuffix(old) + new
    return key


class _ViewsOnly(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.contiguous, Tensor.clone):
            return args[0]
        return func(*args, **(kwargs or {}))


def _patches(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, list[_Patch]]:
    weights = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for name, value in entries.items()
        if isinstance(value, Tensor) and value.numel()
    }
    names = {weight.untyped_storage(): name for name, weight in weights.items()}
    with _ViewsOnly():
        as_saved = compat.as_transformers_saves(model, dict(weights))
    patches: dict[str, list[_Patch]] = {}
    for key, view in as_saved.items():
        # What is computed from weights has a storage of its own, and is reported as missing.
        name = names.get(view.untyped_storage())
        if name is not None and (patch := _locate(key, view, weights[name])):
            patches.setdefault(name, []).append(patch)
    return patches


def _locate(key: str, view: Tensor, weight: Tensor) -> _Patch | None:
    """`None` if the view is no box of the weight, as after a reshape."""
    dim_of = {weight.stride(dim): dim for dim in range(weight.ndim) if weight.size(dim) > 1}
    sizes = [1] * weight.ndim
    dims: list[int | None] = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size > 1 and stride not in dim_of:
            return None
        dims.append(dim_of[stride] if size > 1 else None)
        if size > 1:
            sizes[dim_of[stride]] = size
    start = np.unravel_index(int(view.storage_offset()), weight.shape)
    box = Box.of([int(index) for index in start], sizes)
    if box.overlap(Box.whole(weight.shape)).numel != view.numel():
        return None
    return _Patch(key, tuple(view.shape), box, tuple(dims))


class _Patchwork(StoredTensor):
    def __init__(self, shape: tuple[int, ...], patches: list[tuple[_Patch, StoredTensor]]) -> None:
        self.shape, self.dtype, self._patches = shape, patches[0][1].dtype, patches

    def read_into(self, out: Tensor, box: Box) -> None:
        for patch, stored in self._patches:
            common = box.overlap(patch.box)
            if common.numel:
                target, inner = common.view(out, box), _within(patch, common)
                strides = [1 if dim is None else target.stride(dim) for dim in patch.dims]
                stored.read_into(target.as_strided(inner.sizes, strides), inner)

    def verify(self, box: Box) -> None:
        for patch, stored in self._patches:
            if (common := box.overlap(patch.box)).numel:
                stored.verify(_within(patch, common))


def _within(patch: _Patch, box: Box) -> Box:
    """A box of the weight as a box of the stored tensor."""
    return Box.of(
        [0 if dim is None else box.offsets[dim] - patch.box.offsets[dim] for dim in patch.dims],
        [1 if dim is None else box.sizes[dim] for dim in patch.dims],
    )
