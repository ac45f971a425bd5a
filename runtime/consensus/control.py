"""JSON between all ranks, on the host, so that agreeing never stalls a device.

A rank talks only to those 1, 2, 4... places before and after it, and unpickles nothing.
"""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardpass.runtime.transport.backends import Messages, PeerLost, hang_up

#: The rank that this one hears from, and the one that it tells.
Hop = tuple[int | None, int | None]


def digest(payload: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(payload, digest_size=8).digest(), "little", signed=True)


def distances_in(size: int) -> list[int]:
    return [2**hop for hop in range((size - 1).bit_length())]


def peers_of(rank: int, size: int) -> set[int]:
    return {(rank + way * each) % size for each in distances_in(size) for way in (-1, 1)}


class Envelope(NamedTuple):
    """What passes between a rank and its parent in `ask_first`."""

    for_all: Any = None
    #: Nothing, or an entry for that rank and for each below it, in their order.
    by_rank: Sequence[Any] = ()
    #: The arguments of `PeerLost`, if a rank on the way was lost.
    lost: tuple[int, bool] | None = None


class Channel:
    """`group` is a gloo group that is connected to `peers_of` this rank."""

    def __init__(self, group: Any) -> None:
        self._group, self._rank, size = group, group.rank(), group.size()
        rank, distances = self._rank, distances_in(size)
        self._hops = [((rank - each) % size, (rank + each) % size) for each in distances]
        # A binomial tree: a rank's parent has its number without the lowest bit.
        self._parent = rank & (rank - 1)
        self._children = [rank + d for d in distances if rank % (2 * d) == 0 and rank + d < size]
        # A thread that has attended a round for this rank may be finishing its last hop.
        self._lock = threading.RLock()

    def exchange(self, message: Any, timeout: float) -> dict[int, Any] | None:
        """`None` if all ranks sent the same JSON. Else each message, by a rank that sent it.

        In each hop, a rank passes on all that it has heard. After log2(ranks) hops everyone has
        heard of everyone, and of some twice, which changes neither a minimum nor a union.
        """
        payload, deadline = json.dumps(message), time.monotonic() + timeout
        try:
            with self._lock:
                is_unanimous = self._is_unanimous(payload, deadline)
                return None if is_unanimous else self._union(payload, deadline)
        except PeerLost:
            self.hang_up()
            raise

    def ask_first(
        self, report: Any, decide: Callable[[list[Any]], Envelope], timeout: float
    ) -> Envelope:
        """Only the first rank gets all reports. Its decision comes back down the tree."""
        texts = [json.dumps(report)]  # as text, so that the ranks on the way need not parse it
        # The others also wait while the first rank waits for the last, and while it decides.
        timeout = 2 * timeout if self._rank else timeout
        below = [self._hear(child, timeout) for child in self._children]
        texts += [text for each in below for text in each.by_rank]
        lost = next((each.lost for each in below if each.lost), None)
        if self._rank:
            answer = self._hear(self._parent, timeout, after=Envelope(by_rank=texts, lost=lost))
        else:
            answer = Envelope(lost=lost) if lost else decide(list(map(json.loads, texts)))
        for child in reversed(self._children):
            distance = child - self._rank
            theirs = answer._replace(by_rank=answer.by_rank[distance : 2 * distance])
            with suppress(PeerLost):  # the others must get theirs, and the next round will tell
                self._pass_json(theirs, (None, child), time.monotonic() + timeout)
        if lost := lost or answer.lost:
            raise PeerLost(*lost)
        return answer

    def hang_up(self) -> None:
        """Or the ranks that hear through this one would wait out their timeout."""
        hang_up(self._group, [peer for _, peer in self._hops])

    def _is_unanimous(self, payload: str, deadline: float) -> bool:
        low = high = digest(payload.encode())
        for hop in self._hops:
            theirs = self._pass(torch.tensor([low, high], device="cpu"), 2, hop, deadline).tolist()
            low, high = min(low, theirs[0]), max(high, theirs[1])
        return low == high

    def _union(self, payload: str, deadline: float) -> dict[int, Any]:
        senders = {payload: self._rank}
        for hop in self._hops:
            for text, rank in self._pass_json(senders, hop, deadline).items():
                senders[text] = min(rank, senders.get(text, rank))
        # In rank order, so that ties are broken alike everywhere.
        return {
            senders[text]: json.loads(text) for text in sorted(senders, key=senders.__getitem__)
        }

    def _hear(self, peer: int, timeout: float, after: Envelope | None = None) -> Envelope:
        """The peer's next message, once it has been told `after`."""
        try:
            if after is not None:
                self._pass_json(after, (None, peer), time.monotonic() + timeout)
            return Envelope(*self._pass_json(None, (peer, None), time.monotonic() + timeout))
        except PeerLost as lost:
            return Envelope(lost=(lost.rank, lost.timed_out))

    def _pass_json(self, message: Any, hop: Hop, deadline: float) -> Any:
        body = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        length = self._pass(torch.tensor([len(body)], device="cpu"), 1, hop, deadline)
        theirs = self._pass(body, 0 if hop[0] is None else int(length), hop, deadline)
        return json.loads(theirs.numpy().tobytes() or "null")

    def _pass(self, ours: Tensor, length: int, hop: Hop, deadline: float) -> Tensor:
        (source, target), theirs = hop, ours.new_empty(length)
        messages = Messages(self._group)
        if source is not None:
            messages.receive(theirs, source)
        if target is not None:
            messages.send(ours, target)
        messages.wait(deadline - time.monotonic())
        return theirs
