"""The first meeting of the ranks, and the private connections that they then open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardpass.errors import ShardpassError
from shardpass.runtime import compat
from shardpass.runtime.collectives.link import Link
from shardpass.runtime.transport import vendors
from shardpass.runtime.transport.backends import (
    CollectiveTransport,
    GlooTransport,
    LocalTransport,
    Transport,
)
from shardpass.runtime.transport.buffers import BufferPool
from shardpass.runtime.transport.shared_memory import DATA_BYTES, with_shared_memory
from shardpass.runtime.transport.sockets import Sockets
from shardpass.runtime.transport.streams import Streams

from .agreement import END, Request
from .connections import connect
from .control import Channel, digest, peers_of
from .group import Group
from .roll_call import RollCall
from .stores import Meeting

#: Makes a process group from its name, ranks, timeout and backend.
NewGroup = Callable[[str, list[int], float, str], dist.ProcessGroup]
#: Up to here, gloo ranks send rows straight to each other, which takes a connection for each pair.
MOST_DIRECT_RANKS = 128
_rendezvous_counts: WeakKeyDictionary[dist.ProcessGroup, Counter[str]] = WeakKeyDictionary()


class Rendezvous:
    """One `shard_compile` call on all ranks of a mesh, held in a store that they share."""

    def __init__(
        self, mesh: DeviceMesh, device: torch.device, timeout: float, new_group: NewGroup
    ) -> None:
        self._new_group = new_group
        self._group = mesh.get_group(mesh.ndim - 1)
        is_hybrid = mesh.size() > self._group.size()
        self._across = mesh.get_group(0) if is_hybrid else None
        #: A group that has all the mesh's ranks, and what tells the mesh from others within it.
        self.home = (dist.group.WORLD if is_hybrid else None) or self._group
        self.key = f"{device.type}{digest(str(mesh.mesh.tolist()).encode())}" if is_hybrid else ""
        counts = _rendezvous_counts.setdefault(self.home, Counter())
        counts[self.key] += 1
        self.number = counts[self.key]
        self.ranks = (
            mesh.mesh.flatten().tolist() if is_hybrid else dist.get_process_group_ranks(self._group)
        )
        self._device, self._timeout = device, timeout
        self._backend = compat.backend_of(self._group, device.type)
        # The fake backend stands for a large world in one process: nobody else will come.
        self._is_alone = len(self.ranks) == 1 or self._backend == "fake"
        if not self._is_alone:
            prefix = f"shardpass{self.key}/{self.number}"
            store = dist.PrefixStore(prefix, compat.store_of(self.home))
            self._meeting = Meeting(store, self.ranks, dist.get_rank(), timeout)

    def exchange(self, topic: str, message: Any) -> dict[int, Any]:
        """Every rank's message, by global rank, for what decides whether and how they connect."""
        if self._is_alone:
            return {dist.get_rank(): message}
        return self._meeting.exchange(topic, message)

    def connect(self) -> Group:
        """Open connections of our own, where the user's collectives cannot cross ours."""
        self._require_one_transport()
        pool = BufferPool(self._device)
        link = self._link(self._group, "data", pool)
        replicas = self._link(self._across, "replicas", pool) if self._across else None
        if self._is_alone:
            return Group(self.ranks, link, None, replicas)
        vendors.note_connected(self._backend)
        rank, size = dist.get_rank(), len(self.ranks)
        gloo = self._gloo_group("control", self.ranks, peers_of(self.ranks.index(rank), size), 0)
        roll_call = RollCall(self._meeting.store, self.ranks, rank) if size > 2 else None
        group = Group(self.ranks, link, Channel(gloo), replicas, roll_call)
        group.phase, group.timeout, group.sockets = "shard_compile", self._timeout, Sockets()
        # Not through the store, which anyone can read: a card has a secret.
        group.sockets.cards = group.share(group.sockets.card, Request(END))
        return group

    def _require_one_transport(self) -> None:
        answers = self.exchange("registered", vendors.factory_for(self._backend) is not None)
        rank_with = {answer: rank for rank, answer in answers.items()}
        if len(rank_with) > 1:
            raise ShardpassError(
                f"The ranks differ: rank {rank_with[True]} has registered a transport for "
                f"{self._backend!r}, and rank {rank_with[False]} has not. Call register_transport "
                "on every rank."
            )

    def _link(self, group: dist.ProcessGroup, purpose: str, pool: BufferPool) -> Link:
        transport = self._transport(dist.get_process_group_ranks(group), purpose, pool)
        streams = Streams(torch.get_device_module(self._device.type), self._device)
        return Link(group.rank(), group.size(), transport, pool, streams)

    def _transport(self, ranks: list[int], purpose: str, pool: BufferPool) -> Transport:
        if self._is_alone or len(ranks) == 1:
            return LocalTransport()
        factory = vendors.factory_for(self._backend)
        is_gloo = self._backend == "gloo" and self._device.type == "cpu"
        if factory is None and is_gloo and len(ranks) <= MOST_DIRECT_RANKS:
            peers = [place for place, rank in enumerate(ranks) if rank != dist.get_rank()]
            return GlooTransport(self._gloo_group(purpose, ranks, peers, DATA_BYTES), pool)
        identity = repr((self.home.group_name, self.key, self.number, purpose, ranks))
        name = f"shardpass{abs(digest(identity.encode())):x}"
        usual = compat.timeout_of(self._group, self._device)

        def limit_for(timeout: float) -> float:
            # NCCL's watchdog ends the process at this limit, so ours has to come well before it.
            return timeout if is_gloo else max(2 * timeout + 60, usual)

        with compat.lazy_gloo():
            group = self._new_group(name, ranks, limit_for(self._timeout), self._backend)
        cause = None
        try:
            transport = vendors.Guarded((factory or CollectiveTransport)(group), group, limit_for)
        except Exception as error:
            cause = error
        problem = cause and f"{type(cause).__name__}: {cause}"
        for rank, theirs in self.exchange(f"transport for {purpose}", problem).items():
            if theirs:
                raise ShardpassError(
                    f"Rank {rank} could not make the transport for {self._backend!r}. {theirs}"
                ) from cause
        if factory is None or self._backend == "nccl":
            # NCCL connects at its first operation, which needs all ranks, and an exchange may be
            # among some. Its buffers are then also allocated before a budget looks for free memory.
            table = torch.zeros(len(ranks), 1, device=self._device)
            CollectiveTransport(group).all_gather([table])(self._timeout)
        return transport

    def _gloo_group(
        self, purpose: str, ranks: list[int], peers: Collection[int], nbytes: int
    ) -> Any:
        """With `nbytes` of shared memory for the places in `peers` that are on this host."""
        # Waits set their own limits. This one also bounds a socket's silence, for later models.
        timeout = max(self._timeout, compat.timeout_of(self._group, self._device))

        def tell(topic: str, ours: Any) -> dict[int, Any]:
            return self.exchange(f"{purpose} {topic}", ours)

        gloo = connect(self._meeting, purpose, ranks, peers, timeout)
        return with_shared_memory(gloo, ranks, peers, nbytes, tell)
