"""Which dtypes a plan asks for: where to cast, the checks on them, and BatchNorm's exception."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.passes.ir.plan import Plan, UnitOptions
from shardpass.passes.planning.units import UnitChoice

from .casts import Casting

_HALVES = (torch.bfloat16, torch.float16)
_DTYPE_FIELDS = ("param_dtype", "reduce_dtype", "output_dtype")
_SUPPORTED = (*_HALVES, torch.float32, torch.float64)


def batch_norm_units(
    modules: Mapping[str, nn.Module],
    chosen: Mapping[str, UnitChoice],
    root: UnitOptions,
    explicit: Collection[str],
) -> dict[str, UnitChoice]:
    """A unit without casts for each BatchNorm, unless a policy chose for that very module."""
    units = {}
    for name, module in modules.items():
        if name in explicit or not isinstance(module, compat.BatchNorm):
            continue
        owner = name
        while owner and owner not in chosen:
            owner = owner.rpartition(".")[0]
        options = chosen[owner].options if owner in chosen else root
        is_halved = getattr(options.mixed_precision, "param_dtype", None) in _HALVES
        if is_halved and any(p.dtype == torch.float32 for p in module.parameters(recurse=False)):
            units[name] = UnitChoice(
                replace(options, mixed_precision=None), "BatchNorm stays in fp32"
            )
    return units


def choose_casts(
    modules: Mapping[str, nn.Module],
    chosen: Mapping[str, UnitChoice],
    root: MixedPrecisionPolicy | None,
    explicit: Collection[str],
    ignored: Collection[int],
) -> dict[nn.Module, tuple[MixedPrecisionPolicy, Casting]]:
    """FSDP2 casts at every unit, which rounds a residual stream that a model keeps in fp32.

    Here a unit does so only after a module that may hand it another dtype.
    """
    casts, handed, inherited = {}, set[Any](), {"": root}
    for name, module in modules.items():
        above = inherited[name.rpartition(".")[0]]
        policy = inherited[name] = chosen[name].options.mixed_precision if name in chosen else above
        dtype = getattr(policy, "param_dtype", None)
        if policy and (name in explicit or not name):
            casts[module] = policy, Casting.ALWAYS
        elif policy and dtype and any(id(p) not in ignored for p in module.parameters()):
            may_mismatch = name in chosen and handed - {dtype}
            casts[module] = policy, Casting.ON_MISMATCH if may_mismatch else Casting.FROM_OUTSIDE
        own = [p for p in module.parameters(recurse=False) if p.is_floating_point()]
        handed |= {p.dtype for p in own if id(p) in ignored}
        if name and name in explicit and not getattr(policy, "output_dtype", None):
            handed |= {dtype} if dtype else {p.dtype for p in module.parameters()}
    return casts


def check_dtypes(plan: Plan) -> None:
    for name, unit in plan.owner.items():
        given = vars(unit.options.mixed_precision) if unit.options.mixed_precision else {}
        for field in given.keys() - {*_DTYPE_FIELDS, "cast_forward_inputs"}:
            if given[field] is not None:
                raise ShardpassError(
                    f"mixed_precision sets {field}, which shardpass would not follow. To keep some "
                    "modules in another dtype, give them their own mixed_precision in a policy."
                )
        for field in _DTYPE_FIELDS:
            dtype = given.get(field)
            if dtype is not None and dtype not in _SUPPORTED:
                raise ShardpassError(
                    f"mixed_precision sets {field}={dtype!r} for parameter {name!r}. Use bfloat16, "
                    "float16, float32 or float64; for float8, convert the model with torchao."
                )
    for weight in (weight for unit in plan.units for weight in unit.weights):
        if weight.trainable and weight.dtype.is_floating_point and weight.dtype not in _SUPPORTED:
            raise ShardpassError(
                f"Parameter {weight.name!r} is {weight.dtype}, in which gradients cannot be "
                "summed. Freeze it, or keep it in a wider dtype."
            )
