"""What the devices have room for, and what keeps a budget's tensors within it.

The caching allocator runs out at the bytes that it has reserved, not at those of tensors.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch
from torch import Tensor

from shardpass.runtime.compat import add_allocator_setting, allocator_settings
from shardpass.runtime.consensus.agreement import END, Request
from shardpass.runtime.consensus.group import Group

from .tensor_parallel import own_part

#: The part that is left for fragmentation, the communication library and other tensors.
AUTO_RESERVE = 0.1
# On a device, half of that is for what NCCL, cuBLAS and kernels allocate when they are first used.
_FOR_LIBRARIES = AUTO_RESERVE / 2
# Segments of fixed size need far more than the other half, once lengths change from step to step.
_FOR_FIXED_SEGMENTS = 0.2
_CONTAINER = Path("/sys/fs/cgroup")


def expand_segments(device: torch.device) -> bool:
    """Let the allocator give back any free page, unless the user has chosen. Returns if it can."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return False
    if "expandable_segments" not in allocator_settings():
        add_allocator_setting("expandable_segments:True")
    return "expandable_segments:False" not in allocator_settings().replace(" ", "")


def automatic_budget(device: torch.device, own: Iterable[Tensor], group: Group) -> int:
    """The least over the ranks. Those that share a device share it equally.

    `own` has the sharded models' tensors, whose memory is the budget's to spend.
    """
    held = _bytes_on(device, own)
    place, free = _room_on(device)
    place = f"{socket.gethostname()} {place}"
    places = group.share([group.position, place], Request(END))
    share = free / sum(theirs == place for _, theirs in places)
    reserve = AUTO_RESERVE
    if device.type != "cpu":
        share = _leave_room_for_libraries(device, share)
        reserve = AUTO_RESERVE - _FOR_LIBRARIES if expand_segments(device) else _FOR_FIXED_SEGMENTS
    budget = max(int((share + held) * (1 - reserve)), 1)
    return min(group.share(budget, Request(END)))


def allocated_beside(device: torch.device, own: Iterable[Tensor]) -> int:
    """The bytes of all other tensors, where the device counts them."""
    module = torch.get_device_module(device)
    if not hasattr(module, "memory_allocated"):
        return 0
    return max(module.memory_allocated(device) - _bytes_on(device, own), 0)


def _bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    return sum(part.nbytes for part in map(own_part, tensors) if part.device == device)


def _leave_room_for_libraries(device: torch.device, share: float) -> float:
    """Returns how much of this rank's share of the free memory the allocator may still reserve.

    It is held to that. Its cache would else fill the device, and only its own requests empty it.
    """
    module = torch.get_device_module(device)
    total, reserved = module.mem_get_info(device)[1], module.memory_reserved(device)
    most = max(reserved + share - total * _FOR_LIBRARIES, reserved)
    if hasattr(module, "get_per_process_memory_fraction"):
        most = min(most, module.get_per_process_memory_fraction(device) * total)
        module.set_per_process_memory_fraction(most / total, device)
    return most - reserved


def _room_on(device: torch.device) -> tuple[str, int]:
    """What tells a device from its host's others, and its free bytes."""
    if device.type == "cpu":
        return "cpu", min([psutil.virtual_memory().available, *_left_in_container()])
    module = torch.get_device_module(device)
    place = getattr(module.get_device_properties(device), "uuid", device)
    module.empty_cache()  # what the allocator keeps after this lies in gaps, which may fit nothing
    return str(place), module.mem_get_info(device)[0]


def _left_in_container() -> list[int]:
    limit = _CONTAINER / "memory.max"
    if not limit.exists() or not limit.read_text().strip().isdecimal():
        return []
    # Not `memory.current`, which counts the files that the kernel has cached.
    used = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
    return [int(limit.read_text()) - int(used["anon"]) - int(used["shmem"])]
