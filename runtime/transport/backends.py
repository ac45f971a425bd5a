"""How bytes move between ranks. The backend of the process group picks the transport."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardpass.runtime import compat

from .buffers import Arena, BufferPool, Piece
from .shared_memory import SharedMemoryGroup

#: Completes a collective, waiting at most the given seconds.
Finish = Callable[[float], None]
#: A contiguous tensor, after the rank that it goes to or comes from.
Message = tuple[int, Tensor]
# Once a peer is lost, how long messages to the others may still take.
_GRACE_SECONDS = 2


class PeerLost(Exception):
    """What a transport raises when the peer at `rank` in its group is silent or gone.

    It never reaches the user, who gets a `ShardpassError` that names the rank and the unit.
    """

    def __init__(self, rank: int, timed_out: bool) -> None:
        super().__init__(rank, timed_out)
        self.rank, self.timed_out = rank, timed_out


class Transport(Protocol):
    """Collectives over contiguous tensors of shape (ranks, n), where row r belongs to rank r.

    All ranks start the same ones in the same order. Each method returns a function that completes
    the collective, given a timeout in seconds. Ranks may call those in different orders.
    """

    def all_gather(self, tables: Sequence[Tensor]) -> Finish:
        """Fill in the other ranks' rows. This rank's row is already in place."""

    def reduce_scatter(self, tables: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        """Write the sum over ranks of this rank's row to `sums`, leaving `tables` unchanged."""

    def all_reduce(self, parts: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        """Write the sum over ranks of each flat part to `sums`, with the same bits on all."""

    def broadcast(self, tensor: Tensor, source: int) -> Finish:
        """Overwrite a contiguous tensor with the one of rank `source`."""


def exchange_on(transport: Any, sends: Sequence[Message], receives: Sequence[Message]) -> Finish:
    """Point-to-point messages, which two ranks list in the same order.

    The method is no part of `Transport`: for a vendor's that lacks it, `Guarded` has the backend's.
    """
    return transport.exchange(sends, receives) if sends or receives else _finished


def _finished(timeout: float) -> None:
    """For collectives that the device's stream orders, or that have nothing to wait for."""


def _as_bytes(tensor: Tensor) -> Tensor:
    # Backends refuse some dtypes, float8 among them, and moving data needs none.
    return tensor.reshape(-1).view(torch.uint8)


def _as_real(flat: Tensor) -> Tensor:
    # NCCL has no complex dtypes, and c10d converts them for an all-reduce but no reduce-scatter.
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


class _Refused:
    """A message to a peer that was already gone."""

    def __init__(self, error: RuntimeError) -> None:
        self._error = error

    def wait(self, timeout: timedelta) -> None:
        raise self._error


class Messages:
    """Point-to-point messages in flight on a gloo group."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._pending: list[tuple[int, Any]] = []

    def send(self, tensor: Tensor, peer: int) -> None:
        self._post(self._group.send, tensor, peer)

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._post(self._group.recv, tensor, peer)

    def _post(self, call: Callable[..., Any], tensor: Tensor, peer: int) -> None:
        if tensor.numel():
            try:
                self._pending.append((peer, call([_as_bytes(tensor)], peer, 0)))
            except RuntimeError as error:
                # Not raised yet: the other peers must get theirs, or they would blame this rank.
                self._pending.append((peer, _Refused(error)))

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        lost: PeerLost | None = None
        for peer, work in self._pending:
            if lost and (lost.timed_out or peer == lost.rank):
                continue
            try:
                # gloo reads zero as "no limit".
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
            except RuntimeError as error:
                lost = lost or PeerLost(peer, timed_out=time.monotonic() > deadline - 0.01)
                lost.__cause__ = lost.__cause__ or error
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        self._pending.clear()
        if lost:
            raise lost


def hang_up(group: Any, peers: Sequence[int]) -> None:
    if isinstance(group, SharedMemoryGroup):
        group.close()
    for peer in peers:
        # gloo has no call for it, but closes its connections when a wait times out.
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))


class GlooTransport:
    """Sends rows straight into place: several times faster than gloo's own reduce-scatter."""

    def __init__(self, group: Any, pool: BufferPool) -> None:
        self._group, self._pool = group, pool
        self._rank, self._size = group.rank(), group.size()
        self._peers = [peer for peer in range(self._size) if peer != self._rank]

    def hang_up(self) -> None:
        hang_up(self._group, self._peers)

    @staticmethod
    def scratch(sums: Sequence[Piece], ranks: int) -> list[Piece]:
        """A reduce receives each other rank's term apart, but the first into the sum itself."""
        return [piece for piece in sums for _ in range(ranks - 2)]

    def all_gather(self, tables: Sequence[Tensor]) -> Finish:
        messages = Messages(self._group)
        for table in tables:
            for peer in self._peers:
                messages.receive(table[peer], peer)
                messages.send(table[self._rank], peer)
        return messages.wait

    def reduce_scatter(self, tables: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        messages = Messages(self._group)
        first, *later = self._peers
        scratch = Arena(self._pool, self.scratch([(t.numel(), t.dtype) for t in sums], self._size))
        spare = iter(scratch.pieces)
        terms = []
        for table, total in zip(tables, sums, strict=True):
            rows = {first: total, **{peer: next(spare) for peer in later}}
            for peer, row in rows.items():
                messages.receive(row, peer)
                messages.send(table[peer], peer)
            rows[self._rank] = table[self._rank]
            terms.append([rows[rank] for rank in range(self._size) if rank != first])

        def finish(timeout: float) -> None:
            messages.wait(timeout)
            # In rank order, so that replicated values get the same bits on every rank.
            for total, rows in zip(sums, terms, strict=True):
                for row in rows:
                    total.add_(row)
            scratch.release()

        return finish

    def all_reduce(self, parts: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        # One round, so that no second one depends on when each rank waits.
        return self.reduce_scatter([part.expand(self._size, -1) for part in parts], sums)

    def broadcast(self, tensor: Tensor, source: int) -> Finish:
        messages = Messages(self._group)
        if source == self._rank:
            for peer in self._peers:
                messages.send(tensor, peer)
        else:
            messages.receive(tensor, source)
        return messages.wait

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Finish:
        messages = Messages(self._group)
        for peer, tensor in receives:
            messages.receive(tensor, peer)
        for peer, tensor in sends:
            messages.send(tensor, peer)
        return messages.wait


class CollectiveTransport:
    """The backend's own collectives, in place and coalesced, ordered by the current stream."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def all_gather(self, tables: Sequence[Tensor]) -> Finish:
        with compat.coalesced(self._group, len(tables)):
            for table in tables:
                own = _as_bytes(table[self._group.rank()])
                compat.all_gather_single(_as_bytes(table), own, group=self._group)
        return _finished

    def reduce_scatter(self, tables: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        for dtype in dict.fromkeys(table.dtype for table in tables):
            pairs = [pair for pair in zip(tables, sums, strict=True) if pair[0].dtype == dtype]
            with compat.coalesced(self._group, len(pairs)):
                for table, total in pairs:
                    terms = _as_real(table.view(-1))
                    compat.reduce_scatter_single(_as_real(total), terms, group=self._group)
        return _finished

    def all_reduce(self, parts: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        for part, total in zip(parts, sums, strict=True):
            total.copy_(part)
        for dtype in dict.fromkeys(total.dtype for total in sums):
            alike = [total for total in sums if total.dtype == dtype and total.numel()]
            with compat.coalesced(self._group, len(alike)):
                for total in alike:
                    dist.all_reduce(total, group=self._group)
        return _finished

    def broadcast(self, tensor: Tensor, source: int) -> Finish:
        dist.broadcast(_as_bytes(tensor), group=self._group, group_src=source)
        return _finished

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Finish:
        operations = [
            dist.P2POp(call, _as_bytes(tensor), group=self._group, group_peer=peer)
            for call, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return _finished


class LocalTransport:
    """A world of one."""

    def all_gather(self, tables: Sequence[Tensor]) -> Finish:
        return _finished

    def reduce_scatter(self, tables: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        for table, total in zip(tables, sums, strict=True):
            total.copy_(table[0])
        return _finished

    def all_reduce(self, parts: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        return self.reduce_scatter([part[None] for part in parts], sums)

    def broadcast(self, tensor: Tensor, source: int) -> Finish:
        return _finished

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Finish:
        return _finished
