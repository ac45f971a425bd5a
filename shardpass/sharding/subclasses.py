"""Which tensor subclasses can be sharded: those with FSDP2's all-gather protocol."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardpass.errors import ShardpassError

_METHODS = ("fsdp_pre_all_gather", "fsdp_post_all_gather")


def check_subclass(name: str, weight: Tensor, is_split: bool) -> None:
    is_plain = type(weight.data) is Tensor and not any(hasattr(weight, m) for m in _METHODS)
    if not is_plain and (reason := obstacle(weight, is_split)):
        raise ShardpassError(
            f"Parameter {name!r} is a {type(weight).__name__}, which cannot be sharded, since "
            f"{reason}. Change that, or pass it in ignore=."
        )


def plain_parts(tensor: Any) -> Iterator[Tensor]:
    """The plain tensors that hold a tensor's values."""
    if hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(tensor, attribute))
    else:
        yield tensor


def obstacle(part: Any, is_split: bool) -> str:
    """Why the all-gather protocol cannot serve a weight, or "" if it can."""
    if any(method in vars(part) for method in _METHODS):
        return "its all-gather methods are set on the instance, and shards keep only the class's"
    if not all(hasattr(part, method) for method in _METHODS):
        return "it lacks fsdp_pre_all_gather or fsdp_post_all_gather"
    if len(inspect.signature(part.fsdp_pre_all_gather).parameters) not in (1, 5):
        return (
            "its fsdp_pre_all_gather takes neither (mesh) nor "
            "(mesh, outer_size, outer_stride, module, mp_policy)"
        )
    if not hasattr(part, "__tensor_flatten__"):
        return "it is no wrapper subclass with __tensor_flatten__"
    if is_split:
        return "tensor parallelism has split it"
    if not part.numel() or not part.ndim:
        return "it has no rows"
    try:
        row = part.data[:1].to(copy=True, memory_format=torch.contiguous_format)
    except NotImplementedError:
        return "it cannot be sliced by rows"
    if {type(row), type(row.new_zeros(row.shape))} != {type(part)}:
        return "slicing, copying or new_zeros does not keep its class"
    return ""
