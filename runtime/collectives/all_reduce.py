"""The average of one unit's gradient shards across the replicas of a hybrid mesh."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from shardpass.runtime.shards import Shard

from .gather_reduce import Link


class AllReduce:
    @torch.no_grad()
    def __init__(self, link: Link, unit: str, parts: Mapping[Shard, Tensor]) -> None:
        self.unit = unit
        self._link = link
        # Held until `wait`: the transport reads them where they lie.
        self._parts = [part.reshape(-1) for part in parts.values()]
        self._sums = {shard: part.new_empty(part.shape) for shard, part in parts.items()}
        with link.streams.communicating() as self._done:
            flat = [total.view(-1) for total in self._sums.values()]
            self._finish = link.transport.all_reduce(self._parts, flat)
        link.bytes_reduced += sum(part.nbytes for part in self._parts)

    @torch.no_grad()
    def wait(self, timeout: float) -> dict[Shard, Tensor]:
        """The averages, with the same bits on every replica."""
        self._finish(timeout)
        self._link.streams.compute_after(self._done)
        return {shard: total.div_(self._link.size) for shard, total in self._sums.items()}
