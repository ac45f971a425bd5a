"""A training batch for a model whose factory gives none."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.errors import ShardpassError

_IMAGE_SIDE = 224
_LABEL_FOR_EACH_TOKEN = ("LM", "LMHeadModel", "ConditionalGeneration", "TokenClassification")


def guess_inputs(model: nn.Module, batch: int, seq: int | None) -> Any:
    # PEFT's wrappers pass their arguments on.
    base: Any = getattr(model, "get_base_model", lambda: model)()
    first = next((m for m in model.modules() if any(True for _ in m.parameters(False))), None)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    if hasattr(base, "main_input_name"):
        return _for_transformers(base, batch, seq, dtype)
    if isinstance(first, nn.Embedding):
        return _tokens(batch, seq)
    if isinstance(first, nn.Linear):
        return torch.empty(batch, *([seq] if seq else []), first.in_features, dtype=dtype)
    raise _unknown(model)


def _for_transformers(model: Any, batch: int, seq: int | None, dtype: torch.dtype) -> Any:
    config, name, main = model.config, type(model).__name__, model.main_input_name
    if main == "input_ids":
        inputs = {main: _tokens(batch, seq)}
    elif main == "pixel_values":
        size = getattr(config, "image_size", _IMAGE_SIDE)
        sides = size if isinstance(size, (list, tuple)) else (size, size)
        inputs = {main: torch.empty(batch, getattr(config, "num_channels", 3), *sides, dtype=dtype)}
    elif main == "input_values":
        inputs = {main: _tokens(batch, seq).to(dtype)}
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        inputs = {main: torch.empty(batch, config.num_mel_bins, frames, dtype=dtype)}
    else:
        raise _unknown(model)
    accepted = inspect.signature(model.forward).parameters
    if "labels" in accepted and name.endswith(_LABEL_FOR_EACH_TOKEN):
        inputs["labels"] = _tokens(batch, seq)
    elif "labels" in accepted and name.endswith("Classification"):
        inputs["labels"] = torch.zeros(batch, dtype=torch.long)
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _tokens(batch, seq)
    return inputs


def with_padding(model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The mask has no values, so the model cannot find that it hides nothing."""
    ids = kwargs.get("input_ids", args[0] if args else None)
    base: Any = getattr(model, "get_base_model", lambda: model)()
    if ids is None or "attention_mask" not in inspect.signature(base.forward).parameters:
        raise ShardpassError(
            f"--padded needs a model that takes input_ids and attention_mask. For a "
            f"{type(model).__name__}, let a factory's inputs have the mask."
        )
    return {"attention_mask": torch.ones_like(ids), **kwargs}


def _tokens(batch: int, seq: int | None) -> Tensor:
    if seq is None:
        raise ShardpassError("This model takes sequences. Give their length with --seq.")
    return torch.zeros(batch, seq, dtype=torch.long)


def _unknown(model: nn.Module) -> ShardpassError:
    return ShardpassError(
        f"Cannot tell what inputs a {type(model).__name__} takes. Pass package.module:factory, "
        "where the factory returns (model, inputs), and inputs(batch, seq) a tuple or a dict."
    )
