"""A rank's tensor memory, as the allocator saw it."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity, profile

from shardpass.execution.model import state_of


def pooled_bytes(model: nn.Module) -> int:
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
    peak = now = 0
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        now += event.nbytes()
        peak = max(peak, now)
    return peak
