"""What the patches know of sharded models, to leave all other tensors alone."""

from __future__ import annotations

from weakref import WeakValueDictionary

from torch.distributed.device_mesh import DeviceMesh

from shardpass.runtime.session import Session

# Not by live models, which each rank collects at a time of its own. A mesh as the key would keep
# its process groups alive.
OWNERS: WeakValueDictionary[int, Session] = WeakValueDictionary()


def session_on(mesh: DeviceMesh) -> Session | None:
    """The session of the latest model that was sharded on a mesh."""
    return OWNERS.get(hash(mesh))


def settle_all() -> None:
    """After writes to local rows: on a device, a rank that reads alone has to wait for those."""
    for session in OWNERS.values():
        session.server.settle()


class Tracing:
    #: Whether `torch.compile` has met a shard. What it makes runs without `__torch_function__`.
    has_seen_a_shard = False
