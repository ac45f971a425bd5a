"""Pairs a model's state with what a file holds, or says by name why they do not fit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.passes.errors import ShardpassError

from .adapters import adapter_keys, is_adapter
from .hugging_face import under_model_keys
from .meta import places_in
from .names import listed, plain_name
from .stored import StoredTensor


def match(
    model: nn.Module, entries: Mapping[str, Any], saved: Mapping[str, Any], path: Path, strict: bool
) -> tuple[dict[str, Any], list[str]]:
    """What to read for `entries`, the model's `state_dict(keep_vars=True)`, and what is missing.

    Of tied weights, the file needs only one, and only one is read.
    """
    wanted = {plain_name(name): value for name, value in entries.items()}
    if is_adapter(path):
        keys = adapter_keys(model, entries, path)
        saved = {keys.get(key, key): stored for key, stored in saved.items()}
        wanted = {name: wanted[name] for name in keys.values()}
    else:
        saved = under_model_keys(model, wanted, saved)
    pairs, filled = {}, set()
    for name, value in entries.items():
        stored = saved.pop(plain_name(name), None)
        if stored is not None and not (isinstance(value, Tensor) and id(value) in filled):
            _check_fit(name, value, stored, path)
            pairs[name] = stored
            filled.add(id(value))
    unfilled = [name for name, value in entries.items() if id(value) not in filled]
    missing = [name for name in unfilled if plain_name(name) in wanted]
    unexpected = _unexpected(model, saved)
    if strict and (missing or unexpected):
        faults = [f"lacks {listed(missing)}"] if missing else []
        faults += [f"has {listed(unexpected)}, which the model does not"] if unexpected else []
        raise ShardpassError(
            f"{path} {', and '.join(faults)}. Build the model as it was saved, or pass "
            "strict=False to load the keys that both have."
        )
    if not pairs:
        raise ShardpassError(f"{path} has none of the model's keys, such as {listed(missing)}.")
    if empty := [name for name in unfilled if getattr(entries[name], "is_meta", False)]:
        raise ShardpassError(
            f"{path} lacks {listed(empty)}, which would stay on the meta device. Call "
            "shardpass.materialize(model) before loading."
        )
    return pairs, missing


def _unexpected(model: nn.Module, left_over: Mapping[str, Any]) -> list[str]:
    # Older files hold buffers that their models have since stopped saving.
    unsaved = {plain_name(place.name) for place in places_in(model) if not place.is_saved}
    harmless = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [
        key
        for key, stored in left_over.items()
        if isinstance(stored, StoredTensor)
        and key not in unsaved
        and not any(re.search(pattern, key) for pattern in harmless)
    ]


def is_extra_state(name: str) -> bool:
    """From `get_extra_state`, so of any type or shape."""
    return name.rpartition(".")[2] == "_extra_state"


def _check_fit(name: str, value: Any, stored: Any, path: Path) -> None:
    if is_extra_state(name) or not (isinstance(value, Tensor) and isinstance(stored, StoredTensor)):
        return
    if stored.shape != value.shape:
        raise ShardpassError(
            f"{name!r} has the shape {stored.shape} in {path}, and {tuple(value.shape)} in the "
            "model. Build the model as it was saved."
        )
    # Another precision is usual. Integers for real numbers are quantized, and need their scales.
    is_quantized = value.is_floating_point() and not stored.dtype.is_floating_point
    if is_quantized or not torch.can_cast(stored.dtype, value.dtype):
        raise ShardpassError(
            f"{name!r} is of {stored.dtype} in {path}, and of {value.dtype} in the model. Build "
            "the model as it was saved."
        )
