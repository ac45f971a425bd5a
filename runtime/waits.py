"""Under `torch.profiler`: collectives carry their unit's name, and waits for them are timed."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from shardpass.errors import unit_label

from .compat import is_profiling

_NOTHING = nullcontext()


def labelled(action: str, unit: str) -> AbstractContextManager[Any]:
    if not is_profiling():
        return _NOTHING
    return torch.profiler.record_function(f"shardpass::{action}({unit_label(unit)})")


class _HostEvent:
    """Works like a device's timing event."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """The host never runs ahead of itself."""

    def elapsed_time(self, end: _HostEvent) -> float:
        return (end._time - self._time) * 1e3


class Waits:
    """On a device the host does not block, so events on the compute stream show the stall."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._timed: list[tuple[str, Any, Any]] = []

    def clear(self) -> None:
        self._timed.clear()

    def at(self, action: str, unit: str) -> AbstractContextManager[Any]:
        return self._timing(action, unit) if is_profiling() else _NOTHING

    def seconds(self) -> dict[str, float]:
        """By unit. Empty unless the profiler was on."""
        totals: dict[str, float] = {}
        for unit, start, end in self._timed:
            end.synchronize()
            totals[unit] = totals.get(unit, 0.0) + start.elapsed_time(end) / 1e3
        return totals

    @contextmanager
    def _timing(self, action: str, unit: str) -> Iterator[None]:
        with labelled(action, unit):
            start = self._now()
            yield
            self._timed.append((unit, start, self._now()))

    def _now(self) -> Any:
        if self._device.type == "cpu":
            event: Any = _HostEvent()
        else:
            event = torch.get_device_module(self._device.type).Event(enable_timing=True)
        event.record()
        return event
