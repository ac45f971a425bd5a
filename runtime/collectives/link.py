"""What a collective runs on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from shardpass.runtime.transport.backends import Finish, Message, Transport, exchange_on
from shardpass.runtime.transport.buffers import BufferPool
from shardpass.runtime.transport.streams import Streams


@dataclass
class Link:
    rank: int
    size: int
    transport: Transport
    pool: BufferPool
    streams: Streams
    #: Payload bytes that this rank has received from others, for tests and reports.
    bytes_gathered: int = 0
    bytes_reduced: int = 0
    bytes_of_tokens: int = 0

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Finish:
        """Start an all-to-all. A rank's messages to itself are copies, and may change the dtype."""
        own = ([t for peer, t in messages if peer == self.rank] for messages in (sends, receives))
        for source, target in zip(*own, strict=True):
            target.copy_(source, non_blocking=True)
        return exchange_on(self.transport, self._remote(sends), self._remote(receives))

    def bytes_from_others(self, receives: Sequence[Message]) -> int:
        return sum(tensor.nbytes for _, tensor in self._remote(receives))

    def _remote(self, messages: Sequence[Message]) -> list[Message]:
        return [(peer, tensor) for peer, tensor in messages if peer != self.rank and tensor.numel()]
