"""Names a process group of ours, by replacing c10d's naming for the span of one call."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def named_group(name: str, ranks: list[int], timeout: float, backend: str) -> dist.ProcessGroup:
    """A group that only its members make. They meet under its name.

    c10d would derive that from how many groups a rank is in, which differs after a subgroup.
    """
    table = vars(c10d)
    stock, table["_process_group_name"] = table["_process_group_name"], lambda *_, **__: name
    try:
        limit = timedelta(seconds=timeout)
        return dist.new_group(ranks, limit, backend, use_local_synchronization=True)
    finally:
        table["_process_group_name"] = stock
