"""Private names of PyTorch and transformers that checkpoints need."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def storage_info(file: str, offset: int, length: int) -> Any:
    """The record by which PyTorch's `FileSystemReader` finds a chunk."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def as_transformers_saves(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `save_pretrained` would write for these weights."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # before version 5, files had the model's own keys
        return weights
    return revert_weight_conversion(model, weights)


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def storage_users(tensor: Tensor) -> int:
    """Grows by one with each live view or alias of a tensor."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchange the memory and device of two like tensors; `tensor` keeps attributes and hooks.

    `tensor.data = other` cannot leave the meta device, and `torch.utils.swap_tensors` refuses
    tensors with weak references, as tracing leaves them.
    """
    hooks, accumulation_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    if isinstance(tensor, DTensor) and isinstance(other, DTensor):
        tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor
    # Assigning registers the tables with the autograd record that came with the new contents.
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks, accumulation_hooks


def saves_adapters_alone(model: nn.Module) -> bool:
    """Having adapters is not enough: a model into which they were injected is saved whole."""
    peft = sys.modules.get("peft")
    is_peft = peft is not None and isinstance(model, (peft.PeftModel, peft.PeftMixedModel))
    return is_peft or bool(getattr(model, "_hf_peft_config_loaded", False))
