"""The rates that the cost model works with, and presets for common machines."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """What one rank achieves. The defaults, about one CPU core, serve where nothing is measured."""

    flops_per_second: float = 5e10
    memory_bytes_per_second: float = 1e10
    #: The seconds that a collective takes however small it is.
    link_latency: float = 3e-4
    #: How fast a rank receives while it also sends.
    link_bytes_per_second: float = 1e9
    #: How many times faster matmuls are in 16 bits or fewer.
    narrow_speedup: float = 1.0
    #: For the all-reduce of a hybrid mesh. `None` is the link's.
    replica_latency: float | None = None
    replica_bytes_per_second: float | None = None
    #: Between host and device, for offload.
    host_bytes_per_second: float = math.inf
    #: Where the figures come from, for reports.
    origin: str = "the nominal rates of one CPU core"


# Assumptions, not measurements: the share of a data sheet's peak that real kernels reach.
_ARITHMETIC_REACHED = 0.65
_BANDWIDTH_REACHED = 0.8
# NCCL's tuning constants for a ring: to launch, for a hop in a node, and for one between nodes.
_LAUNCH, _NEAR_HOP, _FAR_HOP = 8.4e-6, 3.4e-6, 14e-6


@dataclass(frozen=True)
class Machine:
    """Peak figures for one device, a second and direction. docs/planning.md has the sources."""

    name: str
    memory: int
    flops: float
    narrow_flops: float
    memory_bandwidth: float
    #: To the other devices of its node, to other nodes, and to its host.
    link_bandwidth: float
    network_bandwidth: float
    host_bandwidth: float
    devices_per_node: int = 8

    def hardware(self, shards: int, replicas: int = 1) -> Hardware:
        """For rings over consecutive ranks, with a replica of each ring on the next ones."""
        nodes = -(-shards // self.devices_per_node)
        # A ring that leaves its node can use the network cards of all its ranks there.
        leaving = self.devices_per_node * self.network_bandwidth if nodes > 1 else math.inf
        is_one_node = shards * replicas <= self.devices_per_node
        across = self.link_bandwidth if is_one_node else self.network_bandwidth
        return Hardware(
            self.flops * _ARITHMETIC_REACHED,
            self.memory_bandwidth * _BANDWIDTH_REACHED,
            _LAUNCH + (shards - nodes) * _NEAR_HOP + (nodes - 1) * _FAR_HOP,
            min(self.link_bandwidth, leaving) * _BANDWIDTH_REACHED,
            self.narrow_flops / self.flops,
            _LAUNCH + 2 * (replicas - 1) * (_NEAR_HOP if is_one_node else _FAR_HOP),
            across * _BANDWIDTH_REACHED,
            self.host_bandwidth * _BANDWIDTH_REACHED,
            f"the {self.name} preset",
        )


MACHINES = {
    "A100": Machine("A100", 80 * 10**9, 19.5e12, 312e12, 2039e9, 300e9, 25e9, 32e9),
    "H100": Machine("H100", 80 * 10**9, 67e12, 989e12, 3350e9, 450e9, 50e9, 64e9),
}
