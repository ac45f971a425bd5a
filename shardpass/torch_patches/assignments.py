"""Assignments to a shard's `.data` and `.grad`, and changes of its shape in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.staleness import TO_WEIGHTS, announce
from shardpass.sharding.boxes import local_part

from . import digests
from .functions import traits_of
from .gathered_views import remember, replace_contents, unsharded
from .local_rows import is_laid_out_as
from .unsharded_values import check_shape, is_partial, rows_of


def _laid_out_as(tensor: DTensor, value: Tensor) -> DTensor:
    check_shape(tensor, value)
    digests.note_write([tensor], digests.digest_of("", [value], {}))
    if isinstance(value, DTensor) and is_laid_out_as(value, tensor):
        return value
    with torch.no_grad():
        full = unsharded(value)
    if is_partial(tensor):
        return DTensor.from_local(full.detach(), tensor.device_mesh)
    return rows_of(full, tensor)


def set_data(func: Any, tensor: DTensor, value: Tensor) -> None:
    if not isinstance(tensor, DTensor):
        return func(tensor, value)  # which `refuse_as_data` has made raise
    announce(TO_WEIGHTS)
    # No copy into the old memory: users keep `param.data` to put it back later.
    value = _laid_out_as(tensor, value)
    value = compat.dtensor_with(local_part(value).contiguous(), compat.spec_of(value))
    replace_contents(tensor, value)


def set_grad(func: Any, tensor: DTensor, value: Tensor | None) -> None:
    func(tensor, None if value is None else _laid_out_as(tensor, value))


def reshape(func: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """DTensor has no rule for most of these. The tensor becomes a view of what it was."""
    name = traits_of(func).name[:-1]
    if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad:
        raise ShardpassError(
            f"{name}_ cannot reshape a sharded parameter in place. Resize parameters before "
            f"shard_compile, or use {name}."
        )
    take = getattr(Tensor, name)
    view = DTensor.from_local(take(unsharded(tensor), *args, **kwargs), tensor.device_mesh)
    old = replace_contents(tensor, view)
    remember(tensor, old, take, (old, *args), kwargs, 0)
    return tensor
