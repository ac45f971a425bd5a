"""A training job, and its report from the real capture and passes on fake tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardpass.api import shard_compile
from shardpass.errors import ShardpassError
from shardpass.execution.model import state_of
from shardpass.passes.estimates.hardware import Hardware, Machine
from shardpass.passes.ir.plan import Recompute
from shardpass.passes.ir.recording import Others
from shardpass.reporting.dry_run import ModelRaised
from shardpass.reporting.explain import explain
from shardpass.reporting.report import Report
from shardpass.sharding.policy import by_size

from .compat import fake_world
from .inputs import with_padding
from .models import Blueprint, is_reference, resolve


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    shards: int
    replicas: int
    #: For each rank and call.
    batch: int
    seq: int | None
    #: `None` is a CPU. `rates` has fields of `Hardware` to use instead of the machine's.
    machine: Machine | None
    rates: Mapping[str, float] = field(default_factory=dict)
    capacity: int | None = None
    #: Whether the ranks were given as a mesh, which advice then has to replace.
    has_mesh: bool = False
    dtype: torch.dtype | None = None
    accumulates: bool = False
    #: Whether the batch has a mask with padding, and whether the loop computes the loss.
    is_padded: bool = False
    has_outside_loss: bool = False
    policy: Sequence[str] = ()
    ignore: Sequence[str] = ()
    recompute: Recompute = None
    mixed_precision: MixedPrecisionPolicy | None = None
    offload: bool = False
    memory_budget: int | None = None
    #: The other arguments of `shard_compile`.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def hardware(self) -> Hardware:
        preset = self.machine.hardware(self.shards, self.replicas) if self.machine else Hardware()
        if not self.rates:
            return preset
        origin = f"the given rates, and otherwise {preset.origin}"
        return replace(preset, **{**self.rates, "origin": origin})  # type: ignore[arg-type]

    @property
    def group_size(self) -> int:
        """How many ranks share a batch."""
        return self.options.get("context_parallel") or 1

    @property
    def tokens(self) -> float:
        """For each rank and call. Without sequences, samples."""
        return self.batch * (self.seq or 1) / self.group_size

    @property
    def peak_flops(self) -> float | None:
        """The data sheet's, in the dtype that modules compute in."""
        dtype = (self.mixed_precision and self.mixed_precision.param_dtype) or self.dtype
        if self.machine is None:
            return None
        return self.machine.narrow_flops if dtype and dtype.itemsize <= 2 else self.machine.flops

    @property
    def limit(self) -> int | None:
        """The memory to fit in."""
        return min(filter(None, (self.memory_budget, self.capacity)), default=None)

    def report(self) -> Report:
        model, args, kwargs = self.blueprint.build(self.batch, self.seq, self.dtype)
        if self.is_padded:
            kwargs = with_padding(model, args, kwargs)
        if self.has_outside_loss:
            kwargs = {key: value for key, value in kwargs.items() if key != "labels"}
        with fake_world(self.replicas * self.shards):
            shape = (self.replicas, self.shards) if self.replicas > 1 else (self.shards,)
            shard_compile(
                model,
                policy=policies_named(self.policy, model) or None,
                mesh=init_device_mesh("cpu", shape),
                ignore=members_named(self.ignore, model),
                recompute=self.recompute,
                mixed_precision=self.mixed_precision,
                offload=self.offload,
                memory_budget=self.memory_budget,
                **self.options,
            )
            state = state_of(model, "plan")
            if not state.plan.units:
                raise ShardpassError(f"{self.blueprint.spec} has no parameter left to shard.")
            state.runner.planner.hardware = self.hardware
            device_type = "cuda" if self.machine else "cpu"
            state.runner.assumed = {
                "device_type": device_type,
                "has_gradients": self.accumulates,
                "has_outside_loss": self.has_outside_loss,
                "others": Others(),
            }
            try:
                return explain(model, args, kwargs)
            except ModelRaised as error:
                cause = error.__cause__
                raise ShardpassError(
                    f"The forward of {self.blueprint.spec} raised {type(cause).__name__}: {cause}. "
                    "Check the model's sizes, --batch and --seq."
                ) from error


def policies_named(texts: Sequence[str], model: nn.Module) -> list[Any]:
    def policy(text: str) -> Any:
        if text.isdecimal():
            return by_size(int(text))
        if is_reference(text):
            return resolve(text)
        return next((type(m) for m in model.modules() if type(m).__name__ == text), text)

    return list(map(policy, texts))


def members_named(patterns: Sequence[str], model: nn.Module) -> list[Any]:
    members, found = dict((*model.named_modules(), *model.named_parameters())), list[Any]()
    for pattern in patterns:
        if not (names := [name for name in members if fnmatchcase(name, pattern)]):
            raise ShardpassError(f"--ignore {pattern!r} matches no module or parameter.")
        found += (members[name] for name in names)
    return found
