"""What is particular to torchao's float8 all-gather, with the private names that it takes.

torchao is optional, and is imported only once a model turns out to have its tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardpass.runtime.collectives.link import Link


def is_weight(tensor: Tensor) -> bool:
    module = sys.modules.get("torchao.float8.fsdp_utils")
    return module is not None and isinstance(tensor, module.WeightWithDynamicFloat8CastTensor)


def set_scales(link: Link, weights: Sequence[Any], timeout: float) -> None:
    """One message for all. Left to itself, each weight would all-reduce its largest value."""
    from torchao.float8.float8_utils import amax_to_scale

    table = torch.empty(link.size, len(weights), dtype=torch.float32, device=link.pool.device)
    table[link.rank] = torch.stack([weight.abs().max().float() for weight in weights])
    link.transport.all_gather([table])(timeout)
    link.bytes_gathered += table[1:].nbytes
    for weight, largest in zip(weights, table.amax(dim=0), strict=True):
        weight._precomputed_scale = amax_to_scale(largest, weight._dtype)


def widen(gathered: Any) -> Tensor:
    """Values from which `Float8Linear` derives the same scale and the same bytes again."""
    return gathered._data.float().div_(gathered._scale)
