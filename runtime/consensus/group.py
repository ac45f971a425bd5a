"""The ranks that shard together: their private connections, and what happens when one fails.

All models on the same ranks share one group. With a channel each, a backward pass through two
models could leave one rank waiting in the first while another waits in the second.

On a hybrid mesh the group spans all replicas. They run the same collectives in the same order, so
a replica that skipped a unit still has its part ready for the all-reduce.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor

from shardpass.errors import ShardpassError, unit_label
from shardpass.runtime.collectives.link import Link
from shardpass.runtime.signals import SIGNALS
from shardpass.runtime.transport.backends import GlooTransport, PeerLost
from shardpass.runtime.transport.sockets import Sockets
from shardpass.runtime.transport.vendors import Guarded, TransportFailed

from .agreement import END, SETTLE, Request
from .control import Channel
from .roll_call import Fault, RollCall

#: The default group, once ranks with a device's backend have stopped working together.
ABANDONED: WeakSet[dist.ProcessGroup] = WeakSet()
_IN_STEP = (
    "Every rank must make the calls that train or write equally often, and in the same order. "
    "One rank alone may call the model under torch.no_grad()."
)


class Group:
    def __init__(
        self,
        ranks: Sequence[int],
        link: Link,
        channel: Channel | None,
        replicas: Link | None = None,
        roll_call: RollCall | None = None,
    ) -> None:
        #: Global ranks, which are what users know them by, one replica after the other.
        self.ranks = list(ranks)
        #: To the ranks that hold the other shards, and to those that hold the same ones.
        self.link, self.replicas = link, replicas
        first = replicas.rank * link.size if replicas else 0
        #: This rank's place in `ranks`.
        self.position = first + link.rank
        self.shard_ranks = self.ranks[first : first + link.size]
        self.replica_ranks = self.ranks[link.rank :: link.size]
        self.phase = ""
        self.timeout = 0.0
        #: Why the ranks can no longer work together, once that is so.
        self.failure: str | None = None
        self.rounds = 0
        #: The unit that this rank asked for last, for messages.
        self.last_unit: str | None = None
        #: The sum of the digests of the user's writes to shards: an int, or a scalar on the device.
        self.writes: Any = 0
        #: Earlier terms of it on their way to the host: each event, with its target and source.
        self._fetching: list[tuple[Any, Tensor, Tensor]] = []
        #: For reads by one rank, and while this rank is in one, what fetches a weight.
        self.sockets: Sockets | None = None
        self.fetch: Callable[[Any], Tensor] | None = None
        self._channel, self._roll_call = channel, roll_call

    def check(self) -> None:
        if self.failure:
            raise ShardpassError(
                f"This model refuses further calls after an earlier failure: {self.failure}"
            )

    def abandon(self, reason: str) -> None:
        """A collective that can never finish would block the device, and then the exit."""
        self.failure = self.failure or reason
        for abort in [transport.abort() for transport in self._on_backends()]:
            ABANDONED.update(filter(None, [dist.group.WORLD]))
            abort.join()

    def admit(self, timeout: float) -> None:
        """A model with this timeout joins those that share the connections."""
        self.phase, self.timeout = "shard_compile", timeout
        for transport in self._on_backends():
            transport.outlast(timeout)

    def _on_backends(self) -> list[Guarded]:
        transports = (link.transport for link in (self.link, self.replicas) if link)
        return [transport for transport in transports if isinstance(transport, Guarded)]

    def fetch_writes(self) -> None:
        """Start to copy `writes` to the host, ahead of the work that a read would wait for."""
        if isinstance(self.writes, Tensor):
            with self.link.streams.communicating() as done:
                copy = self.writes.to("cpu", non_blocking=True)
            self._fetching.append((done, copy, self.writes))
            self.writes = 0

    def read_writes(self) -> int:
        self.writes = int(self.writes)
        while self._fetching:
            done, copy, _ = self._fetching.pop()
            self.link.streams.host_after(done)
            self.writes += int(copy)
        return self.writes

    def hang_up(self) -> None:
        """After a failure: end the waits of other ranks that have not noticed it yet."""
        for link in (self.link, self.replicas):
            if link and isinstance(link.transport, GlooTransport):
                link.transport.hang_up()
        if self._channel:
            self._channel.hang_up()

    def fail(self, reason: str) -> NoReturn:
        self.abandon(reason)
        SIGNALS.release()  # the likely cause, and the script may want to save
        raise ShardpassError(reason)

    @contextmanager
    def awaiting(self, request: Request, among: Sequence[int] = ()) -> Iterator[float]:
        """Yields the timeout, and turns a lost peer into an error that names it and `request`.

        `among` has the ranks of the connection that the body uses, if that is not `link`.
        """
        self.check()
        if self._roll_call:
            self._roll_call.waiting_since = time.monotonic()
        try:
            yield self.timeout
        except PeerLost as lost:
            suspect = Fault((among or self.shard_ranks)[lost.rank], lost.timed_out)
            self.fail(self._blame(suspect, request))
        except TransportFailed as error:
            self.fail(f"On rank {self.ranks[self.position]} at {self.describe(request)}, {error}")
        finally:
            if self._roll_call:
                self._roll_call.waiting_since = None

    def exchange(self, message: Any, timeout: float) -> dict[int, Any] | None:
        return self._channel.exchange(message, timeout) if self._channel else None

    def check_in_step(self, proposals: dict[int, Request]) -> None:
        """`proposals` has each different request of a round, by the place of a rank that has it."""
        for at, proposal in proposals.items():
            if proposal.phase != self.phase:
                ours = next(each for each in proposals.values() if each.phase == self.phase)
                self.fail(
                    f"The ranks are out of step: rank {self.ranks[at]} is at "
                    f"{proposal.describe()}, and rank {self.ranks[self.position]} at "
                    f"{self.describe(ours)}. {_IN_STEP}"
                )

    def share(self, message: Any, request: Request) -> list[Any]:
        """Each different message that the ranks have, once. They must be JSON."""
        with self.awaiting(request, self.ranks) as timeout:
            messages = self.exchange(message, timeout)
        return [message] if messages is None else list(messages.values())

    def broadcast(self, tensor: Tensor, source: int, request: Request) -> None:
        """Overwrite a contiguous tensor with that of the rank at `source` in `ranks`."""
        replica, place = divmod(source, self.link.size)
        if not self.replicas or self.replicas.rank == replica:
            with self.awaiting(request) as timeout:
                self.link.transport.broadcast(tensor, place)(timeout)
        if self.replicas:
            with self.awaiting(request, self.replica_ranks) as timeout:
                self.replicas.transport.broadcast(tensor, replica)(timeout)

    def _blame(self, suspect: Fault, request: Request) -> str:
        found = self._roll_call.find(suspect) if self._roll_call else suspect
        rank, timed_out = found or suspect
        what = f"did not answer within {self.timeout:g} s" if timed_out else "closed its connection"
        event = (
            f"rank {rank} {what}, while rank {self.ranks[self.position]} "
            f"waited at {self.describe(request)}."
        )
        if not found:
            return (
                f"{event} It may only have lost another rank. The store, which would tell, does "
                "not answer either: check the network, and the host that has the store."
            )
        return f"{event} It may have died, been cut off, or made fewer calls. {_IN_STEP}"

    def describe(self, request: Request) -> str:
        place = request._replace(phase=self.phase).describe()
        if request.kind in (SETTLE, END) and self.last_unit is not None:
            return f"{place}, after unit {unit_label(self.last_unit)!r}"
        return place
