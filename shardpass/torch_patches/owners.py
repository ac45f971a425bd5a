"""What the patches know of sharded models, to leave all other tensors alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardpass.runtime.compat import graph_task_id
from shardpass.runtime.session import Session
from shardpass.runtime.staleness import BY_STEPS, TO_WEIGHTS, announce, renew_loans

# Not by live models, which each rank collects at a time of its own. A mesh as the key would keep
# its process groups alive.
OWNERS: WeakValueDictionary[int, Session] = WeakValueDictionary()


def session_on(mesh: DeviceMesh) -> Session | None:
    """The session of the latest model that was sharded on a mesh."""
    return OWNERS.get(hash(mesh))


@torch.compiler.disable  # Dynamo would guard on the counts, and so compile a clipping anew
def begin_step() -> None:
    """Before all ranks write to many shards, which are not counted one by one."""
    announce(TO_WEIGHTS, BY_STEPS)


@torch.compiler.disable
def end_step() -> None:
    """On a device, a rank that reads alone has to wait for the step's writes."""
    for session in OWNERS.values():
        session.server.log.settle()
    announce(BY_STEPS)
    if graph_task_id() == -1:  # or else the end of backward does it, once for all hooks
        renew_loans()


@contextmanager
def as_a_step() -> Iterator[None]:
    begin_step()
    yield
    end_step()


class Tracing:
    #: Whether `torch.compile` has met a shard. What it makes runs without `__torch_function__`.
    has_seen_a_shard = False
