"""Measure the device and its links once, for the cost model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardpass.passes.estimates.hardware import MACHINES, Hardware, Machine
from shardpass.passes.ir.plan import Plan
from shardpass.runtime.collectives.link import Link
from shardpass.runtime.consensus.agreement import GATHER, Request
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.transport.backends import LocalTransport

#: By device type, for one whose timings mean nothing, such as the tests' simulated device.
ASSUMED_MACHINES: dict[str, Machine] = {}
#: A matmul's side and a copy's bytes: enough to outlast a launch, and a few milliseconds each.
HOST_SIZES, DEVICE_SIZES = (384, 2**22), (4096, 2**26)
_REPEATS = 4
_REQUEST = Request(GATHER, unit="(timing the link, for memory_budget)")
_measured: WeakKeyDictionary[Group, dict[torch.dtype, Hardware]] = WeakKeyDictionary()


def hardware_of(group: Group, plan: Plan, may_measure: bool) -> Hardware:
    """The slowest rank's figures, so that all plan alike. To measure them is a collective."""
    device, links = group.link.pool.device, filter(None, (group.link, group.replicas))
    if assumed := ASSUMED_MACHINES.get(device.type):
        return assumed.hardware(plan.world_size, plan.replicas)
    if may_measure and not all(isinstance(link.transport, LocalTransport) for link in links):
        known, narrow = _measured.setdefault(group, {}), _narrow_dtype(plan)
        if narrow not in known:
            known[narrow] = _measure(group, narrow)
        return known[narrow]
    for name, machine in MACHINES.items():
        if device.type == "cuda" and name in torch.cuda.get_device_name(device):
            return machine.hardware(plan.world_size, plan.replicas)
    return Hardware()


def _narrow_dtype(plan: Plan) -> torch.dtype:
    """A plan that has none may still run under autocast."""
    dtypes = {unit.dtype_of(weight) for unit in plan.units for weight in unit.weights}
    return torch.float16 if torch.float16 in dtypes else torch.bfloat16


@torch.no_grad()
def _measure(group: Group, narrow: torch.dtype) -> Hardware:
    device = group.link.pool.device
    is_host = device.type == "cpu"
    side, nbytes = HOST_SIZES if is_host else DEVICE_SIZES
    links = [(group.link, group.shard_ranks)]
    links += [(group.replicas, group.replica_ranks)] if group.replicas else []

    def gather(link: Link, ranks: Sequence[int], table: Tensor) -> None:
        with group.awaiting(_REQUEST, ranks) as timeout:
            link.transport.all_gather([table])(timeout)

    def seconds(action: Callable[..., object], *args: object) -> float:
        times = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            action(*args)
            torch.get_device_module(device.type).synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def matmul(dtype: torch.dtype) -> float:
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        return seconds(torch.mm, matrix, matrix)

    ours = [matmul(torch.float32), matmul(narrow)]
    memory = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    half, other = memory.chunk(2)
    ours.append(seconds(half.copy_, other))
    ours.append(0.0 if is_host else seconds(half.copy_, other.cpu().pin_memory()))
    for link, ranks in links:
        for width in (1, nbytes // link.size):
            table = memory[: link.size * width].view(link.size, width)
            ours.append(seconds(gather, link, ranks, table))
    slowest = torch.tensor(ours, dtype=torch.float32, device=device)
    for link, ranks in links:
        gather(link, ranks, table := slowest.repeat(link.size, 1))
        slowest = table.amax(0)
    wide, narrower, copy, from_host, *transfers = slowest.tolist()

    def rates(link: Link | None, latency: float = 0, transfer: float = 0) -> Any:
        if link is None:
            return None, None
        received = nbytes // link.size * (link.size - 1)
        return latency, received / max(transfer - latency, transfer / 10) or math.inf

    latency, bandwidth = rates(group.link, *transfers[:2])
    replica_latency, replica_bandwidth = rates(group.replicas, *transfers[2:])
    return Hardware(
        flops_per_second=2 * side**3 / wide,
        memory_bytes_per_second=nbytes / copy,
        link_latency=latency,
        link_bytes_per_second=bandwidth,
        narrow_speedup=wide / narrower,
        replica_latency=replica_latency,
        replica_bytes_per_second=replica_bandwidth,
        host_bytes_per_second=math.inf if is_host else half.nbytes / from_host,
        origin="rates measured on these ranks",
    )
