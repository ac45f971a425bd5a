"""Run a function on ranks in fresh processes, and leave none behind whatever happens."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from shardpass.errors import ShardpassError

Result = TypeVar("Result")

_job_numbers = itertools.count()


class RankFailed(ShardpassError):
    """A rank raised, died, or did not finish in time."""

    def __init__(self, rank: int, reason: str, details: str = "") -> None:
        super().__init__(f"rank {rank} failed: {reason}\n{details}".strip())
        self.reason = reason


@dataclass(frozen=True)
class Launcher:
    """Starts local ranks or, under torchrun, one process that stands for this rank."""

    world_size: int = 2
    device_type: str = "cpu"
    threads: int = 1
    #: Seconds that a collective may wait, and that the whole function may take.
    timeout: float = 600
    limit: float | None = None
    start_method: str = "spawn"

    def run(self, function: Callable[[], Result]) -> list[Result]:
        """The results of the ranks that were started here. `function` must be picklable."""
        context: Any = multiprocessing.get_context(self.start_method)
        processes, connections = [], {}
        with tempfile.TemporaryDirectory(prefix="shardpass-") as folder:
            try:
                for rank, join in self._ranks(folder).items():
                    ours, theirs = context.Pipe(duplex=False)
                    process = context.Process(target=_serve, args=(join, function, theirs))
                    with _deaf_to_interrupts():
                        process.start()
                        processes.append(process)
                    theirs.close()
                    connections[ours] = rank
                return self._collect(connections)
            finally:
                for process in processes:
                    process.kill()
                    process.join()

    def _ranks(self, folder: str) -> dict[int, Callable[[], None]]:
        if not dist.is_torchelastic_launched():
            ranks = range(self.world_size)
            return {rank: partial(self._join_local, f"{folder}/store", rank) for rank in ranks}
        _, rank, world_size = _torchrun_rendezvous()
        return {rank: partial(self._join_torchrun, next(_job_numbers), rank, world_size)}

    def _join_local(self, path: str, rank: int) -> None:
        loopback = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
        if loopback:
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback[0]
        self._join(dist.FileStore(path, self.world_size), rank, rank, self.world_size)

    def _join_torchrun(self, job: int, rank: int, world_size: int) -> None:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        local_rank = int(os.environ["LOCAL_RANK"])
        self._join(dist.PrefixStore(f"job/{job}", store), rank, local_rank, world_size)

    def _join(self, store: dist.Store, rank: int, local_rank: int, world_size: int) -> None:
        torch.set_num_threads(self.threads)
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        backend = take_device(self.device_type, local_rank, local_size)
        timeout = timedelta(seconds=self.timeout)
        dist.init_process_group(backend, None, timeout, world_size, rank, store)

    def _collect(self, connections: dict[Connection, int]) -> list[Any]:
        results = {}
        deadline = self.limit and time.monotonic() + self.limit
        while connections:
            ready: list[Any] = wait(connections, deadline and max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankFailed(min(connections.values()), f"timed out after {self.limit:g} s")
            for connection in ready:
                rank = connections.pop(connection)
                try:
                    results[rank], failure = connection.recv()
                except EOFError:
                    raise RankFailed(rank, "its process died") from None
                if failure:
                    raise RankFailed(rank, *failure)
        return [results[rank] for rank in sorted(results)]


def take_device(device_type: str, local_rank: int, local_size: int) -> str:
    """Select this rank's device, sharing one if there are too few. Returns the backend to use."""
    if device_type == "cpu":
        return "gloo"
    count = torch.accelerator.device_count()
    torch.accelerator.set_device_index(local_rank % count)
    if local_size > count:
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts. It then uses
        # sockets, so this checks results and memory, but says little about speed.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{local_rank}"
    return f"cpu:gloo,{device_type}:{dist.get_default_backend_for_device(device_type)}"


@cache
def _torchrun_rendezvous() -> tuple[dist.Store, int, int]:
    """Cached, since this process may host the store that all later jobs meet in."""
    return next(dist.rendezvous("env://"))


@contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """A new process inherits this, so Ctrl-C reaches only the parent, which then ends it."""
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _serve(join: Callable[[], None], function: Callable[[], Any], connection: Connection) -> None:
    watcher = threading.Thread(target=_exit_with_parent)
    watcher.start()
    # tqdm's own lock is a named semaphore, which a process that is ended would leave behind.
    tqdm.set_lock(threading.RLock())
    try:
        join()
        result = function()
        # Under torchrun each parent ends its process at once, while a peer might still need it.
        dist.all_reduce(torch.zeros(1))
        connection.send((result, None))
    except Exception as error:
        connection.send((None, (f"{type(error).__name__}: {error}", traceback.format_exc())))
    # Connections stay open, so that the first failure reported is the cause and not a lost peer.
    watcher.join()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
