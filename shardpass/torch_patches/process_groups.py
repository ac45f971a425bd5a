"""Makes the process groups of a device's backend, and lets a job end after it has lost a rank."""

from __future__ import annotations

from datetime import timedelta
from functools import cache

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardpass.runtime.consensus.group import ABANDONED
from shardpass.runtime.transport.vendors import start_abort

from .compat import to_replace


def named_group(name: str, ranks: list[int], timeout: float, backend: str) -> dist.ProcessGroup:
    """A group that only its members make. Two of c10d's helpers are replaced for that one call.

    c10d would derive its name from how many groups a rank is in, which differs after a subgroup.
    After `init_process_group(device_id=...)` it would also split the world's communicator, which
    waits for every rank of the world.
    """
    _abort_after_a_loss()
    ours = {"_process_group_name": lambda *_, **__: name, "_get_split_source": lambda *_: None}
    table, options = vars(c10d), None
    if backend == "nccl":  # for the streams that it runs some collectives on
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    stock = {key: to_replace(c10d, key) for key in ours}
    table.update(ours)
    try:
        limit = timedelta(seconds=timeout)
        return dist.new_group(ranks, limit, backend, options, use_local_synchronization=True)
    finally:
        table.update(stock)


@cache
def _abort_after_a_loss() -> None:
    """`destroy_process_group` shuts groups down, for which NCCL waits for all their collectives.

    The method is replaced, since scripts import that function by name. It changes only in a world
    whose sharded models have failed. The process ends once all aborts have.
    """
    stock = to_replace(dist.ProcessGroup, "shutdown")

    def shutdown(group: dist.ProcessGroup) -> None:
        if dist.group.WORLD in ABANDONED:
            start_abort(group)
        else:
            stock(group)

    dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign, assignment]
