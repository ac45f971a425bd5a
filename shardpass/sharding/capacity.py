"""`memory_budget="auto"`: what the devices have room for."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from .tensor_parallel import own_part

#: The part that is left for fragmentation, the communication library and other tensors.
AUTO_RESERVE = 0.1
_CONTAINER = Path("/sys/fs/cgroup")


def automatic_budget(
    device: torch.device, own: Iterable[Tensor], exchange: Callable[[str, Any], dict[int, Any]]
) -> int:
    """The least over the ranks. Those that share a device share it equally.

    `own` has the model's tensors, whose memory is the budget's to spend.
    """
    held = sum(part.nbytes for part in map(own_part, own) if part.device == device)
    place, free, cached = _room_on(device)
    ranks = exchange("room", [f"{socket.gethostname()} {place}", free, cached + held]).values()
    sharers = Counter(place for place, _, _ in ranks)
    return int(
        min(free / sharers[place] + ours for place, free, ours in ranks) * (1 - AUTO_RESERVE)
    )


def _room_on(device: torch.device) -> tuple[str, int, int]:
    """What tells a device from its host's others, its free bytes, and the allocator's idle ones."""
    if device.type == "cpu":
        return "cpu", min([psutil.virtual_memory().available, *_left_in_container()]), 0
    module = torch.get_device_module(device)
    place = getattr(module.get_device_properties(device), "uuid", device)
    idle = module.memory_reserved(device) - module.memory_allocated(device)
    return str(place), module.mem_get_info(device)[0], idle


def _left_in_container() -> list[int]:
    limit = _CONTAINER / "memory.max"
    if not limit.exists() or not limit.read_text().strip().isdecimal():
        return []
    # Not `memory.current`, which counts the files that the kernel has cached.
    used = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
    return [int(limit.read_text()) - int(used["anon"]) - int(used["shmem"])]
