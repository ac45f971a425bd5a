"""Meeting in a store that may still hold the keys of a run that torchrun has restarted.

A rank that read those would connect to the dead. The restart count cannot tell runs apart, since
it differs between hosts. So the first rank draws a prefix, and hands it to each other rank under
a random key of that rank's choosing, which no earlier run can have written.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch.distributed as dist

from shardpass.passes.errors import ShardpassError


def unused_part(store: dist.Store, ranks: Sequence[int], rank: int, timeout: float) -> dist.Store:
    """A view of `store` that is the same on all `ranks`, and that no earlier call has had."""
    deadline = time.monotonic() + timeout
    token = secrets.token_hex(8)
    if rank == ranks[0]:
        prefix = token
    else:
        store.set(f"asks/{rank}", token)
        wait_for_ranks(store, {ranks[0]: f"answer/{token}"}, timeout)
        prefix = store.get(f"answer/{token}").decode()
    keys = {each: f"{prefix}/arrived/{each}" for each in ranks}
    store.set(keys[rank], "")
    if rank == ranks[0]:
        _answer(store, prefix, keys, deadline)
    wait_for_ranks(store, keys, timeout, deadline)
    return dist.PrefixStore(prefix, store)


def wait_for_ranks(
    store: dist.Store, keys: Mapping[int, str], timeout: float, deadline: float | None = None
) -> None:
    """Wait until each rank has set its key, or raise an error that names those that have not."""
    seconds = timeout if deadline is None else max(deadline - time.monotonic(), 0.1)
    try:
        store.wait(list(keys.values()), timedelta(seconds=seconds))
    except RuntimeError as error:  # each kind of store has its own class
        if missing := [rank for rank, key in keys.items() if not store.check([key])]:
            raise ShardpassError(
                f"{', '.join(f'rank {rank}' for rank in missing)} did not call shard_compile "
                f"within {timeout:g} s. Every rank of the mesh must call it."
            ) from error


def _answer(store: dist.Store, prefix: str, keys: Mapping[int, str], deadline: float) -> None:
    """A question may be an old one that its rank has yet to replace, so this keeps looking."""
    answered, pause = set(), 0.001
    waiting = list(keys)
    while time.monotonic() < deadline and (
        waiting := [rank for rank in waiting if not store.check([keys[rank]])]
    ):
        for rank in waiting:
            if store.check([f"asks/{rank}"]):
                token = store.get(f"asks/{rank}").decode()
                if token not in answered:
                    answered.add(token)
                    store.set(f"answer/{token}", prefix)
        time.sleep(pause)
        pause = min(pause * 1.2, 0.1)
