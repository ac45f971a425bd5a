"""Private gloo groups, in which a rank is connected only to the ranks that it talks to."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardpass.errors import ShardpassError
from shardpass.runtime import compat
from shardpass.runtime.transport.backends import Messages, PeerLost

from .stores import Meeting

INTERFACE_ADVICE = (
    "gloo may have picked a network interface that the other hosts cannot reach. Set "
    "GLOO_SOCKET_IFNAME to the right one, as in GLOO_SOCKET_IFNAME=eth0."
)
# The ranks have just met in the store, so none is merely late.
_CONNECT_SECONDS = 60


def connect(
    meeting: Meeting, purpose: str, ranks: Sequence[int], peers: Collection[int], timeout: float
) -> Any:
    """A gloo group of `ranks`. All who are in the meeting call this, each with its own group.

    `peers` are places among `ranks`, and each names this rank in turn.
    """

    def raise_on_all(topic: str, problem: str) -> None:
        for rank, theirs in meeting.exchange(f"{purpose} {topic}", problem).items():
            if theirs:
                raise ShardpassError(f"Rank {rank} {theirs}. {INTERFACE_ADVICE}")

    store = dist.PrefixStore(f"{purpose}/{ranks[0]}", meeting.store)
    place, gloo, problem = ranks.index(dist.get_rank()), None, ""
    try:
        gloo = compat.private_gloo_group(store, place, len(ranks), timeout)
    except RuntimeError as error:
        problem = f"could not listen ({error})"
    raise_on_all("listening", problem)
    unreached = [ranks[peer] for peer in _unreached(gloo, peers, min(timeout, _CONNECT_SECONDS))]
    raise_on_all("connected", f"could not reach ranks {unreached}" if unreached else "")
    return gloo


def _unreached(gloo: Any, peers: Collection[int], seconds: float) -> list[int]:
    """A first message blocks until the peer sends its own, so each peer gets a thread."""
    reached, deadline = set(), time.monotonic() + seconds

    def greet(peer: int) -> None:
        messages = Messages(gloo)
        messages.send(torch.zeros(1, device="cpu"), peer)
        messages.receive(torch.zeros(1, device="cpu"), peer)
        try:
            messages.wait(seconds)
        except PeerLost:
            return
        reached.add(peer)

    threads = [threading.Thread(target=greet, args=(peer,), daemon=True) for peer in peers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return sorted(set(peers) - reached)
