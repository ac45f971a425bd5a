"""The order between compute and communication on a device.

One rule makes buffers safe to reuse: communication begins only after all compute that was issued
before it, and compute touches the result only after the event that marks its end. Every reader of
a buffer is issued before its free, and so finishes before the next collective writes to it.
"""

from __future__ import annotations

from collections.abc import Iterator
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
