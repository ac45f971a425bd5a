"""Messages between ranks of one host, through rings in shared memory instead of TCP.

The memory is anonymous, so it needs no room in /dev/shm and is gone with the last process that has
it. Each pair of ranks also has a Unix socket. It tells how far a ring has been written and read,
and it closes when a rank dies.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

from torch import Tensor

#: What a rank has for its outgoing weights and gradients. TCP's buffers take about as much.
DATA_BYTES = 8 * 2**20
_SMALLEST_RING = 64 * 2**10
#: The bytes that a rank has written so far, and those that it has read.
_PROGRESS = struct.Struct("qq")
_POLL_SECONDS = 0.05

#: Gives every rank's message on a topic, by global rank.
Exchange = Callable[[str, Any], dict[int, Any]]


class _Transfer:
    """Like the work object of a gloo message."""

    def __init__(self, group: SharedMemoryGroup, pipe: _Pipe, tensor: Tensor) -> None:
        self._group, self.pipe, self._tensor = group, pipe, tensor
        self.address, self.left = tensor.data_ptr(), tensor.nbytes

    def wait(self, timeout: timedelta) -> None:
        if self.left:
            self._group.complete(self, time.monotonic() + timeout.total_seconds())


class _Pipe:
    """The two rings between this rank and one other."""

    def __init__(self, connection: socket.socket, descriptor: int, is_first: bool) -> None:
        connection.setblocking(False)
        self.connection, self.is_closed = connection, False
        self._memory = mmap.mmap(descriptor, 0)
        self._capacity = len(self._memory) // 2
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._out, self._in = (start, start + self._capacity)[:: 1 if is_first else -1]
        self.sends: deque[_Transfer] = deque()
        self.receives: deque[_Transfer] = deque()
        self._written = self._read = self._peer_written = self._peer_read = 0
        self._told = 0, 0

    def __del__(self) -> None:
        self.connection.close()

    @property
    def holds_up_peer(self) -> bool:
        """Whether the other rank could wait for a message that this one has already posted."""
        is_full = sum(transfer.left for transfer in self.receives) > self._capacity
        is_untold = self._told != (self._written, self._read)
        return not self.is_closed and (bool(self.sends) or is_full or is_untold)

    def advance(self, receiving: bool = True) -> None:
        """Copy what can be copied without waiting."""
        self._listen()
        # A rank that comes late must learn that the others have left, though the ring has room.
        while self.sends and not self.is_closed and (room := self._room()):
            self._written += self._copy(self.sends, self._written, room)
        self._tell()
        while receiving and self.receives and (arrived := self._peer_written - self._read):
            self._read += self._copy(self.receives, self._read, arrived)
        self._tell()

    def close(self) -> None:
        self.is_closed = True
        self.sends.clear()
        self.receives.clear()
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _room(self) -> int:
        return self._capacity - self._written + self._peer_read

    def _copy(self, transfers: deque[_Transfer], position: int, most: int) -> int:
        transfer, offset = transfers[0], position % self._capacity
        count = min(transfer.left, most, self._capacity - offset)
        if transfers is self.sends:
            ctypes.memmove(self._out + offset, transfer.address, count)
        else:
            ctypes.memmove(transfer.address, self._in + offset, count)
        transfer.address += count
        transfer.left -= count
        if not transfer.left:
            transfers.popleft()
        return count

    def _listen(self) -> None:
        while not self.is_closed:
            try:
                message = self.connection.recv(_PROGRESS.size)
            except BlockingIOError:
                return
            except ConnectionResetError:  # what the peer sent before it left is still to be read
                continue
            if message:
                self._peer_written, self._peer_read = _PROGRESS.unpack(message)
            self.is_closed = not message

    def _tell(self) -> None:
        """The system call also makes the copies visible to the other rank's core."""
        if self._told != (progress := (self._written, self._read)):
            with suppress(BlockingIOError, ConnectionError):
                self.connection.send(_PROGRESS.pack(*progress), socket.MSG_NOSIGNAL)
                self._told = progress


