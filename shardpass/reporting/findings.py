"""What a report holds. `Report` adds the ways to show it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from shardpass.passes.estimates.memory import Memory
from shardpass.passes.estimates.timeline import Timeline


@dataclass(frozen=True)
class UnitReport:
    name: str
    params: tuple[str, ...]
    #: The options in effect: the user's, or else the planner's.
    options: Mapping[str, Any]
    nbytes: int
    #: Why the module is a unit.
    reason: str
    #: Why `reshard_after_forward`, `prefetch` and `recompute` are as they are.
    reasons: Mapping[str, str] = field(default_factory=dict)
    #: Whether it stays gathered from one microbatch under `no_sync` to the next.
    stays_across_microbatches: bool = False
    #: The seconds in a step for which compute waits for its collectives: by the cost model, and
    #: as timed if the latest call ran under `torch.profiler`.
    planned_wait: float = 0.0
    measured_wait: float | None = None
    #: The unit that it was split off, whose waits include its own.
    part_of: str | None = None
    #: The bucket in whose collectives it travels. Its units share its waits equally.
    bucket: str | None = None
    #: The weights that are split on another dimension than the first, each with that dimension.
    shard_dims: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class EagerRegion:
    module: str
    #: The cause, after its file and line where there is one.
    reason: str


class Held(NamedTuple):
    """Some of the activations that are alive at the peak."""

    nbytes: int
    what: str
    #: What kept the passes from doing without them.
    why: str


@dataclass(frozen=True, repr=False)
class Findings:
    #: The ranks that one copy of the weights is split over.
    world_size: int
    units: Sequence[UnitReport]
    #: The forward step graph, then the backward if there is one. Regions are their submodules.
    graphs: Sequence[fx.GraphModule]
    eager_regions: Sequence[EagerRegion]
    #: What a rank is predicted to hold at the peak of a step, by kind.
    memory: Memory = field(default_factory=Memory)
    memory_budget: int | None = None
    #: Whether Dynamo took the call as one graph, with no eager piece.
    is_fully_captured: bool = False
    #: Whether graphs do all the work with weights. If not, memory and time are lower bounds.
    is_complete: bool = False
    #: Whether the memory of eager pieces has been measured, or there are none.
    counts_eager_memory: bool = False
    #: Whether the call ran by these graphs. If not, it had no plan yet, and the next one will.
    ran_as_planned: bool = True
    replicas: int = 1
    timeline: Timeline = field(default_factory=Timeline)
    #: A rank's arithmetic in a step, without what shardpass repeats.
    model_flops: int = 0
    #: What the passes made of the activations, and why.
    savings: Sequence[str] = ()
    #: The activations at the peak, the largest first.
    at_peak: Sequence[Held] = ()
    #: What the timeline's rates come from.
    rates: str = ""
    #: The most that a rank holds up to each of the timeline's ticks.
    memory_course: Sequence[Memory] = ()
    #: What `shardpass plan` adds: the job, and its verdict with advice.
    title: str = ""
    verdict: Sequence[str] = ()
    #: A device's memory, where it is known.
    capacity: int | None = None
    #: With `expert_parallel`: what happens to each module's experts.
    experts: Mapping[str, str] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of a rank's tensor memory."""
        return self.memory.total

    @property
    def has_measured_waits(self) -> bool:
        return any(unit.measured_wait is not None for unit in self.units)

    @property
    def titled_graphs(self) -> dict[str, fx.GraphModule]:
        return {
            f"Graph {number} of {len(self.graphs)}: {type(module).__name__.lower()}": module
            for number, module in enumerate(self.graphs, 1)
        }
