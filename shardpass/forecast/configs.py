"""From a Hugging Face name, a folder or a file to a config of transformers' own code."""

from __future__ import annotations

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from shardpass.errors import ShardpassError

from . import limits

_FORMS = "a Hugging Face name, a folder, a config.json or package.module:factory"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# Keys that make transformers import or fetch code: a model's own, or kernels from the hub.
_NAMES_CODE = re.compile(r"auto_map|custom_\w+|_?(attn|experts)_implementation\w*")
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ShardpassError(
            "A name, folder or config needs transformers: pip install 'shardpass[transformers]'."
        ) from error
    transformers.logging.set_verbosity(logging.CRITICAL)
    return transformers


def read_config(spec: str) -> Any:
    transformers = import_transformers()
    fields = _fields_in(_file_of(spec), spec)
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        raise ShardpassError(f'{spec} has no "model_type", so it is no model\'s config.')
    if kind not in transformers.CONFIG_MAPPING:
        raise ShardpassError(
            f"{spec} has the model_type {kind!r:.80}, which transformers "
            f"{transformers.__version__} does not have. No remote code is run: build the model "
            "in a factory, and pass package.module:factory."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(fields))
    except Exception as error:
        raise ShardpassError(f"{spec} is malformed: {type(error).__name__}: {error}") from error
    text = config.get_text_config()
    for key in _SIZES:
        if isinstance(size := getattr(text, key, None), int) and size < 1:
            raise ShardpassError(f"{spec} is malformed: {key} is {size}, and must be positive.")
    text.use_cache = config.use_cache = False  # as in training
    return config


def _file_of(spec: str) -> Path:
    path = Path(os.path.expanduser(spec))
    if spec and os.path.isdir(path):
        if not os.path.exists(path / "config.json"):
            raise ShardpassError(f"The folder {spec} has no config.json.")
        return path / "config.json"
    if spec and os.path.exists(path):
        return path
    if spec.lower().endswith(".json") or not _HUB_NAME.fullmatch(spec):
        raise ShardpassError(f"There is no file or folder {spec!r}. Pass {_FORMS}.")
    return _download(spec)


def _download(name: str) -> Path:
    import huggingface_hub as hub

    hub.logging.set_verbosity(logging.CRITICAL)
    hub.utils.disable_progress_bars()
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except hub.errors.GatedRepoError as error:
        raise ShardpassError(
            f"The model {name!r} is gated. Log in with `hf auth login`, or pass its config.json."
        ) from error
    except Exception as error:
        raise ShardpassError(
            f"Unknown model {name!r}: it is no file or folder, and Hugging Face gave no "
            f"config.json for it ({type(error).__name__}). Pass {_FORMS}."
        ) from error


def _fields_in(path: Path, spec: str) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            data = stream.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise ShardpassError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limits.CONFIG_BYTES:
        raise ShardpassError(f"{spec} is over {limits.CONFIG_BYTES:,} bytes, a config's limit.")
    try:
        # A Windows code page can only have touched names and paths, which no size depends on.
        fields = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
        if not isinstance(fields, dict):
            raise ShardpassError(f"{spec} is malformed: a config is a JSON object.")
        limits.check_config(fields, spec)
    except (ValueError, RecursionError) as error:
        raise ShardpassError(f"{spec} is not valid JSON: {error}.") from error
    return fields


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not _NAMES_CODE.fullmatch(key)
    }
