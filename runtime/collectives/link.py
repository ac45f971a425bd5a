"""What a collective runs on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardpass.runtime.transport.backends import Finish, Message, Transport, exchange_on
from shardpass.runtime.transport.buffers import BufferPool
from shardpass.runtime.transport.streams import Streams


def divisors(ranks: int, dtype: torch.dtype) -> tuple[int, float]:
    """What a mean over the ranks divides by before its sum, and after it.

    A sum in fp16 overflows, and dividing by many ranks first would underflow. So the first is a
    power of two near their root, but for up to 8 ranks large enough that nothing overflows.
    """
    bits = (ranks - 1).bit_length() if dtype == torch.float16 else 0
    before = 2 ** max(min(bits, 3), -(-bits // 2))
    return before, ranks / before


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

    def before_sum(self, term: torch.Tensor) -> torch.Tensor:
        """In place, as is `after_sum`."""
        before = divisors(self.size, term.dtype)[0]
        return term.div_(before) if before > 1 else term

    def after_sum(self, total: torch.Tensor) -> torch.Tensor:
        return total.div_(divisors(self.size, total.dtype)[1])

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
