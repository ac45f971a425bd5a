"""The order between compute and communication on a device.

One rule makes buffers safe to reuse: communication begins only after all compute that was issued
before it, and compute touches the result only after the event that marks its end. Every reader of
a buffer is issued before its free, and so finishes before the next collective writes to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


class Streams:
    def __init__(self, device_module: Any, device: torch.device) -> None:
        self._module = device_module
        # A device without streams runs everything in the order in which it was issued.
        self._side: Any = (
            _urgent_stream(device_module) if hasattr(device_module, "Stream") else None
        )
        #: For reads by other ranks, since the two others may be blocked in a collective.
        self._aside: Any = device_module.Stream() if self._side and device.type != "cpu" else None
        self._current: Any = getattr(device_module, "current_stream", None)
        self._switch: Any = getattr(device_module, "stream", None)
        # Both of those search for the device at each call, which takes longer than a launch.
        if hasattr(device_module, "set_stream"):
            self._current = partial(device_module.current_stream, device)
            self._switch = self._set_stream

    @contextmanager
    def communicating(self) -> Iterator[Any]:
        """Issue the body on the side stream. Yields the event that marks its end."""
        if self._side is None:
            yield None
            return
        done = self._module.Event()
        self.after_compute()
        with self._switch(self._side):
            yield done
            done.record(self._side)

    def current(self) -> Any:
        return self._aside and self._current()

    def record_event(self, stream: Any = None) -> Any:
        """An event for all that has been issued on a stream, by default the current one."""
        if self._aside is None:
            return None
        (event := self._module.Event()).record(stream or self._current())
        return event

    def to_host(self, tensor: torch.Tensor, after: Iterable[Any]) -> torch.Tensor:
        """For any thread. It waits only for these events, and allocates nothing on the device."""
        if tensor.is_cpu or self._aside is None or not tensor.numel():
            return tensor.cpu()
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = tensor.as_strided((1 + sum((size - 1) * step for size, step in steps),), (1,))
        with self._switch(self._aside):
            for event in filter(None, after):
                event.wait(self._aside)
            # Not pinned: to allocate that may wait for the entire device.
            return span.cpu().as_strided(tensor.shape, tensor.stride())

    def after_compute(self) -> None:
        if self._side is not None:
            self._side.wait_stream(self._current())

    def compute_after(self, event: Any) -> None:
        if event is not None:
            event.wait(self._current())

    def host_after(self, event: Any) -> None:
        (event if hasattr(event, "synchronize") else self._module).synchronize()

    @contextmanager
    def _set_stream(self, stream: Any) -> Iterator[None]:
        outer = self._current()
        self._module.set_stream(stream)
        try:
            yield
        finally:
            self._module.set_stream(outer)


def _urgent_stream(device_module: Any) -> Any:
    """A collective that waits behind queued compute holds up every other rank."""
    try:
        return device_module.Stream(priority=-1)
    except TypeError:  # a device that has no priorities
        return device_module.Stream()
