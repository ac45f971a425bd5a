"""The gradients of offloaded shards, on their way to the host while backward goes on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .compat import is_shared_storage
from .pinned import PinnedArena
from .shards import Shard
from .transport.streams import Streams


class HostGradients:
    """Each shard has pinned memory that becomes its `.grad`, and serves again once that is gone."""

    def __init__(self, device: torch.device, shards: Collection[Shard]) -> None:
        self._device, self._shards = device, shards
        self._pinned: dict[Shard, Tensor] = {}
        self._arriving: list[tuple[Shard, Tensor]] = []
        #: The end of the latest copies, and the device memory that they read.
        self._done: Any = None
        self._sources: list[Tensor] = []
        #: Whether some are arriving in temporary memory, as for a second microbatch.
        self.has_temporaries = False

    @cached_property
    def _streams(self) -> Streams:
        return Streams(torch.get_device_module(self._device.type), self._device)

    @cached_property
    def _arena(self) -> PinnedArena:
        trained = (shard.local for shard in self._shards if shard.param.requires_grad)
        return PinnedArena(sum(local.nbytes for local in trained if local.is_cpu))

    def send(self, parts: Mapping[Shard, Tensor]) -> None:
        """Start to copy these. Those before them give up their device memory."""
        self._streams.compute_after(self._done)
        self._sources = list(parts.values())
        targets = [self._target(shard, part) for shard, part in parts.items()]
        with self._streams.communicating() as self._done:
            for target, source in zip(targets, self._sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._arriving += zip(parts, targets, strict=True)

    def wait(self) -> list[tuple[Shard, Tensor]]:
        """All that has been sent, once the host may read it."""
        if self._arriving:
            self._streams.host_after(self._done)
        arrived, self._arriving = self._arriving, []
        self._done, self._sources, self.has_temporaries = None, [], False
        return arrived

    def _target(self, shard: Shard, part: Tensor) -> Tensor:
        # The device widens it for nothing. A wider one stays so, for later microbatches.
        dtype = torch.promote_types(part.dtype, shard.local.dtype)
        if shard not in self._pinned:
            with torch.inference_mode(False):
                self._pinned[shard] = self._arena.empty(part.shape, dtype)
        own = self._pinned[shard]
        if own.dtype == dtype and not is_shared_storage(own):
            return own.data
        self.has_temporaries = True
        return torch.empty(part.shape, dtype=dtype, device="cpu", pin_memory=True)
