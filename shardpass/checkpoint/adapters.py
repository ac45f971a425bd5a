"""PEFT's adapters: their files under the keys of the live model, and their first values."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.errors import ShardpassError

from .names import plain_name
from .sources import read_settings

_CONFIG = "adapter_config.json"
# Any other setting may change what the same weights compute. These describe the run or the first
# values, or show in the keys and shapes.
_FREE_SETTINGS = re.compile(
    r"auto_mapping|base_model_name_or_path|revision|peft_version|task_type|inference_mode|"
    r"runtime_config|.*dropout|target_modules|target_parameters|exclude_modules|modules_to_save|"
    r"layers_to_transform|layers_pattern|r|rank_pattern|prompt_tuning_init.*|tokenizer_.*|"
    r"megatron_.*|eva_config|qalora_group_size|fan_in_fan_out"
)
# Others, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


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
    saved = read_settings(file)
    own = json.loads(json.dumps(config.to_dict(), default=str))
    for key in sorted(saved.keys() & own.keys(), key=lambda key: (key != "peft_type", key)):
        theirs, ours = saved[key], own[key]
        is_plain = key.startswith("init_") and theirs in _PLAIN_INITS and ours in _PLAIN_INITS
        if (theirs or None) != (ours or None) and not (is_plain or _FREE_SETTINGS.fullmatch(key)):
            raise ShardpassError(
                f"{file} has {key}={theirs!r}, and the model's adapter {ours!r}. Build the "
                "adapter from peft.PeftConfig.from_pretrained(folder)."
            )


def adapter_initializers(model: nn.Module) -> dict[nn.Module, list[Callable[[Any], None]]]:
    """What the modules of adapters run instead of their own initialisation.

    Their `nn.Linear`s would otherwise start at random, where an adapter must start with no effect.
    """
    holders = [m for m in model.modules() if getattr(m, "peft_config", None)]
    configs: dict[str, Any] = {k: v for m in holders for k, v in m.peft_config.items()}  # type: ignore[union-attr, operator]

    def start_lora(layer: Any) -> None:
        for name in (*layer.lora_A, *layer.lora_embedding_A):
            if (how := getattr(configs.get(name), "init_lora_weights", None)) in (True, "gaussian"):
                layer.reset_lora_parameters(name, how)
            elif how is False and name in layer.lora_A:
                layer.lora_A[name].reset_parameters()
                layer.lora_B[name].reset_parameters()

    found: dict[nn.Module, list[Callable[[Any], None]]] = {}
    for layer in model.modules():
        if hasattr(layer, "base_layer") and (names := getattr(layer, "adapter_layer_names", ())):
            found[layer] = [start_lora] if hasattr(layer, "reset_lora_parameters") else []
            parts = [child for name, child in layer.named_children() if name in names]
            found |= {module: [] for part in parts for module in part.modules()}
    return found
