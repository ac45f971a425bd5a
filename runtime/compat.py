"""Private and renamed PyTorch names that the runtime needs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor

# 2.13 renamed these, and warns on the old names.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)
#: Reading a parameter's flags is five times faster in here, past its `__torch_function__`.
without_subclasses: Any = torch._C.DisableTorchFunctionSubclass
_dtype = attrgetter("dtype")
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


def local_of(tensor: Any) -> torch.Tensor:
    """A DTensor's own part. `to_local` would cost an autograd node for each weight and step."""
    return tensor._local_tensor


def dtensor_like(local: torch.Tensor, template: Any) -> DTensor:
    """`from_local` would derive the same placement record again, for each gradient and step."""
    # `__init__` sets nothing, and its decorators take as long as all the rest.
    return DTensor.__new__(DTensor, local, template._spec, requires_grad=False)


def version_of(tensor: torch.Tensor) -> int:
    """The counter by which autograd notices writes."""
    with without_subclasses():
        return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    with without_subclasses():
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One call and, where the device can, one kernel. That kernel takes one pair of dtypes."""
    kinds = set(zip(map(_dtype, targets), map(_dtype, sources), map(type, sources), strict=True))
    if len(kinds) == 1 and type(sources[0]) is torch.Tensor:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=True)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)


def quotients(tensors: list[torch.Tensor], divisor: float) -> Sequence[torch.Tensor]:
    """Each in memory of its own."""
    return torch._foreach_div(tensors, divisor)


def divide_all(tensors: list[torch.Tensor], divisor: float) -> None:
    if tensors:
        torch._foreach_div_(tensors, divisor)


def is_profiling() -> bool:
    """A label costs microseconds even with the profiler off, and there is no public switch."""
    return torch.autograd.profiler._is_profiler_enabled


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """The store that a group met through; it can name a missing rank, as no collective can."""
    return c10d._get_process_group_store(group)


def backend_of(group: dist.ProcessGroup, device_type: str) -> str:
    """The backend that serves a device type in a group, which may have several."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return dict(pairs).get(device_type, "")


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> float:
    """A group's timeout in seconds; only its backend's options record it."""
    try:
        backend: Any = group._get_backend(device)
        return backend.options._timeout.total_seconds()
    except (AttributeError, RuntimeError):
        return dist.constants.default_pg_timeout.total_seconds()


def private_gloo_group(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    """A gloo group that c10d does not register, so that ranks outside it need not take part."""
    with lazy_gloo():
        return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))


@contextmanager
def lazy_gloo() -> Iterator[None]:
    """Groups made in here connect two ranks when they first talk, instead of all to all.

    Only this variable does that while leaving the choice of interface to PyTorch.
    """
    was_set = _LAZY_GLOO in os.environ
    os.environ.setdefault(_LAZY_GLOO, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_LAZY_GLOO]


def abort_all_groups() -> None:
    c10d._abort_process_group()


def coalesced(group: dist.ProcessGroup, count: int) -> AbstractContextManager[Any]:
    """Makes one launch of several collectives of one kind, where the backend can."""
    can_coalesce = count > 1 and "nccl" in dist.get_backend_config(group)
    return c10d._coalescing_manager(group) if can_coalesce else nullcontext()
