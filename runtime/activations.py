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

from shardpass.passes.compat import storage_id

from .transport.streams import Streams


class Parcel:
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
        self.on_host: list[Tensor] = []
        #: The end of its latest copy, until compute has been ordered after that.
        self.event: Any = None

    def tensors(self) -> list[Tensor]:
        return [
            self._empty(dtype).set_(self.on_device[place].untyped_storage(), *geometry)
            for place, dtype, *geometry in self._views
        ]

    def _empty(self, dtype: torch.dtype) -> Any:
        return torch.empty(0, dtype=dtype, device=self.device)


class HostStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Autograd owns the parcels, but for those that a copy is still at work on.
        self._parcels: list[weakref.ref[Parcel]] = []
        self._leaving: list[Parcel] = []
        self._arriving: list[Parcel] = []

    @cached_property
    def streams(self) -> Streams:
        return Streams(torch.get_device_module(self._device.type), self._device)

    def add(self, parcel: Parcel) -> None:
        self._parcels = [*(each for each in self._parcels if each()), weakref.ref(parcel)]

    def send(self) -> None:
        """Start to copy the newest parcel out. The one before it gives up its device memory."""
        parcel = self._parcels[-1]() if self._parcels else None
        if parcel is None or parcel.on_host:
            return
        self._finish_sending()
        pinned = self._device.type != "cpu"
        parcel.on_host = [
            torch.empty(len(part), dtype=torch.uint8, device="cpu", pin_memory=pinned)
            for part in parcel.on_device
        ]
        self._copy(parcel, parcel.on_host, parcel.on_device)
        self._leaving.append(parcel)

    def fetch(self, unit: str) -> None:
        """Start to bring back the parcel of a unit's latest call."""
        parcels = (parcel for each in reversed(self._parcels) if (parcel := each()))
        if parcel := next((each for each in parcels if each.unit == unit), None):
            self._fetch(parcel)

    def take(self, parcel: Parcel) -> list[Tensor]:
        """Its tensors. The host keeps its copy, since the graph may be retained."""
        self._fetch(parcel)
        self.streams.compute_after(parcel.event)
        tensors = parcel.tensors()
        parcel.on_device = [] if parcel.on_host else parcel.on_device
        for underway in (self._leaving, self._arriving):
            underway[:] = [each for each in underway if each is not parcel]
        return tensors

    def settle(self) -> None:
        """At the end of a call or a backward, nothing stays on the device."""
        self._leaving += self._arriving
        self._arriving.clear()
        self._finish_sending()

    def _fetch(self, parcel: Parcel) -> None:
        if not parcel.on_device:
            parcel.on_device = [torch.empty_like(p, device=parcel.device) for p in parcel.on_host]
            self._copy(parcel, parcel.on_device, parcel.on_host)
            self._arriving.append(parcel)

    def _finish_sending(self) -> None:
        while self._leaving:
            parcel = self._leaving.pop()
            self.streams.compute_after(parcel.event)
            parcel.on_device = []

    def _copy(self, parcel: Parcel, targets: list[Tensor], sources: list[Tensor]) -> None:
        with self.streams.communicating() as parcel.event:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
