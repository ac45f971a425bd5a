"""Small messages between all ranks, on the host, so that agreeing never stalls a device."""

from __future__ import annotations

import hashlib
import json
import time
from typing import Any

import torch
from torch import Tensor

from shardpass.runtime.transport.backends import Messages, PeerLost, decode, encode, hang_up


def digest(payload: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(payload, digest_size=8).digest(), "little", signed=True)


def hops_of(rank: int, size: int) -> list[tuple[int, int]]:
    """For each hop of a round: the rank that this one hears from, and the one that it tells."""
    distances = [2**hop for hop in range((size - 1).bit_length())]
    return [((rank - each) % size, (rank + each) % size) for each in distances]


class Channel:
    """Each rank passes all that it has heard to the ranks 1, 2, 4... places on.

    After log2(ranks) hops everyone has heard of everyone, and of some twice, which changes neither
    a minimum nor a union.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._hops = hops_of(group.rank(), group.size())

    def exchange(self, message: Any, timeout: float) -> dict[int, Any] | None:
        """`None` if all ranks sent the same JSON. Else each message, by a rank that sent it."""
        payload, deadline = json.dumps(message), time.monotonic() + timeout
        try:
            return None if self._is_unanimous(payload, deadline) else self._union(payload, deadline)
        except PeerLost:
            self.hang_up()
            raise

    def _is_unanimous(self, payload: str, deadline: float) -> bool:
        low = high = digest(payload.encode())
        for hop in self._hops:
            theirs = self._pass(torch.tensor([low, high], device="cpu"), 2, hop, deadline).tolist()
            low, high = min(low, theirs[0]), max(high, theirs[1])
        return low == high

    def _union(self, payload: str, deadline: float) -> dict[int, Any]:
        senders = {payload: self._group.rank()}
        for hop in self._hops:
            body = encode(senders)
            length = int(self._pass(torch.tensor([len(body)], device="cpu"), 1, hop, deadline))
            for text, rank in decode(self._pass(body, length, hop, deadline)).items():
                senders[text] = min(rank, senders.get(text, rank))
        # In rank order, so that ties are broken alike everywhere.
        return {
            senders[text]: json.loads(text) for text in sorted(senders, key=senders.__getitem__)
        }

    def _pass(self, ours: Tensor, length: int, hop: tuple[int, int], deadline: float) -> Tensor:
        theirs = ours.new_empty(length)
        messages = Messages(self._group)
        messages.receive(theirs, hop[0])
        messages.send(ours, hop[1])
        messages.wait(deadline - time.monotonic())
        return theirs

    def hang_up(self) -> None:
        """Or the ranks that hear through this one would wait out their timeout."""
        hang_up(self._group, [peer for _, peer in self._hops])
