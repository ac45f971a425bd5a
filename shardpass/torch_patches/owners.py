"""What the patches know of sharded models, to leave all other tensors alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardpass.runtime.consensus.group import Group
from shardpass.runtime.engine import Engine
from shardpass.runtime.shards import Shard


class Owner(Protocol):
    """The models that are sharded over one group of ranks."""

    group: Group
    deferred: list[tuple[Shard, Callable[[bool], None]]] | None

    def meet(self, phase: str) -> None: ...
    def complete_gradient(self, param: Tensor) -> None: ...
    def engines(self) -> list[Engine]: ...


# Not by live models, which each rank collects at a time of its own. A mesh as the key would keep
# its process groups alive.
OWNERS: WeakValueDictionary[int, Owner] = WeakValueDictionary()
#: Those with gradients that `no_sync` may have kept whole.
OWING: WeakSet[Owner] = WeakSet()


def session_on(mesh: DeviceMesh) -> Owner | None:
    """The session of the latest model that was sharded on a mesh."""
    return OWNERS.get(hash(mesh))


class Touches:
    """Counts what may have written to a shard unseen: its `.data`, its local rows, a fused step."""

    count = 0


class Tracing:
    #: Whether `torch.compile` has met a shard. What it makes runs without `__torch_function__`.
    has_seen_a_shard = False


class Pickling:
    #: Why shards may not be pickled, while that is so.
    refusal = ""
