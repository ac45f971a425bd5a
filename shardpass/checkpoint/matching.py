"""Pairs a model's state with what a file holds, or says by name why they do not fit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.errors import ShardpassError

from .adapters import adapter_keys, is_adapter
from .compat import may_be_unused
from .hugging_face import Pretrained
from .meta import places_in
from .names import listed, plain_name
from .stored import StoredTensor, StoredTree

# PyTorch's own `load_state_dict` takes these too.
_WEIGHT_NORM = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
_FORM_OF_A_WEIGHT = re.compile(r"(|.*?\.)(parametrizations\.weight\..*|q?weight(_[^.]*)?)")
_DEQUANTIZE = (
    "The weights would be wrong without them. Quantize the model in the same way before "
    "shard_compile, or convert the file to weights that are not quantized."
)


def match(
    model: nn.Module,
    entries: Mapping[str, Any],
    stored: Mapping[str, Any],
    source: StoredTree,
    strict: bool,
) -> tuple[dict[str, Any], list[str]]:
    """What to read for `entries`, the model's `state_dict(keep_vars=True)`, and what is missing.

    `stored` is the part of `source` that has the weights. Of tied weights it needs only one.
    """
    path, library = source.path, Pretrained(model)
    wanted = {plain_name(name): value for name, value in entries.items()}
    if is_adapter(path):
        keys = adapter_keys(model, entries, path)
        saved = {keys.get(key, key): value for key, value in stored.items()}
        wanted = {name: wanted[name] for name in keys.values()}
    else:
        saved = library.under_model_keys(wanted, stored, is_pretrained=source.config is not None)
        saved = {_spelled_as(wanted, key): value for key, value in saved.items()}
    pairs = {name: saved.pop(plain_name(name)) for name in entries if plain_name(name) in saved}
    filled = {id(entries[name]) for name in pairs if isinstance(entries[name], Tensor)}
    missing = [
        name
        for name, value in entries.items()
        if name not in pairs and id(value) not in filled and plain_name(name) in wanted
    ]
    unused = _unused(model, saved, stored)
    _refuse_to_drop_scales(model, pairs, entries, unused, stored, source)
    _refuse_other_forms(unused, missing, path)
    for name, value in pairs.items():
        _check_fit(name, entries[name], value, path)
    lacking = [name for name in missing if not library.may_be_missing(plain_name(name))]
    if strict and (lacking or unused):
        faults = [f"lacks {listed(lacking)}"] if lacking else []
        if unused:
            faults.append(f"has {listed(unused)}, which the model does not")
        raise ShardpassError(
            f"{path} {', and '.join(faults)}. Build the model as it was saved, or pass "
            "strict=False to load the keys that both have."
        )
    if not pairs:
        raise ShardpassError(f"{path} has none of the model's keys, such as {listed(missing)}.")
    return pairs, missing


def _spelled_as(wanted: Mapping[str, Any], key: str) -> str:
    module, dot, last = key.rpartition(".")
    newer = module + dot + _WEIGHT_NORM.get(last, last)
    return newer if newer in wanted else key


def _unused(model: nn.Module, left_over: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """Under the keys that they have in the file."""
    # Older files hold buffers that their models have since stopped saving.
    unsaved = {plain_name(place.name) for place in places_in(model) if not place.is_saved}
    in_file = {id(value): key for key, value in stored.items()}
    return [
        in_file.get(id(value), key)
        for key, value in left_over.items()
        if isinstance(value, StoredTensor) and key not in unsaved and not may_be_unused(model, key)
    ]


def _refuse_to_drop_scales(
    model: nn.Module,
    pairs: Mapping[str, Any],
    entries: Mapping[str, Any],
    unused: list[str],
    stored: Mapping[str, Any],
    source: StoredTree,
) -> None:
    """Even with `strict=False`: what a file has beyond the model may say what its weights mean."""
    used = stored.keys() - set(unused)
    if companions := [key for key in unused if _belongs_to_a_weight(key, used)]:
        raise ShardpassError(
            f"{source.path} has {listed(companions)} beside the weights that these belong to, and "
            f"the model has no place for them. {_DEQUANTIZE}"
        )
    is_widened = any(
        _is_narrow_float(value) and not _is_narrow_float(entries[name])
        for name, value in pairs.items()
    )
    is_quantized = (source.config or {}).get("quantization_config")
    if unused and (is_widened or (is_quantized and not getattr(model, "is_quantized", False))):
        raise ShardpassError(
            f"{source.path} is quantized, and the model has no place for {listed(unused)}, which "
            f"may be its scales. {_DEQUANTIZE}"
        )


def _refuse_other_forms(unused: list[str], missing: list[str], path: Path) -> None:
    """Even with `strict=False`: a weight that only one side has quantized, pruned or normalized."""

    def layer_of(key: str) -> str | None:
        found = _FORM_OF_A_WEIGHT.fullmatch(plain_name(key))
        return found and found[1]

    lacking = {layer_of(name): name for name in missing}
    for key in unused:
        if (layer := layer_of(key)) is not None and layer in lacking:
            raise ShardpassError(
                f"{path} has {key!r}, and the model has that weight in another form, as "
                f"{lacking[layer]!r}. Build the model as it was saved, or load the file before "
                "you change its layers."
            )


def _belongs_to_a_weight(key: str, used: set[str]) -> bool:
    """As `q.weight_scale` and `q.weight.absmax` do to `q.weight`."""
    return any(
        key[: cut.start()] in used
        and (key[: cut.start()].endswith("weight") or "scale" in key[cut.start() :])
        for cut in re.finditer("[._]", key)
    )


def _is_narrow_float(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor | StoredTensor)
    return is_tensor and value.dtype.is_floating_point and value.dtype.itemsize == 1


def is_extra_state(name: str) -> bool:
    """Of any type or shape: from `get_extra_state`, or the JSON text that bitsandbytes saves."""
    return name.rpartition(".")[2] == "_extra_state" or ".quant_state.bitsandbytes__" in name


def _check_fit(name: str, value: Any, stored: Any, path: Path) -> None:
    if is_extra_state(name) or not (isinstance(value, Tensor) and isinstance(stored, StoredTensor)):
        return
    if stored.shape != value.shape:
        raise ShardpassError(
            f"{name!r} has the shape {stored.shape} in {path}, and {tuple(value.shape)} in the "
            "model. Build the model as it was saved."
        )
    # Another precision is usual. But integers for real numbers are quantized, and so is a model's
    # float8: both need their scales.
    is_quantized = value.is_floating_point() and not stored.dtype.is_floating_point
    is_quantized |= _is_narrow_float(value) and stored.dtype != value.dtype
    if is_quantized or not torch.can_cast(stored.dtype, value.dtype):
        raise ShardpassError(
            f"{name!r} is of {stored.dtype} in {path}, and of {value.dtype} in the model. Build "
            "the model as it was saved."
        )
