"""Checks on the options of `shard_compile`, and on a policy's overrides of them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.fsdp import MixedPrecisionPolicy

from .errors import ShardpassError
from .passes.ir.plan import CHEAP, UnitOptions


@dataclass(frozen=True)
class Settings:
    """The options that hold for a whole model."""

    fullgraph: bool = False
    optimizer_slots: int = 2
    timeout: float | None = None
    memory_budget: int | None = None
    backend: str = "eager"
    passes: tuple[Callable[..., Any], ...] = ()
    #: The bytes of other tensors that were on the device when an automatic budget was set.
    beside_budget: int = 0
    #: How many neighbouring ranks share a batch's positions, and which of them this one is.
    context_parallel: int = 1
    context_rank: int = 0


def parse_bytes(value: Any) -> int | None:
    """A number of bytes from a number or from text with a unit; `None` if it is neither."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", value.lower())
        if not match:
            return None
        power = " kmgt".index(match[2] or " ")
        value = float(match[1]) * (1024 if match[3] else 1000) ** power
    return round(value) if _is_positive(value) and value >= 1 else None


def is_auto(budget: Any) -> bool:
    return isinstance(budget, str) and budget.strip().lower() == "auto"


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _is_positive(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 < value < math.inf


#: For each option: what it accepts, and the same in words.
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "reshard_after_forward": (lambda v: v is None or isinstance(v, bool), "True, False or None"),
    "prefetch": (lambda v: v is None or _is_count(v), "a whole number from 0 up, or None"),
    "recompute": (
        lambda v: v is None or isinstance(v, bool) or (isinstance(v, str) and v == CHEAP),
        'True, "cheap", False or None',
    ),
    "mixed_precision": (
        lambda v: v is None or isinstance(v, MixedPrecisionPolicy),
        "a torch.distributed.fsdp.MixedPrecisionPolicy, or None",
    ),
    "offload": (lambda v: isinstance(v, bool), "True or False"),
    "backend": (lambda v: v in ("eager", "inductor"), '"eager" or "inductor"'),
    "memory_budget": (
        lambda v: v is None or is_auto(v) or parse_bytes(v) is not None,
        '"auto", a positive number of bytes, or text such as "12GiB" or "500 MB"',
    ),
    "passes": (
        lambda v: v is None or (isinstance(v, (list, tuple)) and all(map(callable, v))),
        "a list of functions, each called as fn(graph, context)",
    ),
    "disable": (
        lambda v: v is None or (isinstance(v, Collection) and all(isinstance(n, str) for n in v)),
        "a list of the names of rewrites",
    ),
    "shard_placement_fn": (lambda v: v is None or callable(v), "a function fn(param), or None"),
    "expert_parallel": (
        lambda v: v is None or (isinstance(v, str) and v == "auto") or (_is_count(v) and v > 0),
        'a number of ranks, "auto" or None',
    ),
    "context_parallel": (
        lambda v: v is None or (_is_count(v) and v > 0),
        "a number of ranks, or None",
    ),
    "fullgraph": (lambda v: isinstance(v, bool), "True or False"),
    "optimizer_slots": (_is_count, "a whole number from 0 up"),
    "timeout": (lambda v: v is None or _is_positive(v), "a positive number of seconds, or None"),
}
_UNIT_KEYS = ("reshard_after_forward", "prefetch", "mixed_precision", "offload", "recompute")


def settings_from(arguments: Mapping[str, Any], rank: int, world_size: int) -> Settings:
    """From the arguments of `shard_compile`, on this one of the ranks that share the shards."""
    given = checked({key: arguments[key] for key in _CHECKS}, "shard_compile")
    ranks = given["context_parallel"] or 1
    if world_size % ranks:
        divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
        raise ShardpassError(
            f"context_parallel={ranks} does not divide the {world_size} ranks that the model is "
            f"sharded over. Use one of {divisors}."
        )
    return Settings(
        **{key: given[key] for key in ("fullgraph", "optimizer_slots", "timeout", "backend")},
        memory_budget=parse_bytes(given["memory_budget"]),
        passes=tuple(given["passes"] or ()),
        context_parallel=ranks,
        context_rank=rank % ranks,
    )


def checked(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The options as given, or an error that begins with `where`."""
    for key, value in values.items():
        accepts, in_words = _CHECKS[key]
        if not accepts(value):
            raise ShardpassError(f"{where} sets {key}={value!r}. It must be {in_words}.")
    return dict(values)


def override(root: UnitOptions, answer: Mapping[str, Any], where: str) -> UnitOptions:
    """The root's options, with those that a policy returned for one unit on top."""
    values = dict(answer)
    if "backward_prefetch" in values:
        values.setdefault("prefetch", 0 if values["backward_prefetch"] is None else 1)
        del values["backward_prefetch"]
    if "sharding_strategy" in values:
        strategy = values.pop("sharding_strategy")
        name = getattr(strategy, "name", strategy)
        if name not in ("FULL_SHARD", "SHARD_GRAD_OP"):
            raise ShardpassError(
                f"{where} sets sharding_strategy={name}. A unit can be FULL_SHARD or "
                "SHARD_GRAD_OP; for hybrid sharding pass a 2-D mesh."
            )
        values.setdefault("reshard_after_forward", name == "FULL_SHARD")
    for key in values:
        if key not in _UNIT_KEYS:
            raise ShardpassError(
                f"{where} has the unknown key {key!r}. Use {', '.join(_UNIT_KEYS)}."
            )
    return replace(root, **checked(values, where))
