"""Hybrid sharding: each reduce-scatter is followed by an all-reduce across the replicas."""

from __future__ import annotations

from dataclasses import dataclass, fields
from itertools import zip_longest

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Plan


@dataclass(frozen=True)
class HybridPlan(Plan):
    """A plan for one shard group of `world_size` ranks, of which there are several."""

    replicas: int = 1


def replicated(plan: Plan, replicas: int) -> Plan:
    values = {field.name: getattr(plan, field.name) for field in fields(plan)}
    return HybridPlan(**{**values, "replicas": replicas}) if replicas > 1 else plan


def replicas_of(plan: Plan) -> int:
    return plan.replicas if isinstance(plan, HybridPlan) else 1


def insert_all_reduces(graph: fx.Graph) -> None:
    """Start each as soon as its input is known to have arrived: when the next reduce has begun."""
    handles = ops.find(graph, ops.reduce_scatter)
    for handle, following in zip_longest(handles, handles[1:]):
        unit, names = ops.unit_of(handle), ops.names_of(handle)
        target = ops.all_reduce if following else ops.all_reduce_later
        with graph.inserting_after(following or ops.users(handle, *ops.WAITS)[0]):
            ops.insert(graph, target, unit, unit, names)
