"""Private and renamed PyTorch names that the runtime needs."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from multiprocessing.process import BaseProcess
from operator import attrgetter
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor

# 2.13 renamed these, and warns on the old names.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)
#: Reading a parameter's flags is five times faster in here, past its `__torch_function__`.
without_subclasses: Any = torch._C.DisableTorchFunctionSubclass
#: -1 outside a backward pass.
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
_stock_grad: Any = torch.Tensor.grad
_dtype = attrgetter("dtype")
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(len).__code__
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


def local_of(tensor: Any) -> torch.Tensor:
    """A DTensor's own part. `to_local` would cost an autograd node for each weight and step."""
    return tensor._local_tensor


def locals_of(shards: Iterable[Any]) -> list[torch.Tensor]:
    """`local_of` each one's parameter, with no Python frame for each."""
    return list(map(attrgetter("param._local_tensor"), shards))


def dtensor_like(local: torch.Tensor, template: Any) -> DTensor:
    """`from_local` would derive the same placement record again, for each gradient and step."""
    # `__init__` sets nothing, and its decorators take as long as all the rest.
    return DTensor.__new__(DTensor, local, template._spec, requires_grad=False)


def is_in_optimizer_step(frame: FrameType | None) -> bool:
    return any(each.f_code is _STEP_WRAPPER for each, _ in traceback.walk_stack(frame))


def version_of(tensor: torch.Tensor) -> int:
    """The counter by which autograd notices writes."""
    with without_subclasses():
        return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    with without_subclasses():
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a storage. Fake tensors have no address to compare."""
    return tensor.untyped_storage()._cdata


def is_exposed(wrapper: Any) -> bool:
    """Whether anyone else holds what a tensor subclass wraps, or a tensor with the same memory."""
    for name in wrapper.__tensor_flatten__()[0]:
        if not isinstance(getattr(wrapper, name), torch.Tensor):
            continue
        if _references(wrapper, name) > _references(SimpleNamespace(only=object()), "only"):
            return True
        inner = getattr(wrapper, name)
        if hasattr(inner, "__tensor_flatten__"):
            if is_exposed(inner):
                return True
        elif is_shared_storage(inner):
            return True
    return False


def is_shared_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor has the same storage."""
    # The tensor holds the storage, and so does the storage's Python object.
    return torch._C._storage_Use_Count(storage_id(tensor)) > 2


def has_tensors(storage: torch.UntypedStorage | None) -> bool:
    return storage is not None and torch._C._storage_Use_Count(storage._cdata) > 1


def _references(holder: Any, name: str) -> int:
    return sys.getrefcount(getattr(holder, name))


def grad_of(param: torch.Tensor) -> Any:
    """Past the property of a sharded parameter, which would end an accumulation."""
    with without_subclasses():
        return _stock_grad.__get__(param)


def set_grad(param: torch.Tensor, grad: torch.Tensor | None) -> None:
    with without_subclasses():
        _stock_grad.__set__(param, grad)


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The live table that `register_hook` fills, or an empty one."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def accumulation_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def with_hooks(shards: Iterable[Any]) -> list[Any]:
    """Those whose parameter has hooks of either kind."""
    with without_subclasses():
        return [s for s in shards if s.param._backward_hooks or s.param._post_accumulate_grad_hooks]


def is_plain_backward() -> bool:
    """True under `backward()`, false under `autograd.grad` or `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Run a callback when the running backward pass has succeeded."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """`torch.func` would wrap our own buffers and messages in tensors that have no memory."""
    with temporarily_clear_interpreter_stack():
        yield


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


def process_groups() -> dict[str, dist.ProcessGroup]:
    """All that this rank is in, by their names, which are the same on all their ranks."""
    return {name: group for group, name in c10d._world.pg_names.copy().items()}


def collectives_started(group: Any) -> int:
    """The count that the flight recorder uses. A backend that keeps none gives 0."""
    count = 0
    for device in group._device_types:
        with suppress(RuntimeError, AttributeError):
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def is_within(thread: threading.Thread, functions: Iterable[Any]) -> bool:
    """Whether another thread is in a call of one of these Python functions."""
    frame, codes = sys._current_frames().get(thread.ident or 0), [f.__code__ for f in functions]
    return frame is not None and any(f.f_code in codes for f, _ in traceback.walk_stack(frame))


_RUN_CHILD = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]


def at_end_of_script(callback: Callable[[], None]) -> None:
    """Unlike `atexit`, while threads can still start, and in a child of `multiprocessing` too."""
    with suppress(RuntimeError):  # it has already ended
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def has_script_failed() -> bool:
    """At its end. `multiprocessing` catches a child's exception, and keeps only a local of it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    children = (frame for frame in frames if frame.f_code is _RUN_CHILD)
    return hasattr(sys, "last_value") or any(frame.f_locals.get("exitcode") for frame in children)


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


def allocator_settings() -> str:
    """The caching allocator's, from the environment or from a later call."""
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def add_allocator_setting(setting: str) -> None:
    """Those that a call does not repeat would go back to their defaults."""
    settings = filter(None, (allocator_settings().rstrip(", "), setting))
    torch._C._accelerator_setAllocatorSettings(",".join(settings))


def abort_all_groups() -> None:
    c10d._abort_process_group()


def coalesced(group: dist.ProcessGroup, count: int) -> AbstractContextManager[Any]:
    """Makes one launch of several collectives of one kind, where the backend can."""
    can_coalesce = count > 1 and "nccl" in dist.get_backend_config(group)
    return c10d._coalescing_manager(group) if can_coalesce else nullcontext()
