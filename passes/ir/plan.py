"""What the planner decides: which weights travel together, and under which options."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Final, Literal

import torch

from shardpass.runtime.shards import after_cast, padded_shape, part_name

from .modules import modules_around

CHEAP: Final = "cheap"
#: Make all activations again, only the cheap ones, or none. `None` leaves it open.
Recompute = bool | Literal["cheap"] | None


@dataclass(frozen=True)
class Weight:
    """An unsharded parameter, under the first name that the model gives it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool = True
    #: The dimension that is split over the ranks.
    dim: int = field(default=0, kw_only=True)
    #: A rank gathers only one of this many parts of dimension 0: its own experts.
    parts: int = field(default=1, kw_only=True)
    #: Whether several modules hold it.
    is_tied: bool = field(default=False, kw_only=True, compare=False)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def gathered_numel(self) -> int:
        return math.prod(padded_shape(self.shape, 0, self.parts))

    def chunk(self, world_size: int) -> int:
        """The elements that the first rank keeps. No rank keeps more, and each sends that many."""
        return math.prod(padded_shape(self.shape, self.dim, world_size))


@dataclass(frozen=True)
class PackedWeight(Weight):
    """A weight whose tensor subclass chooses the form in which it is gathered."""

    subclass: str = ""
    #: Whether it travels as one byte an element, after its scale. Other forms are not known.
    is_float8: bool = False


@dataclass(frozen=True)
class UnitOptions:
    """What the user asked of a unit. `None` leaves the choice to the planner."""

    reshard_after_forward: bool | None = None
    prefetch: int | None = None
    recompute: Recompute = None
    #: A `torch.distributed.fsdp.MixedPrecisionPolicy`.
    mixed_precision: Any = None
    offload: bool = False
    #: The planner's alone: run row-wise stretches a few rows at a time.
    in_tiles: bool | None = None
    #: The planner's alone: what the unit's graphs save waits for backward on the host.
    offload_activations: bool | None = None

    @property
    def for_travel(self) -> UnitOptions:
        """Those that bear on collectives, which the units of a bucket must have in common."""
        return replace(self, recompute=None, in_tiles=None, offload_activations=None)


@dataclass(frozen=True)
class Unit:
    """Weights that one collective gathers or reduces. Named by its module, the root by ""."""

    name: str
    weights: tuple[Weight, ...]
    options: UnitOptions = UnitOptions()
    reason: str = ""
    #: For each option that the planner has set, why.
    decided: Mapping[str, str] = field(default_factory=dict, compare=False)
    #: The unit that the planner split this one from.
    part_of: str | None = None
    #: The bucket in whose collectives it travels.
    bucket: str | None = None

    def decide(self, option: str, value: Any, reason: str) -> Unit:
        """This unit with the option set, unless the user has set it."""
        if getattr(self.options, option) is not None:
            return self
        options = replace(self.options, **{option: value})
        return replace(self, options=options, decided={**self.decided, option: reason})

    @property
    def travels_as(self) -> str:
        """The name that its collectives have in the graphs."""
        return self.bucket or self.name

    @property
    def agreed_as(self) -> str:
        """The name under which ranks agree on its collectives, whether or not they split it."""
        return self.name if self.part_of is None else self.part_of

    def dtype_of(self, weight: Weight) -> torch.dtype:
        """The dtype that modules compute in."""
        dtype = getattr(self.options.mixed_precision, "param_dtype", None)
        return after_cast(weight.dtype, dtype)

    @property
    def sum_in(self) -> torch.dtype | None:
        """The dtype in which gradients are summed, if the user has named one."""
        precision = self.options.mixed_precision
        return precision and (precision.reduce_dtype or precision.param_dtype)

    @cached_property
    def params(self) -> tuple[str, ...]:
        return tuple(weight.name for weight in self.weights)

    @cached_property
    def stacked(self) -> tuple[Weight, ...]:
        """The weights that may hold a matrix for each expert, or such a matrix's bias."""
        plain = [w for w in self.weights if type(w) is Weight and w.parts == 1 and w.shape[1:]]
        counts = {(w.name.rpartition(".")[0], w.shape[0]) for w in plain if len(w.shape) == 3}
        return tuple(w for w in plain if (w.name.rpartition(".")[0], w.shape[0]) in counts)

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def prefetch(self) -> int:
        """How many gathers ahead this unit's gather starts."""
        return 1 if self.options.prefetch is None else self.options.prefetch


