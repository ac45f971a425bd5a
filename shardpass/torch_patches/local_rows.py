"""Elementwise writes, which each rank makes to its own rows without a collective."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.runtime.compat import local_of
from shardpass.sharding.boxes import local_box

from . import digests
from .compat import same_layout
from .functions import Kwargs, Traits
from .gathered_views import has_no_rows, is_gathered_view, unsharded


def write_rows(func: Any, traits: Traits, args: Any, kwargs: Kwargs, written: Any) -> bool:
    """Run an elementwise write on this rank's rows, if it needs no others."""
    is_foreach = isinstance(written, (list, tuple))
    targets = written if is_foreach else (written,)
    if not any(isinstance(t, DTensor) for t in targets) or any(map(has_no_rows, targets)):
        return False

    def part(arg: Any) -> Any:
        if is_foreach and isinstance(arg, (list, tuple)):
            return list(map(_part_for, targets, arg))
        return _part_for(None if is_foreach else written, arg) if isinstance(arg, Tensor) else arg

    # A fused step's tensors are its counters, and to look at them would stall the device.
    digest = 0 if "_fused_" in traits.name else digests.digest_of(traits.name, args, kwargs)
    func(*map(part, args), **{key: part(value) for key, value in kwargs.items()})
    digests.note_write(targets, digest)
    increment_version(targets)
    return True


def is_laid_out_as(tensor: Any, like: DTensor) -> bool:
    has_rows = isinstance(tensor, DTensor) and not is_gathered_view(tensor)
    return has_rows and same_layout(tensor, like)


def with_rows(rows: Tensor, like: Tensor) -> Tensor:
    return compat.dtensor_with(rows, compat.spec_of(like)) if isinstance(like, DTensor) else rows


def _part_for(target: Any, operand: Any) -> Any:
    """The elements of an operand that meet this rank's part of `target`."""
    if not isinstance(target, DTensor):
        return unsharded(operand)
    if operand is target or is_laid_out_as(operand, target):
        return local_of(operand)
    if not isinstance(operand, Tensor) or not (operand := unsharded(operand)).ndim:
        return operand
    return local_box(target).view(operand.expand(target.shape))
