"""Saved activations that wait for backward in pinned host memory.

Copies run on a stream of their own. Device memory is held until compute has been ordered after the
copy that reads or fills it, so the allocator never hands it out too early.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .compat import storage_id
from .transport.streams import Streams

# PyTorch rounds a pinned block up to a power of two, and reuses it only for that size. Pieces of
# one such size waste little, and serve the next step whatever its lengths.
_PIECE_BYTES = 8 * 2**20


class HostCopy:
    """Some of what one graph has saved. Whole storages travel, so views stay views."""

    def __init__(self, unit: str, tensors: Sequence[Tensor]) -> None:
        self.unit, self.device = unit, tensors[0].device
        places: dict[int, int] = {}
        self._views = [
            (
                places.setdefault(storage_id(t), len(places)),
                t.dtype,
                t.storage_offset(),
                t.shape,
                t.stride(),
            )
            for t in tensors
        ]
        storages = {storage_id(tensor): tensor.untyped_storage() for tensor in tensors}
        self.on_device = [self._empty(torch.uint8).set_(each) for each in storages.values()]
        self.sizes = [len(part) for part in self.on_device]
        self.on_host: list[Tensor] = []
        #: The end of its latest copy, until compute has been ordered after that.
        self.event: Any = None

    def tensors(self) -> list[Tensor]:
        return [
            self._empty(dtype).set_(self.on_device[place].untyped_storage(), *geometry)
            for place, dtype, *geometry in self._views
        ]

    def pieces(self) -> list[Tensor]:
        """Of its device memory, one for each in `on_host`."""
        return [piece for part in self.on_device for piece in part.split(_PIECE_BYTES)]

    def _empty(self, dtype: torch.dtype) -> Any:
        return torch.empty(0, dtype=dtype, device=self.device)


class HostStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Autograd owns the copies, but for those that a copy is still at work on.
        self._copies: list[weakref.ref[HostCopy]] = []
        self._leaving: list[HostCopy] = []
        self._arriving: list[HostCopy] = []

    @cached_property
    def streams(self) -> Streams:
        return Streams(torch.get_device_module(self._device.type), self._device)

    def add(self, unit: str, tensors: Sequence[Tensor]) -> HostCopy:
        copy = HostCopy(unit, tensors)
        self._copies = [*(each for each in self._copies if each()), weakref.ref(copy)]
        return copy

    def send(self) -> None:
        """Start to copy the newest copy out. The one before it gives up its device memory."""
        copy = self._copies[-1]() if self._copies else None
        if copy is None or copy.on_host:
            return
        self._finish_sending()
        pinned, pieces = self._device.type != "cpu", copy.pieces()
        copy.on_host = [
            torch.empty(len(piece), dtype=torch.uint8, device="cpu", pin_memory=pinned)
            for piece in pieces
        ]
        self._copy(copy, copy.on_host, pieces)
        self._leaving.append(copy)

    def fetch(self, unit: str) -> None:
        """Start to bring back the copy of a unit's latest call."""
        copies = (copy for each in reversed(self._copies) if (copy := each()))
        if copy := next((each for each in copies if each.unit == unit), None):
            self._fetch(copy)

    def take(self, copy: HostCopy) -> list[Tensor]:
        """Its tensors. The host keeps its copy, since the graph may be retained."""
        self._fetch(copy)
        self.streams.compute_after(copy.event)
        tensors = copy.tensors()
        copy.on_device = [] if copy.on_host else copy.on_device
        for underway in (self._leaving, self._arriving):
            underway[:] = [each for each in underway if each is not copy]
        return tensors

    def settle(self) -> None:
        """At the end of a call or a backward, nothing stays on the device."""
        self._leaving += self._arriving
        self._arriving.clear()
        self._finish_sending()

    def _fetch(self, copy: HostCopy) -> None:
        if not copy.on_device:
            copy.on_device = [
                torch.empty(size, dtype=torch.uint8, device=copy.device) for size in copy.sizes
            ]
            self._copy(copy, copy.pieces(), copy.on_host)
            self._arriving.append(copy)

    def _finish_sending(self) -> None:
        while self._leaving:
            copy = self._leaving.pop()
            self.streams.compute_after(copy.event)
            copy.on_device = []

    def _copy(self, copy: HostCopy, targets: list[Tensor], sources: list[Tensor]) -> None:
        with self.streams.communicating() as copy.event:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
