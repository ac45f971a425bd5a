"""A PEFT adapter's file under the keys of the live model, which also has the adapter's name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.passes.errors import ShardpassError

from .names import plain_name

_CONFIG = "adapter_config.json"
# These change what the same weights compute.
_SETTINGS = ("peft_type", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


def is_adapter(file: Path) -> bool:
    return file.stem == "adapter_model" and file.with_name(_CONFIG).is_file()


def adapter_keys(model: nn.Module, entries: Mapping[str, Any], file: Path) -> dict[str, str]:
    """For each key that the file should have, the model's. It fills the active adapter."""
    holder: Any = next((m for m in model.modules() if getattr(m, "peft_config", None)), None)
    if holder is None:
        raise ShardpassError(
            f"{file.parent} holds a PEFT adapter, and the model has none. Before shard_compile, "
            "add one with peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))."
        )
    import peft

    active = holder.active_adapters
    name = (active() if callable(active) else active)[0]
    config = holder.peft_config[name]
    _check_settings(config, file.with_name(_CONFIG))
    prefix = plain_name(next(f"{n}." for n, m in model.named_modules() if m is holder)).lstrip(".")
    if config.is_prompt_learning:
        return {"prompt_embeddings": f"{prefix}prompt_encoder.{name}.embedding.weight"}
    hollow = {
        plain_name(key).removeprefix(prefix): torch.empty(value.shape, device="meta")
        for key, value in entries.items()
        if isinstance(value, Tensor)
    }
    keys = {id(tensor): prefix + key for key, tensor in hollow.items()}
    saved = peft.get_peft_model_state_dict(holder, dict(hollow), name, save_embedding_layers=False)
    # A model into which the adapter was injected writes the keys that a PeftModel would have.
    outer = "" if isinstance(holder, peft.PeftModel) else "base_model.model."
    return {outer + key: keys[id(tensor)] for key, tensor in saved.items() if id(tensor) in keys}


def _check_settings(config: Any, file: Path) -> None:
    try:
        saved = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ShardpassError(f"{file} is no JSON object ({error}). Copy it again.") from error
    for key in _SETTINGS:
        if key in saved and saved[key] != (ours := getattr(config, key, saved[key])):
            raise ShardpassError(
                f"{file} has {key}={saved[key]!r}, and the model's adapter {ours!r}. Build the "
                "adapter from peft.PeftConfig.from_pretrained(folder)."
            )
