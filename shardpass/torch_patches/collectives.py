"""The user's own calls of `torch.distributed` on shards, with their effect on unsharded tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of

from . import digests
from .compat import is_coalescing
from .functions import Kwargs, Traits, tensors_in
from .gathered_views import has_no_rows
from .unsharded_calls import call_unsharded
from .unsharded_values import is_replicated

_PICKS_ONE = (dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.MIN)


@torch.no_grad()
def run_collective(func: Any, traits: Traits, args: Any, kwargs: Kwargs) -> Any:
    if is_coalescing():
        raise ShardpassError(
            f"{traits.name} of a sharded tensor cannot be coalesced, since it gathers that tensor "
            "first. Call it outside the coalescing manager."
        )
    if func in (dist.all_reduce, dist.broadcast) and _is_among_its_ranks(args[0], kwargs["group"]):
        op = kwargs.get("op", dist.ReduceOp.MAX)
        if op == dist.ReduceOp.SUM or any(op == each for each in _PICKS_ONE):
            return _among_equals(func, traits, args[0], kwargs, op == dist.ReduceOp.SUM)
    shared = [each for each in tensors_in(*args, *kwargs.values()) if isinstance(each, DTensor)]
    return call_unsharded(partial(_to_its_end, func), traits, args, kwargs, shared, [], True)


def _is_among_its_ranks(tensor: DTensor, group: Any) -> bool:
    if has_no_rows(tensor) or is_replicated(tensor) or dist.get_rank(group) < 0:
        return False
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    return sorted(ranks) == sorted(tensor.device_mesh.mesh.flatten().tolist())


def _among_equals(func: Any, traits: Traits, tensor: DTensor, kwargs: Kwargs, adds: bool) -> Any:
    """The tensor stands for the same value on all these ranks, so none of it has to travel."""
    mesh = tensor.device_mesh
    digests.meet(mesh, f".{traits.name}()", [tensor])
    # PyTorch still checks the arguments, and makes the handle that `async_op` returns.
    work = func(torch.zeros(1, device=mesh.device_type), **kwargs)
    if adds and tensor.dtype != torch.bool:
        local_of(tensor).mul_(mesh.size())
        increment_version(tensor)
    return work


def _to_its_end(func: Any, *args: Any, **kwargs: Any) -> Any:
    """What it writes must be there before the copies go back to the shards."""
    work = func(*args, **kwargs)
    if work is not None:
        work.wait()
    return work
