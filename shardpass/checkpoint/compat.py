"""Private names of PyTorch and transformers that checkpoints need."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn


def storage_info(file: str, offset: int, length: int) -> Any:
    """The record by which PyTorch's `FileSystemReader` finds a chunk."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


class ConversionTable:
    """The renamings and conversions that transformers applies to a model's files."""

    def __init__(self, model: Any) -> None:
        self._model, transforms = model, list[Any]()
        with suppress(ImportError):  # before version 5, files had the model's own keys
            from transformers.conversion_mapping import get_model_conversion_mapping

            transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if not hasattr(each, "operations")]
        self._converters = [each for each in transforms if hasattr(each, "operations")]

    def rename(self, key: str) -> tuple[str, str | None]:
        """The model's key, and the pattern of the converter that takes this tensor, if one does."""
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        for converter in self._converters:
            renamed, pattern = converter.rename_source_key(key)
            if pattern is not None:
                return renamed, pattern
        return key, None

    def convert(
        self, name: str, sources: Sequence[tuple[str, str]], tensors: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """`sources` has the key and the pattern of each tensor, and `name` is what they became."""
        takers = (each for each in self._converters[::-1] if sources[0][1] in each.source_patterns)
        converter = copy.deepcopy(next(takers))
        for (key, pattern), tensor in zip(sources, tensors, strict=True):
            converter.add_tensor(name, key, pattern, tensor)
        results = converter.convert(name, model=self._model, config=self._model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


def may_be_missing(model: Any, key: str) -> bool:
    return any(re.search(each, key) for each in model._keys_to_ignore_on_load_missing or ())


def may_be_unused(model: Any, key: str) -> bool:
    # Buffers that transformers' models once saved.
    patterns = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
    own = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(each, key) for each in (*patterns, *own))


def keeps_in_float32(model: Any, key: str, dtype: torch.dtype) -> bool:
    patterns = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else ()
    return any(re.search(each.replace("*", ".*"), key) for each in patterns)


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def storage_users(tensor: Tensor) -> int:
    """Grows by one with each live view or alias of a tensor."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def saves_adapters_alone(model: nn.Module) -> bool:
    """Having adapters is not enough: a model into which they were injected is saved whole."""
    peft = sys.modules.get("peft")
    is_peft = peft is not None and isinstance(model, (peft.PeftModel, peft.PeftMixedModel))
    return is_peft or bool(getattr(model, "_hf_peft_config_loaded", False))
