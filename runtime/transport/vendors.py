"""Transports from outside the package, by the backend that they serve."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partialmethod
from threading import Thread
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardpass.errors import ShardpassError

from .backends import CollectiveTransport, Finish, PeerLost, Transport

Factory = Callable[[dist.ProcessGroup], Transport]

_METHODS = ("all_gather", "reduce_scatter", "all_reduce", "broadcast")
_factories: dict[str, Factory] = {}
# By world, so that a program that destroys its process group may choose anew.
_connected: WeakKeyDictionary[dist.ProcessGroup, set[str]] = WeakKeyDictionary()


def register_transport(backend: str, factory: Factory) -> None:
    """Move the weights and gradients of meshes on `backend` through a transport of your own.

    Every rank calls this before its first `shard_compile` on that backend.

    Args:
        backend: the name of a `torch.distributed` backend, such as "nccl".
        factory: is given a process group that nothing else uses, and returns a `Transport` among
            its ranks. All of them call it at the same time.
    """
    if not isinstance(backend, str) or not re.fullmatch(r"[^\s:,]+", backend):
        raise ShardpassError(
            f"register_transport got the backend {backend!r}. Pass the name of one backend, "
            'without a device, such as "nccl".'
        )
    if not callable(factory):
        raise ShardpassError(
            f"register_transport got a {type(factory).__name__} as the factory. Pass a class or "
            "a function that takes a process group and returns a transport."
        )
    backend, world = backend.lower(), dist.group.WORLD
    if world and backend in _connected.get(world, ()) and _factories.get(backend) != factory:
        raise ShardpassError(
            f"The ranks are already connected over {backend!r}, and all models share those "
            "connections. Call register_transport before the first shard_compile."
        )
    _factories[backend] = factory


def factory_for(backend: str) -> Factory | None:
    return _factories.get(backend)


def note_connected(backend: str) -> None:
    assert dist.group.WORLD is not None
    _connected.setdefault(dist.group.WORLD, set()).add(backend)


class TransportFailed(Exception):
    """A transport raised, without saying which peer was at fault."""


def start_abort(group: dist.ProcessGroup) -> Thread:
    """In a thread, since one abort may wait for a kernel that only another group's abort ends."""

    def abort() -> None:
        with suppress(RuntimeError):  # not every backend can, and the first error matters more
            group.abort()

    thread = Thread(target=abort, name="shardpass abort")
    thread.start()
    return thread


class Guarded:
    """A transport that is not ours. After any error of its, the ranks are no longer in step."""

    def __init__(
        self, transport: Transport, group: dist.ProcessGroup, limit_for: Callable[[float], float]
    ) -> None:
        """`limit_for` gives the group's timeout for a model's."""
        self._transport, self._group, self._stock = transport, group, CollectiveTransport(group)
        self._name, self._limit_for, self._limit = type(transport).__name__, limit_for, 0.0
        if missing := [name for name in _METHODS if not callable(getattr(transport, name, None))]:
            raise ShardpassError(
                f"The factory returned a {self._name}, which lacks {', '.join(missing)}. "
                "See shardpass.Transport for the four methods."
            )

    def abort(self) -> Thread:
        return start_abort(self._group)

    def outlast(self, timeout: float) -> None:
        """Keep the backend from giving up before a model with this timeout does."""
        self._limit = max(self._limit, self._limit_for(timeout))
        with suppress(RuntimeError):  # a backend without a watchdog may have no such setting
            self._group.set_timeout(timedelta(seconds=self._limit))

    def _start(self, method: str, *args: object) -> Finish:
        with self._reporting(method):
            theirs = getattr(self._transport, method, getattr(self._stock, method))(*args)
        if not callable(theirs):
            raise TransportFailed(
                f"{self._name}.{method} returned {type(theirs).__name__} instead of a function "
                "that takes a timeout and completes the collective"
            )

        def finish(timeout: float) -> None:
            with self._reporting(method):
                theirs(timeout)

        return finish

    all_gather = partialmethod(_start, "all_gather")
    reduce_scatter = partialmethod(_start, "reduce_scatter")
    all_reduce = partialmethod(_start, "all_reduce")
    broadcast = partialmethod(_start, "broadcast")
    exchange = partialmethod(_start, "exchange")

    @contextmanager
    def _reporting(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, PeerLost) and error.rank in range(self._group.size()):
                raise
            raise TransportFailed(
                f"{self._name}.{method} raised {type(error).__name__}: {error}"
            ) from error
