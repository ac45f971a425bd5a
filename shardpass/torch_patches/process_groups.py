"""Makes a process group of ours, by replacing two of c10d's helpers for the span of one call."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .compat import to_replace


def named_group(name: str, ranks: list[int], timeout: float, backend: str) -> dist.ProcessGroup:
    """A group that only its members make.

    c10d would derive its name from how many groups a rank is in, which differs after a subgroup.
    After `init_process_group(device_id=...)` it would also split the world's communicator, which
    waits for every rank of the world.
    """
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
