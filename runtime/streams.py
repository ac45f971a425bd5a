"""The order between compute and communication on a device.

One rule makes buffers safe to reuse: communication begins only after all compute that was issued
before it, and compute touches the result only after the event that marks its end. Every reader of
a buffer is issued before its free, and so finishes before the next collective writes to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Streams:
    def __init__(self, device_module: Any, device: torch.device) -> None:
        # Naming the device spares each call a search for it, which takes longer than the call.
        self._module, self._device = device_module, device
        # A device without streams runs everything in the order in which it was issued.
        self._side = device_module.Stream(device) if hasattr(device_module, "set_stream") else None

    @contextmanager
    def communicating(self) -> Iterator[Any]:
        """Issue the body on the side stream. Yields the event that marks its end."""
        if self._side is None:
            yield None
            return
        done, compute = self._module.Event(), self._module.current_stream(self._device)
        self._side.wait_stream(compute)
        self._module.set_stream(self._side)
        try:
            yield done
            done.record(self._side)
        finally:
            self._module.set_stream(compute)

    def compute_after(self, event: Any) -> None:
        if event is not None:
            event.wait(self._module.current_stream(self._device))

    def host_after(self, event: Any) -> None:
        if event is not None:
            event.synchronize()
