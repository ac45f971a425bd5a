"""A rank's tensor memory, as the allocator saw it."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity, profile

from shardpass.execution.model import state_of
from shardpass.sharding.slots import STATE


def count_frees_on_all_threads() -> None:
    """The profiler misses what gloo's threads free, unless the allocator keeps its own table."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage").value = True


def pooled_bytes(model: nn.Module) -> int:
    if not any(STATE in vars(module) for module in model.modules()):
        return 0
    pool = state_of(model, "pooled_bytes").engine.group.link.pool
    return sum(buffer.nbytes for buffer in pool._idle)


def peak_of_step(model: nn.Module, optimizer: Optimizer, step: Callable[[], None]) -> int:
    """The most that is allocated during `step()`, with what the model and optimizer hold."""
    states = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [*model.parameters(), *model.buffers(), *states]
    local = [t.to_local() if isinstance(t, DTensor) else t for t in tensors]
    device = local[0].device
    held = sum(t.untyped_storage().nbytes() for t in local if t.device == device)
    gc.collect()
    rise = _rise_on_host if device.type == "cpu" else _rise_on_accelerator
    return pooled_bytes(model) + held + rise(step)


def _rise_on_accelerator(step: Callable[[], None]) -> int:
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    step()
    return torch.accelerator.max_memory_allocated() - before


def _rise_on_host(step: Callable[[], None]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    before, *totals = totals_in(profiler)
    return max(totals) - before


def totals_in(profiler: profile) -> list[int]:
    """The host's allocated bytes at the start, and after each allocation and free."""
    pending, events = list(profiler.profiler.kineto_results.experimental_event_tree()), []
    while pending:
        event = pending.pop()
        pending += event.children
        events += [event] * (event.name == "[memory]")
    first = min(events, key=lambda event: event.start_time_ns).extra_fields
    totals = (event.extra_fields.total_allocated for event in events)
    return [first.total_allocated - first.alloc_size, *totals]
