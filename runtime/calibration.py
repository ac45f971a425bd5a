"""Measure the device and the link once, for the cost model."""

from __future__ import annotations

import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardpass.passes.estimates.hardware import MACHINES, Hardware
from shardpass.passes.ir.plan import Plan

from .consensus.agreement import GATHER, Request
from .consensus.group import Group
from .transport.backends import LocalTransport

_REPEATS = 4
_REQUEST = Request(GATHER, unit="(timing the link, for memory_budget)")
_measured: WeakKeyDictionary[Group, Hardware] = WeakKeyDictionary()


def hardware_of(group: Group, plan: Plan, may_measure: bool) -> Hardware:
    """The slowest rank's figures, so that all plan alike. To measure them is a collective."""
    if may_measure and not isinstance(group.link.transport, LocalTransport):
        if group not in _measured:
            _measured[group] = _measure(group)
        return _measured[group]
    device = group.link.pool.device
    for name, machine in MACHINES.items() if device.type == "cuda" else ():
        if name in torch.cuda.get_device_name(device):
            return machine.hardware(plan.world_size, plan.replicas)
    return Hardware()


@torch.no_grad()
def _measure(group: Group) -> Hardware:
    link, device = group.link, group.link.pool.device
    # Large enough to outlast the cost of a launch, and a few milliseconds each.
    side, nbytes = (384, 2**22) if device.type == "cpu" else (2048, 2**26)

    def gather(table: Tensor) -> None:
        with group.awaiting(_REQUEST) as timeout:
            link.transport.all_gather([table])(timeout)

    def seconds(action: Callable[[], object]) -> float:
        times = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            action()
            torch.get_device_module(device.type).synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    matrix = torch.ones(side, side, dtype=torch.float32, device=device)
    small = torch.zeros(link.size, 1, dtype=torch.uint8, device=device)
    large = torch.zeros(link.size, nbytes // link.size, dtype=torch.uint8, device=device)
    times = torch.zeros(link.size, 4, dtype=torch.float32, device=device)
    ours = [
        seconds(lambda: matrix @ matrix),
        seconds(lambda: large[0].copy_(large[1])),
        seconds(lambda: gather(small)),
        seconds(lambda: gather(large)),
    ]
    times[link.rank] = times.new_tensor(ours)
    gather(times)
    slowest = times.amax(0)
    group.broadcast(slowest, 0, _REQUEST)  # the replicas of a hybrid mesh have links of their own
    product, copy, latency, transfer = slowest.tolist()
    return Hardware(
        flops_per_second=2 * side**3 / product,
        memory_bytes_per_second=2 * large[0].nbytes / copy,
        link_latency=latency,
        link_bytes_per_second=large[1:].nbytes / max(transfer - latency, transfer / 10),
        origin="rates measured on these ranks",
    )
