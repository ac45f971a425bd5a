"""Questions from one rank to another, which a thread answers whatever that rank is doing.

A gloo message needs a receiver that expects it, so these are sockets of our own. Both ends prove
that they know the answering rank's secret. After that, only JSON and the bytes of tensors travel.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

import psutil
import torch
from cachetools import LRUCache
from torch import Tensor

from .backends import PeerLost

_LENGTH = struct.Struct("!q")
_LONGEST_TEXT = 2**24
_GREETING_SECONDS = 60
_MOST_CONNECTIONS = 128
_BROKEN = (OSError, EOFError, AuthenticationError, AssertionError)


class _Wire:
    """It has the two methods that the challenges of `multiprocessing` call."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection

    def __del__(self) -> None:
        self.connection.close()

    def send_bytes(self, data: bytes) -> None:
        self.connection.sendall(_LENGTH.pack(len(data)) + data)

    def recv_bytes(self, most: int) -> bytes:
        (length,) = _LENGTH.unpack(self._fill(bytearray(_LENGTH.size)))
        if not 0 <= length <= most:
            raise EOFError
        return bytes(self._fill(bytearray(length)))

    def send(self, value: Any) -> None:
        """JSON, or a tensor on the host."""
        is_tensor = isinstance(value, Tensor)
        head = [str(value.dtype).removeprefix("torch."), value.shape] if is_tensor else ["", value]
        self.send_bytes(json.dumps(head).encode())
        if is_tensor and value.numel():
            self.connection.sendall(_bytes_of(value.contiguous()))

    def receive(self) -> Any:
        dtype, value = json.loads(self.recv_bytes(_LONGEST_TEXT))
        if dtype:
            value = torch.empty(value, dtype=getattr(torch, dtype), device="cpu")
            self._fill(_bytes_of(value))
        return value

    def _fill(self, target: Any) -> Any:
        rest = memoryview(target)
        while rest:
            if not (count := self.connection.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return target


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class Sockets:
    def __init__(self) -> None:
        listener, self._secret = _listen(), secrets.token_hex(32)
        #: What another rank needs to ask this one, and that of all ranks.
        self.card = [*listener.getsockname()[:2], self._secret]
        self.cards: list[Any] = []
        self._answers: dict[str, weakref.WeakMethod[Any]] = {}
        self._wires: dict[str, LRUCache[int, _Wire]] = {}
        weakref.finalize(self, _close, listener, os.getpid()).atexit = False
        _in_a_thread(_accept, listener, self._secret.encode(), self._answers)

    def answer(self, topic: str, method: Callable[..., Any]) -> None:
        self._answers[topic], self._wires[topic] = (
            weakref.WeakMethod(method),
            LRUCache(_MOST_CONNECTIONS),
        )

    def ask(self, place: int, topic: str, question: list[Any], timeout: float) -> Any:
        """One thread at a time may ask about a topic."""
        try:
            wire = self._wires[topic].pop(place, None) or self._connect(place, timeout)
            wire.connection.settimeout(timeout)
            wire.send([topic, question])
            answer = wire.receive()
        except _BROKEN as error:
            raise PeerLost(place, timed_out=isinstance(error, TimeoutError)) from error
        self._wires[topic][place] = wire
        return answer

    def _connect(self, place: int, timeout: float) -> _Wire:
        host, port, secret = self.cards[place]
        wire: Any = _Wire(socket.create_connection((host, port), timeout))
        answer_challenge(wire, secret.encode())
        deliver_challenge(wire, secret.encode())
        return wire


def _in_a_thread(function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def _accept(listener: socket.socket, secret: bytes, answers: dict[str, Any]) -> None:
    with suppress(OSError):
        while True:
            with suppress(ConnectionError):
                _in_a_thread(_serve, listener.accept()[0], secret, answers)


def _serve(connection: socket.socket, secret: bytes, answers: dict[str, Any]) -> None:
    with connection, suppress(*_BROKEN):
        wire: Any = _Wire(connection)
        connection.settimeout(_GREETING_SECONDS)
        deliver_challenge(wire, secret)
        answer_challenge(wire, secret)
        connection.settimeout(None)
        while True:
            wire.send(_answer(answers, *wire.receive()))


def _answer(answers: dict[str, Any], topic: str, question: list[Any]) -> Any:
    if (method := topic in answers and answers[topic]()) in (None, False):
        raise EOFError
    return method(*question)


def _close(listener: socket.socket, owner: int) -> None:
    if os.getpid() == owner:  # a forked child would end its parent's listening
        with listener, suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def _listen() -> socket.socket:
    for family, host in _addresses():
        with suppress(OSError):
            return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    return socket.create_server(("127.0.0.1", 0))


def _addresses() -> Iterator[tuple[int, Any]]:
    """Those that gloo would listen on, since the other hosts are known to reach that."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        for each in psutil.net_if_addrs().get(interface, ()):
            if each.family in (socket.AF_INET, socket.AF_INET6):
                yield each.family, each.address
    with suppress(OSError):
        for family, *_, address in socket.getaddrinfo(socket.gethostname(), 0):
            yield family, address[0]
