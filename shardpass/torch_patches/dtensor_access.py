"""Reads and writes of shards between calls, where DTensor would be silently wrong.

It drops `param.data = x` and writes to indexed rows, and its `.item()` gives one rank's term of a
sum. The mends apply to the whole process, but only to tensors on a sharded model's mesh.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardpass import compat
from shardpass.passes.errors import ShardpassError
from shardpass.sharding.boxes import local_box, local_part

from .compat import (
    after_total_norm,
    any_op,
    dtensor_handlers,
    item_op,
    on_write_to_plain,
)
from .owners import session_on

_IS_COPY = "_shardpass_is_copy"
_TAKE_ROWS = ("__getitem__", "chunk", "narrow", "select", "split", "unbind")
_KEEP_VALUES = ("detach_", "requires_grad_", "share_memory_")
_stock_data: Any = Tensor.data


@cache
def mend_access() -> None:
    methods = {name: _marking_copies(name) for name in _TAKE_ROWS}
    methods |= {"__setitem__": _set_item, "copy_": _copy}
    for name, mend in {**methods, "data": property(_stock_data.__get__, _set_data)}.items():
        setattr(DTensor, name, mend)
    dtensor_handlers()[item_op] = _item
    # DTensor has no rule for this one. The rank that finds a NaN raises, and the others hear of it.
    dtensor_handlers()[any_op] = lambda op, args, _: op(local_part(args[0]))
    after_total_norm(_replicated)
    on_write_to_plain(_refuse_mixing)


def rows_of(whole: Tensor, like: DTensor) -> DTensor:
    """A copy of this rank's part of a plain tensor, laid out as `like` is."""
    device = like.device_mesh.device_type if like.is_meta else local_part(like).device
    part = local_box(like).view(whole.detach())
    part = part.to(device, copy=True, memory_format=torch.contiguous_format)
    return compat.dtensor_with(part, compat.spec_of(like))


def _is_shard(tensor: DTensor) -> bool:
    return bool(session_on(tensor.device_mesh)) and not any(
        p.is_partial() for p in tensor.placements
    )


def _is_recorded(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def _whole(tensor: DTensor, action: str) -> Tensor:
    if all(placement.is_replicate() for placement in tensor.placements):
        return local_part(tensor)
    if session := session_on(tensor.device_mesh):
        session.meet(f"{action} (a collective: every rank must do it)")
    with torch.no_grad():
        return tensor.full_tensor()


def _item(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    if session_on(tensor.device_mesh) is None:
        return op(local_part(tensor))
    return op(_whole(tensor, ".item() of a value from sharded tensors"))


def _replicated(norm: Tensor) -> Tensor:
    """Clipping needs the sum anyway, and then one rank alone may log it."""
    if isinstance(norm, DTensor) and session_on(norm.device_mesh):
        return norm.redistribute(placements=[Replicate()] * norm.device_mesh.ndim)
    return norm


def _refuse_mixing(op: Any, mesh: DeviceMesh) -> None:
    if session_on(mesh):
        raise ShardpassError(
            f"{op} cannot write a value from sharded parameters into a plain tensor. Use the form "
            "`total = total + value`, or compute the value from shardpass.unshard(param)."
        )


def _set_data(tensor: DTensor, value: Any) -> None:
    if not (isinstance(value, Tensor) and _is_shard(tensor)):
        _stock_data.__set__(tensor, value)
        return
    if value.shape != tensor.shape:
        raise ShardpassError(
            f"A sharded tensor of shape {tuple(tensor.shape)} cannot take .data of shape "
            f"{tuple(value.shape)}. Resize parameters before shard_compile."
        )
    value = value.detach()
    if not isinstance(value, DTensor):
        value = rows_of(value, tensor)
    elif value.placements != tensor.placements:
        value = value.redistribute(placements=tensor.placements)
    # No copy into the old memory: users keep `param.data` to put it back later.
    value = compat.dtensor_with(local_part(value).contiguous(), compat.spec_of(tensor))
    _stock_data.__set__(tensor, value)
    compat.take_contents(tensor, value)


def _copy(tensor: DTensor, other: Any, non_blocking: bool = False) -> Tensor:
    is_whole = type(other) in (Tensor, torch.nn.Parameter) and other.numel() > 1
    if is_whole and _is_shard(tensor) and not _is_recorded(tensor, other):
        other = rows_of(other.expand(tensor.shape), tensor)
    return Tensor.copy_(tensor, other, non_blocking)


def _set_item(tensor: DTensor, index: Any, value: Any) -> None:
    if _IS_COPY in vars(tensor):
        _refuse_write()
    if not _is_shard(tensor) or _is_recorded(tensor, value):
        Tensor.__setitem__(tensor, index, value)
        return
    whole, index, value = compat.tree_map_only(
        DTensor, lambda each: _whole(each, "an indexed write to a shard"), (tensor, index, value)
    )
    whole[index] = value
    Tensor.copy_(tensor, rows_of(whole, tensor))


def _marking_copies(name: str) -> Callable[..., Any]:
    """DTensor gathers to take some of the rows, so what should be a view is a copy."""
    stock = getattr(Tensor, name)

    def method(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        result = stock(tensor, *args, **kwargs)
        for view in compat.tree_leaves(result) if _is_shard(tensor) else ():
            was_gathered = not compat.share_memory(local_part(view), local_part(tensor))
            if compat.is_view(view) and (was_gathered or _IS_COPY in vars(tensor)):
                vars(view).update(_refusals())
        return result

    return method


@cache
def _refusals() -> dict[str, Any]:
    """What shadows the in-place methods of a view that is really a copy. `+=` assigns it back."""
    names = [name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")]
    return {_IS_COPY: True, **{name: _refuse_write for name in names if name not in _KEEP_VALUES}}


def _refuse_write(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardpassError(
        "These rows of a sharded tensor are a copy, so a write to them would be lost. Assign them, "
        "as in `param.data[rows] = values`, or edit in shardpass.gathered(model, writeback=True)."
    )
