"""What a unit's collectives do to its bytes on the way: casts, packing and copies to the host.

These are keyword arguments of the collective's node. A cast or a copy from the host is the same
copy that fills the collective's buffer, so it is scheduled and prefetched with that node.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from shardpass.passes.ir.plan import Unit, Weight


@dataclass(frozen=True)
class PackedWeight(Weight):
    """A weight whose tensor subclass chooses the form in which it is gathered."""

    subclass: str = ""
    #: Whether it travels as one byte an element, after its scale. Other forms are not known.
    is_float8: bool = False


def gather_steps(unit: Unit, names: Collection[str]) -> dict[str, Any]:
    weights = [weight for weight in unit.weights if weight.name in names]
    steps = {
        "from_host": unit.options.offload,
        "cast_to": _change(weights, getattr(unit.options.mixed_precision, "param_dtype", None)),
        "packed_by": ", ".join(
            sorted({w.subclass for w in weights if isinstance(w, PackedWeight)})
        ),
    }
    return {key: value for key, value in steps.items() if value}


def reduce_steps(unit: Unit) -> dict[str, Any]:
    precision = unit.options.mixed_precision
    steps = {
        "sum_in": precision and (precision.reduce_dtype or precision.param_dtype),
        "to_host": unit.options.offload,
    }
    return {key: value for key, value in steps.items() if value}


def _change(weights: list[Weight], dtype: torch.dtype | None) -> torch.dtype | None:
    differs = any(weight.dtype.is_floating_point and weight.dtype != dtype for weight in weights)
    return dtype if differs else None
