"""Buckets: neighbouring small units that travel in one collective, and so pay one latency.

The units stay in the plan as they are, and each names its bucket. The passes then see the bucket
as the owner of their weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from shardpass.passes.estimates import traffic
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.plan import Plan, Unit

# A unit whose bytes take longer than this many latencies has too little to gain.
_MOST_LATENCIES = 4
# Without a budget. Fewer would leave little to prefetch, and little of the model sharded.
_FEWEST_BUCKETS = 4


def small_neighbours(plan: Plan, order: Sequence[str], hardware: Hardware) -> list[list[str]]:
    """The parts of `order`, the units by first use, within which buckets may form."""
    if not plan.may_regroup or plan.world_size == 1:
        return []

    def may_join(name: str) -> bool:
        unit = plan.by_name[name]
        # A bucket would gather a unit further ahead than the user's `prefetch` says.
        is_free = unit.options.prefetch is None and all(w.parts == 1 for w in unit.weights)
        return is_free and _received(unit, plan) <= _small_bytes(hardware)

    # The root's weights are often read first and last, and would hold a bucket all the while.
    runs = (list(run) for joins, run in groupby(filter(None, order), key=may_join) if joins)
    return [run for run in runs if len(run) > 1]


def default_buckets(plan: Plan, order: Sequence[str], hardware: Hardware) -> Plan:
    """Without a budget to spend, a bucket is no larger than a unit that counts as small."""
    for names in small_neighbours(plan, order, hardware):
        plan = fill_buckets(plan, [names], len(names) // _FEWEST_BUCKETS, _small_bytes(hardware))
    return plan


def fill_buckets(
    plan: Plan, neighbours: Sequence[Sequence[str]], size: int, most_bytes: float = math.inf
) -> Plan:
    """Put up to `size` neighbours in each bucket, where their options let them travel alike."""
    if size < 2:
        return plan
    buckets: list[list[Unit]] = []
    for names in neighbours:
        members, received = list[Unit](), 0
        for unit in map(plan.by_name.__getitem__, names):
            received += (own := _received(unit, plan))
            is_alike = members and members[0].options.for_travel == unit.options.for_travel
            if not is_alike or len(members) == size or received > most_bytes:
                buckets.append(members := [])
                received = own
            members.append(unit)
    # No module's name has two dots in a row.
    joined = {
        unit.name: replace(unit, bucket=f"{members[0].name}..{members[-1].name}")
        for members in buckets
        for unit in members
        if len(members) > 1
    }
    return replace(plan, units=tuple(joined.get(unit.name, unit) for unit in plan.units))


def _small_bytes(hardware: Hardware) -> float:
    return _MOST_LATENCIES * hardware.link_latency * hardware.link_bytes_per_second


def _received(unit: Unit, plan: Plan) -> int:
    cast_to = getattr(unit.options.mixed_precision, "param_dtype", None)
    return traffic.of_gather(unit, unit.params, plan.world_size, cast_to).received