@dataclass(frozen=True)
class Plan:
    """All units of a model, in the order in which it defines them."""

    units: tuple[Unit, ...]
    #: The ranks that one copy of the weights is split over, and how many copies there are.
    world_size: int = 1
    replicas: int = 1
    #: Units that stay gathered from a backward under `no_sync` to the next forward.
    carried: frozenset[str] = frozenset()
    #: Whether the planner chose the units, and so may split them or put them in buckets.
    may_regroup: bool = False
    #: Whether a wide projection and its loss run a few rows at a time.
    chunks_loss: bool = False
    #: Whether they leave out the rows whose label is ignored.
    skips_rows: bool = False
    #: Beyond this many bytes, what such a projection returns is made only when it is read.
    defers_above: int | None = None
    #: Whether masks and written-out attention are made again in backward, and run in tiles.
    remakes_scores: bool = False
    tiles_attention: bool = False
    #: Whether unsharded gradients add up under `no_sync`, for the last microbatch to reduce.
    accumulates: bool = False
    #: How many ranks divide a layer's experts among them.
    expert_parallel: int | Literal["auto"] = 1
    #: The rewrites that the user has turned off, by name.
    disabled: frozenset[str] = frozenset()

    def parts_for(self, experts: int) -> int:
        """Bytes only rise or only fall with the parts, so "auto" weighs just the most even ones."""
        if isinstance(self.expert_parallel, int):
            return self.expert_parallel
        return math.gcd(experts, self.world_size)

    @cached_property
    def expert_units(self) -> dict[str, Unit]:
        """By the unit that they come from: its stacked weights, as graphs read parts of them."""
        if self.expert_parallel == 1:
            return {}
        found = {}
        for unit in self.units:
            weights = tuple(
                replace(weight, name=part_name(weight.name, parts), parts=parts)
                for weight in unit.stacked
                if (parts := self.parts_for(weight.shape[0])) > 1
            )
            name, agreed_as = f"{unit.name}[experts]", f"{unit.agreed_as}[experts]"
            if weights:
                found[unit.name] = Unit(name, weights, unit.options, "", unit.decided, agreed_as)
        return found

    @cached_property
    def offloading_activations(self) -> frozenset[str]:
        """The units whose graphs move what they save to the host."""
        if "move_activations" in self.disabled:
            return frozenset()
        return frozenset(unit.name for unit in self.units if unit.options.offload_activations)

    @cached_property
    def buckets(self) -> dict[str, list[Unit]]:
        """The units in each bucket."""
        members: dict[str, list[Unit]] = {}
        for unit in self.units:
            if unit.bucket:
                members.setdefault(unit.bucket, []).append(unit)
        return members

    @cached_property
    def by_name(self) -> dict[str, Unit]:
        """The units, and each bucket as one unit with all its members' weights."""
        found = {unit.name: unit for unit in (*self.units, *self.expert_units.values())}
        for name, members in self.buckets.items():
            weights = tuple(weight for unit in members for weight in unit.weights)
            found[name] = Unit(name, weights, members[0].options.for_travel)
        return found

    @cached_property
    def owner(self) -> dict[str, Unit]:
        """The unit or bucket that each weight travels in, by the weight's name."""
        return {name: self.by_name[unit.travels_as] for name, unit in self.home.items()}

    @cached_property
    def home(self) -> dict[str, Unit]:
        """The unit that each weight belongs to, in a bucket or not."""
        units = (*self.units, *self.expert_units.values())
        return {name: unit for unit in units for name in unit.params}

    @cached_property
    def within(self) -> dict[str, list[Unit]]:
        """For each module, the units that it is or contains."""
        found: dict[str, list[Unit]] = {}
        for unit in self.units:
            for module in modules_around(unit.name):
                found.setdefault(module, []).append(unit)
        return found

    def near(self, module: str) -> list[Unit]:
        """The units around a module, and those within it."""
        outer = (self.by_name.get(name) for name in reversed(modules_around(module)[1:]))
        return [*filter(None, outer), *self.within.get(module, ())]

    @cached_property
    def bound(self) -> dict[Any, Any]:
        """The regions that each captured call runs under this plan; see `pipeline.bind`."""
        return {}

    def group(self, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Sort weights into units. Each unit keeps its own order, which all ranks share."""
        wanted = dict.fromkeys(names)
        units = dict.fromkeys(self.owner[name].name for name in wanted)
        return {
            unit: tuple(name for name in self.by_name[unit].params if name in wanted)
            for unit in units
        }


@dataclass(frozen=True)
class Context:
    """All that a pass on a step graph knows beside the graph."""

    plan: Plan
    #: "forward" or "backward".
    phase: str = "forward"
    #: Units that stay gathered from this forward graph to its backward graph.
    kept: frozenset[str] = frozenset()
    #: False for the graph of a single piece, which runs when the rest of the step is not known.
    is_planned: bool = True
    #: In backward: the keywords with which forward gathered the units that it kept.
    kept_as: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