class SharedMemoryGroup:
    """Stands for a gloo group, which still carries the messages to other hosts.

    Messages to a rank arrive in the order in which they were sent. As with gloo, one that both
    ranks have posted completes whatever either does next: a thread carries on with those that are
    too large for the ring.
    """

    def __init__(self, gloo: Any, pipes: dict[int, _Pipe]) -> None:
        self._gloo, self._pipes = gloo, pipes
        self.rank, self.size = gloo.rank, gloo.size
        self._lock, self._has_helper = threading.Lock(), False

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Any:
        if (pipe := self._pipes.get(peer)) is None:
            return self._gloo.send(tensors, peer, tag)
        with self._lock:
            pipe.sends.append(transfer := _Transfer(self, pipe, tensors[0]))
            pipe.advance(receiving=False)
            self._call_helper(pipe)
        return transfer

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Any:
        if (pipe := self._pipes.get(peer)) is None:
            return self._gloo.recv(tensors, peer, tag)
        with self._lock:
            pipe.receives.append(transfer := _Transfer(self, pipe, tensors[0]))
            self._call_helper(pipe)
        return transfer

    def complete(self, transfer: _Transfer, deadline: float) -> None:
        with self._lock:
            while self._advance() or transfer.left:
                if not transfer.left:
                    self._call_helper(*self._pipes.values())
                    return
                if transfer.pipe.is_closed:
                    raise RuntimeError("The other rank has closed its connection.")
                if (seconds := deadline - time.monotonic()) <= 0:
                    self.close()  # or a late message would overwrite memory that has other uses
                    raise RuntimeError("Timed out waiting for the other rank.")
                self._sleep(min(seconds, _POLL_SECONDS))

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.close()

    def _advance(self) -> bool:
        """Returns whether another rank may still be waiting for this one."""
        for pipe in self._pipes.values():
            pipe.advance()
        return any(pipe.holds_up_peer for pipe in self._pipes.values())

    def _sleep(self, seconds: float) -> None:
        poll = select.poll()
        for pipe in self._pipes.values():
            if not pipe.is_closed:
                poll.register(pipe.connection, select.POLLIN)
        poll.poll(seconds * 1000)

    def _call_helper(self, *pipes: _Pipe) -> None:
        if not self._has_helper and any(pipe.holds_up_peer for pipe in pipes):
            self._has_helper = True
            threading.Thread(target=self._help, daemon=True).start()

    def _help(self) -> None:
        while True:
            with self._lock:
                if not self._advance():
                    self._has_helper = False
                    return
            self._sleep(_POLL_SECONDS)


def with_shared_memory(
    gloo: Any, ranks: Sequence[int], peers: Collection[int], nbytes: int, exchange: Exchange
) -> Any:
    """`gloo`, with rings to those of `peers` that are on this host. All its ranks call this.

    `ranks` are the group's global ranks, and `peers` places among them. The rings that this rank
    writes have about `nbytes` in all.
    """
    rank, pipes = gloo.rank(), {}
    with ExitStack() as stack:
        listener, address = None, ""
        if sys.platform == "linux" and os.environ.get("SHARDPASS_SHARED_MEMORY") != "0":
            # An abstract address leaves no file, and is reached only from this network namespace.
            address = f"\0shardpass-{secrets.token_hex(16)}"
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        host = socket.gethostname() if listener else None
        offers = exchange("offers", [host or "", address])
        near = {peer: offers[ranks[peer]][1] for peer in peers if offers[ranks[peer]][0] == host}
        ring = max(nbytes // max(len(near), 1) // _SMALLEST_RING, 1) * _SMALLEST_RING
        for peer in (peer for peer in near if peer > rank):
            with suppress(OSError):  # as in another container with the same host name
                pipes[peer] = _connect(near[peer], rank, ring)
        reached = exchange("reached", list(pipes))
        awaited = {peer for peer in near if rank in reached[ranks[peer]]}
        while listener and awaited - pipes.keys():
            connection = listener.accept()[0]
            hello, descriptors, *_ = socket.recv_fds(connection, 16, 1)
            stack.callback(os.close, descriptors[0])
            pipes[int(hello)] = _Pipe(connection, descriptors[0], is_first=False)
    return SharedMemoryGroup(gloo, pipes) if pipes else gloo


def _connect(address: str, rank: int, ring: int) -> _Pipe:
    with ExitStack() as always, ExitStack() as on_error:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        always.callback(os.close, descriptor := os.memfd_create("shardpass"))
        os.ftruncate(descriptor, 2 * ring)
        connection.connect(address)
        socket.send_fds(connection, [str(rank).encode()], [descriptor])
        on_error.pop_all()
        return _Pipe(connection, descriptor, is_first=True)
