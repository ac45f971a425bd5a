"""The ranks that shard together: their private connections, and the rounds in which they agree.

All models on the same ranks share one group. With a channel each, a backward pass through two
models could leave one rank waiting in the first while another waits in the second.

On a hybrid mesh the group spans all replicas. They run the same collectives in the same order, so
a replica that skipped a unit still has its part ready for the all-reduce.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol
from weakref import WeakSet, WeakValueDictionary

import torch.distributed as dist
from torch import Tensor

from shardpass.passes.errors import ShardpassError
from shardpass.passes.ir.plan import unit_label
from shardpass.runtime.collectives.link import Link
from shardpass.runtime.transport.backends import PeerLost
from shardpass.runtime.transport.vendors import Guarded, TransportFailed

from .agreement import END, SCHEDULE, SETTLE, VOTE, Request, choose, grouped_differently
from .control import Channel, digest
from .roll_call import Fault, RollCall

#: The default group, once ranks with a device's backend have stopped working together.
ABANDONED: WeakSet[dist.ProcessGroup] = WeakSet()


class Server(Protocol):
    #: Weights whose pending gradient exists only because this rank served an agreed schedule.
    unasked: set[str]
    #: Whether ranks have ever asked for one weight in different buckets. The same on all of them.
    buckets_differ: bool

    def serve(self, request: Request) -> None:
        """Take part in a collective that only other ranks need."""

    def finish_requests(self) -> None:
        """Ask for whatever this rank has put off."""

    def serve_unasked(self, request: Request) -> None:
        """Take part in a collective of an agreed schedule, which perhaps no rank needs."""

    def retract(self, names: Collection[str]) -> None:
        """Forget the zeros that were reduced for weights that no rank had a gradient for."""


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
        self.servers: WeakValueDictionary[str, Server] = WeakValueDictionary()
        self.phase = ""
        self.timeout = 0.0
        #: Why the ranks can no longer work together, once that is so.
        self.failure: str | None = None
        self.rounds = 0
        self._last_unit: str | None = None
        self._channel, self._roll_call = channel, roll_call
        #: What is left of a schedule that all ranks have agreed on.
        self.due: deque[Request] = deque()
        #: How often another request has cut such a schedule short.
        self.interruptions = 0

    def check(self) -> None:
        if self.failure:
            raise ShardpassError(
                f"This model refuses further calls after an earlier failure: {self.failure}"
            )

    def abandon(self, reason: str) -> None:
        """A collective that can never finish would block the device, and then the exit."""
        self.failure = reason
        self.due.clear()
        for link in (self.link, self.replicas):
            if link and isinstance(link.transport, Guarded):
                link.transport.abort()
                ABANDONED.update(filter(None, [dist.group.WORLD]))

    def fail(self, reason: str) -> NoReturn:
        self.abandon(reason)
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
            self.fail(f"On rank {self.ranks[self.position]} at {self._describe(request)}, {error}")
        finally:
            if self._roll_call:
                self._roll_call.waiting_since = None

    def agree(self, request: Request) -> Request:
        """Serve the other ranks until all are ready for `request`.

        Returns it with the weights that others want of the same unit added.
        """
        if request.kind in (SETTLE, END):
            for server in list(self.servers.values()):
                server.finish_requests()
        else:
            self._last_unit = request.unit
        if self.due and self.due[0] == request:
            return self.due.popleft()
        self._serve_what_is_due()
        while True:
            chosen = choose(self._round(request))
            if chosen is None:
                continue
            if chosen.is_like(request):
                return chosen
            if chosen.kind == VOTE:
                self._poll(chosen, None)
            elif chosen.kind != SETTLE:
                self._server_of(chosen).serve(chosen)

    def dissent(self, request: Request, claim: str) -> str | None:
        """`None` if every rank is at this vote with this claim. Else any rank's error, or "".

        Tokens can travel only if all take part, since a rank that serves has no graph to run.
        """
        # A rank that has served the rest of a schedule may still be on its way here.
        if self.due and self.due[0] == request and self._poll(self.agree(request), claim):
            return None
        self._serve_what_is_due()
        chosen = self.agree(request)
        return None if self._poll(chosen, claim) else chosen.note

    def _poll(self, request: Request, claim: str | None) -> bool:
        return len(self.share(claim, request)) == 1

    def share(self, message: Any, request: Request) -> list[Any]:
        """Each different message that the ranks have, once. They must be JSON."""
        with self.awaiting(request, self.ranks) as timeout:
            messages = self._channel.exchange(message, timeout) if self._channel else None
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

    def agree_on_schedule(self, first: Request, requests: Sequence[Request]) -> bool:
        """Ask once for all that a step graph will do. If any rank differs, each request asks anew.

        Returns whether every rank has a graph. If one has none, all must do without: a prefetch
        would wait for a rank that is waiting in one of the model's own collectives.
        """
        self._serve_what_is_due()
        fingerprint = str(digest(repr(requests).encode()))
        proposals = self._round(first._replace(kind=SCHEDULE, note=fingerprint))
        if all(p.kind == SCHEDULE and p.note == fingerprint for p in proposals):
            self.due.extend(requests)
        return all(proposal.kind == SCHEDULE for proposal in proposals)

    def end(self, error: BaseException | None) -> None:
        """Keep serving until every rank has finished the current phase."""
        rank = self.ranks[self.position]
        note = f"rank {rank} raised {type(error).__name__}: {str(error)[:500]}" if error else ""
        outcome = self.agree(Request(END, note=note))
        if outcome.note and not error:
            raise ShardpassError(f"This {self.phase} is void, since {outcome.note}")

    def _serve_what_is_due(self) -> None:
        """The other ranks may be counting on every collective of the schedule."""
        self.interruptions += bool(self.due)
        while self.due:
            request = self.due.popleft()
            try:
                if request.kind == VOTE:
                    self._poll(request, None)
                else:
                    self._server_of(request).serve_unasked(request)
            except Exception as error:  # as after a device-side assert
                self.fail(self.failure or f"{self._describe(request)} raised {error!r}")

    def _blame(self, suspect: Fault, request: Request) -> str:
        found = self._roll_call.find(suspect) if self._roll_call else suspect
        rank, timed_out = found or suspect
        what = f"did not answer within {self.timeout:g} s" if timed_out else "closed its connection"
        event = (
            f"rank {rank} {what}, while rank {self.ranks[self.position]} "
            f"waited at {self._describe(request)}."
        )
        if not found:
            return (
                f"{event} It may only have lost another rank. The store, which would tell, does "
                "not answer either: check the network, and the host that has the store."
            )
        return (
            f"{event} It may have died, been cut off, or made fewer calls: every rank must call "
            "the model and backward equally often. To use the model on one rank, have all enter "
            "shardpass.gathered(model)."
        )

    def _describe(self, request: Request) -> str:
        place = request._replace(phase=self.phase).describe()
        if request.kind in (SETTLE, END) and self._last_unit is not None:
            return f"{place}, after unit {unit_label(self._last_unit)!r}"
        return place

    def _round(self, request: Request) -> list[Request]:
        """What the ranks propose, once each."""
        request = request._replace(phase=self.phase)
        self.rounds += 1
        is_last = request.kind in (SETTLE, END)
        unasked = {m: sorted(s.unasked) for m, s in self.servers.items() if is_last and s.unasked}
        channel = self._channel
        with self.awaiting(request, self.ranks) as timeout:
            messages = channel.exchange((request, unasked), timeout) if channel else None
        if messages is None:
            self._retract([unasked] if is_last else [])
            return [request]
        proposals = [Request.from_json(fields) for fields, _ in messages.values()]
        for rank, proposal in zip((self.ranks[at] for at in messages), proposals, strict=True):
            if proposal.phase != request.phase:
                self.fail(
                    f"The ranks are out of step: rank {rank} is at {proposal.describe()}, and "
                    f"rank {self.ranks[self.position]} at {self._describe(request)}. Every rank "
                    "must call the model, backward and shardpass.gathered in the same order."
                )
        for model in grouped_differently(proposals) & set(self.servers):
            self.servers[model].buckets_differ = True
        if all(proposal.kind in (SETTLE, END) for proposal in proposals):
            self._retract([theirs for _, theirs in messages.values()])
        return proposals

    def _retract(self, unasked: list[dict[str, list[str]]]) -> None:
        """A weight that every rank only served keeps `grad is None`."""
        for model, server in list(self.servers.items()) if unasked else ():
            if server.unasked:
                server.retract(server.unasked.intersection(*(u.get(model, ()) for u in unasked)))
                server.unasked.clear()

    def _server_of(self, request: Request) -> Server:
        server = self.servers.get(request.model)
        if server is None:
            self.fail(
                f"Another rank is at {request.describe()}, of a model that rank "
                f"{self.ranks[self.position]} does not have. Make and keep each sharded model, "
                "and each copy of one, on every rank."
            )
        return server
