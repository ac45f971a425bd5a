"""Meeting in a store that may still hold the keys of a run that torchrun has restarted.

A rank that read those would connect to the dead. The restart count cannot tell runs apart, since
it differs between hosts. So the first rank draws a prefix, and hands it to each other rank under
a random key of that rank's choosing, which no earlier run can have written.
"""

from __future__ import annotations

import json
import secrets
import time
import zlib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardpass.errors import ShardpassError


class Meeting:
    """Ranks that have no connections yet. All of them make this, which waits for the others."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self._ranks, self._rank, self._timeout = ranks, rank, timeout
        deadline = time.monotonic() + timeout
        token = secrets.token_hex(8)
        if rank == ranks[0]:
            prefix = token
            _answer(store, prefix, ranks[1:], deadline)
        else:
            store.set(f"asks/{rank}", token)
            self._wait_for(store, {ranks[0]: f"answer/{token}"}, deadline)
            prefix = store.get(f"answer/{token}").decode()
        #: A view of the store that is the same on all ranks, and that no earlier meeting has had.
        self.store = dist.PrefixStore(prefix, store)
        self.exchange("arrived", None, deadline)

    def exchange(self, topic: str, message: Any, deadline: float | None = None) -> dict[int, Any]:
        """Every rank's message, which must be JSON, by global rank.

        The first rank collects them, or the store would be asked for the square of the ranks.
        """
        store, deadline = self.store, deadline or time.monotonic() + self._timeout
        keys, collected = {each: f"{topic}/{each}" for each in self._ranks}, f"{topic}/all"
        store.set(keys[self._rank], json.dumps(message))
        if self._rank != self._ranks[0] and _arrives(store, [collected], deadline):
            messages = zlib.decompress(store.get(collected))
        else:
            self._wait_for(store, keys, deadline)
            messages = b"[" + b",".join(store.multi_get(list(keys.values()))) + b"]"
            store.set(collected, zlib.compress(messages))  # type: ignore[arg-type]
        return dict(zip(self._ranks, json.loads(messages), strict=True))

    def _wait_for(self, store: dist.Store, keys: Mapping[int, str], deadline: float) -> None:
        """Until each rank has set its key. The error names those that have not."""
        if _arrives(store, list(keys.values()), deadline):
            return
        if missing := [rank for rank, key in keys.items() if not store.check([key])]:
            raise ShardpassError(
                f"{', '.join(f'rank {rank}' for rank in missing)} did not call shard_compile "
                f"within {self._timeout:g} s. Every rank of the mesh must call it."
            )


def _arrives(store: dist.Store, keys: list[str], deadline: float) -> bool:
    try:
        store.wait(keys, timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
    except RuntimeError:  # each kind of store has its own class
        return False
    return True


def _answer(store: dist.Store, prefix: str, waiting: Sequence[int], deadline: float) -> None:
    """A question may be an old one that its rank has yet to replace, so this keeps looking."""
    answered, pause = set(), 0.001
    while time.monotonic() < deadline and (
        waiting := [rank for rank in waiting if not store.check([f"{prefix}/arrived/{rank}"])]
    ):
        for rank in waiting:
            if store.check([f"asks/{rank}"]):
                token = store.get(f"asks/{rank}").decode()
                if token not in answered:
                    answered.add(token)
                    store.set(f"answer/{token}", prefix)
        time.sleep(pause)
        pause = min(pause * 1.2, 0.1)
