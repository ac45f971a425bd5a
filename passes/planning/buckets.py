"""Buckets: neighbouring small units that travel in one collective, and so pay one latency.

The units stay in the plan as they are, and each names its bucket. The passes then see the bucket
as the owner of their weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from shardpass.passes.estimates import traffic
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.plan import Plan, Unit

# A unit whose bytes take longer than this many latencies has too little to gain.
_MOST_LATENCIES = 4


def small_neighbours(plan: Plan, order: Sequence[str], hardware: Hardware) -> list[list[str]]:
    """The stretches of `order`, the units by first use, within which buckets may form."""
    if not plan.may_regroup or plan.world_size == 1:
        return []
    limit = _MOST_LATENCIES * hardware.link_latency * hardware.link_bytes_per_second

    def may_join(name: str) -> bool:
        unit = plan.by_name[name]
        received = traffic.of_eager_gather(unit, plan).chunk * (plan.world_size - 1)
        # A bucket would gather a unit further ahead than the user's `prefetch` says.
        return received <= limit and unit.options.prefetch is None

    # The root's weights are often read first and last, and would hold a bucket all the while.
    runs = (list(run) for joins, run in groupby(filter(None, order), key=may_join) if joins)
    return [run for run in runs if len(run) > 1]


def fill_buckets(plan: Plan, neighbours: Sequence[Sequence[str]], size: int) -> Plan:
    """Put up to `size` neighbours in each bucket, where their options let them travel alike."""
    joined: dict[str, Unit] = {}
    for names in neighbours:
        units = (plan.by_name[name] for name in names)
        for _, group in groupby(units, key=lambda unit: unit.options.for_travel):
            alike = list(group)
            for start in range(0, len(alike) - 1, size):
                if len(members := alike[start : start + size]) > 1:
                    # No module's name has two dots in a row.
                    bucket = f"{members[0].name}..{members[-1].name}"
                    joined |= {unit.name: replace(unit, bucket=bucket) for unit in members}
    return replace(plan, units=tuple(joined.get(unit.name, unit) for unit in plan.units))
