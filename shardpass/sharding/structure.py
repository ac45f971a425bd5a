"""From a model and a policy to a plan, without changing the model."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError, unit_label
from shardpass.passes.ir.plan import CHEAP, PackedWeight, Plan, UnitOptions, Weight
from shardpass.passes.planning.units import ModuleInfo, ModuleTree, find_units, make_plan
from shardpass.runtime.collectives.packed import float8_format_of

from .casts import Casting
from .experts import placed_parts
from .parameters import KEPT
from .placement import PlacementFn, placed
from .policy import apply_policy
from .precision import batch_norm_units, check_dtypes, choose_casts
from .slots import STATE
from .subclasses import check_subclass
from .tensor_parallel import check_split, own_part
from .unread import hollow_if_unread

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def ignored_tensors(model: nn.Module, ignore: Any) -> list[torch.Tensor]:
    """The parameters and buffers that `ignore` names, itself or through their modules."""
    if ignore is None:
        return []
    if isinstance(ignore, (nn.Module, torch.Tensor, str)) or not isinstance(ignore, Iterable):
        ignore = [ignore]
    members = {id(member) for member in (*model.modules(), *model.parameters())}
    found: list[torch.Tensor] = []
    for item in ignore:
        if id(item) not in members:
            raise ShardpassError(
                f"ignore holds a {type(item).__name__} that is no part of the model. Pass its "
                "modules or parameters themselves, as in ignore=[model.head]."
            )
        found += [*item.parameters(), *item.buffers()] if isinstance(item, nn.Module) else [item]
    return found


def check_splits(model: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
    params = dict(model.named_parameters())
    for weight in (weight for unit in plan.units for weight in unit.weights):
        param = params[weight.name]
        if isinstance(param, DTensor) and weight.parts == 1 and id(param) not in KEPT:
            check_split(weight.name, param, mesh)


def plan_with_casts(
    model: nn.Module,
    policy: Any,
    options: UnitOptions,
    ignored: Collection[int],
    world_size: int,
    placement_fn: PlacementFn | None = None,
    mesh: DeviceMesh | None = None,
) -> tuple[Plan, dict[nn.Module, tuple[MixedPrecisionPolicy, Casting]]]:
    """The plan, and the modules whose inputs and outputs are cast."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if STATE in vars(module) and any(id(p) not in ignored for p in module.parameters()):
            raise ShardpassError(
                f"Module {unit_label(name)!r} has already been through shard_compile. Call it "
                "once, on the outermost module, and choose inner units with policy=."
            )
        params = module.parameters()
        if isinstance(module, FSDPModule) and any(
            isinstance(p, DTensor) and id(p) not in ignored and id(p) not in KEPT for p in params
        ):
            raise ShardpassError(
                f"Module {unit_label(name)!r} has been through fully_shard, which shard_compile "
                "replaces. Remove that call, or pass the module in ignore=."
            )
    weights = {
        id(param): _kept(name, param)
        or placed(_describe(name, param, mesh), param, placement_fn, world_size)
        for name, param in model.named_parameters()
        if id(param) not in ignored
    }
    declared = {n for m in modules.values() for n in getattr(m, "_no_split_modules", None) or ()}
    tree = ModuleTree(
        [
            ModuleInfo(
                name,
                weights=tuple(weights[id(p)] for p in module.parameters(False) if id(p) in weights),
                is_container=isinstance(module, _CONTAINERS),
                is_declared_block=type(module).__name__ in declared,
            )
            for name, module in modules.items()
        ]
    )
    # A copy, which tells a unit that inherits it from one that was given the same object.
    inherited = copy.copy(options.mixed_precision)
    options = replace(options, mixed_precision=inherited)
    if policy is None:
        chosen = find_units(tree, options)
    else:
        chosen = apply_policy(policy, modules, ignored, options)
    explicit = {
        name: choice.options.mixed_precision
        for name, choice in chosen.items()
        if choice.options.mixed_precision is not inherited
    }
    chosen |= batch_norm_units(modules, chosen, options, explicit)
    # To run the whole model again would bring all its activations back at once.
    is_cheap = options.recompute == CHEAP
    plan = make_plan(
        tree, chosen, options if is_cheap else replace(options, recompute=None), world_size
    )
    plan = replace(plan, may_regroup=policy is None, chunks_loss=is_cheap)
    check_dtypes(plan)
    return plan, choose_casts(modules, chosen, inherited, explicit, ignored)


def _kept(name: str, param: nn.Parameter) -> Weight | None:
    if id(param) not in KEPT:
        return None
    return replace(KEPT[id(param)][0], name=name, dtype=param.dtype, trainable=param.requires_grad)


def _describe(name: str, param: nn.Parameter, mesh: DeviceMesh | None) -> Weight:
    if isinstance(param, nn.UninitializedParameter):
        raise ShardpassError(
            f"Parameter {name!r} has no shape yet. Run the lazy module once before shard_compile."
        )
    param = hollow_if_unread(param)
    part = own_part(param).data
    if part.layout != torch.strided:
        raise ShardpassError(
            f"Parameter {name!r} has the layout {part.layout}, and only dense tensors can be "
            "sharded. Pass it in ignore=."
        )
    description = (name, tuple(part.shape), param.dtype, param.requires_grad)
    check_subclass(name, own_part(param), is_split=isinstance(param, DTensor))
    if mesh and (parts := placed_parts(name, param, mesh)) > 1:
        return Weight(name, tuple(param.shape), param.dtype, param.requires_grad, parts=parts)
    if type(part) is torch.Tensor:
        return Weight(*description)
    return PackedWeight(
        *description, subclass=type(part).__name__, is_float8=float8_format_of(part) is not None
    )
