"""Experts that stay with some of the ranks: by `expert_parallel`, or as the user placed them."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardpass.errors import ShardpassError
from shardpass.passes.ir.plan import Plan

from .mesh import shard_dim


def with_expert_parallel(plan: Plan, parts: int | Literal["auto"]) -> Plan:
    plan = replace(plan, expert_parallel=parts)
    if isinstance(parts, int) and plan.world_size % parts:
        divisors = [n for n in range(1, plan.world_size + 1) if plan.world_size % n == 0]
        raise ShardpassError(
            f"expert_parallel={parts} does not divide the {plan.world_size} ranks that the model "
            f'is sharded over. Use one of {divisors}, or "auto".'
        )
    if parts not in (1, "auto") and not plan.expert_units:
        raise ShardpassError(
            f"expert_parallel={parts} needs experts that are stacked in one weight of three "
            f"dimensions, and {_likely_experts(plan)} has none. Stack them, and multiply with "
            'torch.nn.functional.grouped_mm. With expert_parallel="auto", they are gathered.'
        )
    return plan


def _likely_experts(plan: Plan) -> str:
    names = (name.split(".") for name in plan.owner)
    found = next((n[: at + 1] for n in names for at, p in enumerate(n) if "expert" in p), None)
    return f"module {'.'.join(found)!r}" if found else "the model"


def placed_parts(name: str, param: Tensor, mesh: DeviceMesh) -> int:
    """Into how many parts the user has divided a weight's experts among the data-parallel ranks.

    1 for a plain weight, and for one that tensor parallelism has split over other ranks.
    """
    if not isinstance(param, DTensor):
        return 1
    ours = set(dist.get_process_group_ranks(mesh.get_group(shard_dim(mesh))))
    splits = [at for at, placement in enumerate(param.placements) if not placement.is_replicate()]
    group = param.device_mesh.get_group(splits[0]) if len(splits) == 1 else None
    theirs = set(dist.get_process_group_ranks(group)) if group else set()
    if len(theirs & ours) < 2:
        return 1
    placement, parts = param.placements[splits[0]], len(theirs)
    if placement != Shard(0) or not theirs <= ours or len(ours) % parts or len(param) % parts:
        raise ShardpassError(
            f"Parameter {name!r} is {placement!r} over ranks {sorted(theirs)}, which share the "
            "data. That suits only experts: split dimension 0 evenly, over ranks that one replica "
            "is sharded over. For tensor parallelism use separate, named parts of one mesh: pass "
            "mesh['tp'] to parallelize_module, and mesh=mesh['dp'] to shard_compile."
        )
    return parts


def own_part_index(param: DTensor) -> int:
    (split,) = (at for at, placement in enumerate(param.placements) if placement.is_shard())
    return param.device_mesh.get_local_rank(split)
