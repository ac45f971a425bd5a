"""What `explain` returns: the plan, the graphs and the eager regions of one call."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import fx

from shardpass.passes.estimates.memory import Memory
from shardpass.passes.estimates.timeline import Timeline
from shardpass.passes.ir.dot import to_dot
from shardpass.passes.ir.listing import fold

from . import summary
from .files import write_text
from .page.document import in_frame, render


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


@dataclass(frozen=True)
class EagerRegion:
    module: str
    #: The cause, after its file and line where there is one.
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    #: The ranks that one copy of the weights is split over.
    world_size: int
    units: Sequence[UnitReport]
    #: The modules that ran: the forward graphs, then the backward graphs, each in their order.
    graphs: Sequence[fx.GraphModule]
    eager_regions: Sequence[EagerRegion]
    #: What a rank is predicted to hold at the peak of a step, by kind.
    memory: Memory = field(default_factory=Memory)
    memory_budget: int | None = None
    #: Whether the call is one pair of graphs. If not, some activations are unknown.
    is_fully_captured: bool = False
    #: Whether graphs do all the work with weights. If not, memory and time are lower bounds.
    is_complete: bool = False
    replicas: int = 1
    timeline: Timeline = field(default_factory=Timeline)
    #: What the timeline's rates come from.
    rates: str = ""
    #: The most that a rank holds up to each of the timeline's ticks.
    memory_course: Sequence[Memory] = ()
    #: What `shardpass plan` adds: the job, and its verdict with advice.
    title: str = ""
    verdict: Sequence[str] = ()
    #: A device's memory, where it is known.
    capacity: int | None = None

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

    def __str__(self) -> str:
        return self.format()

    __repr__ = __str__

    def format(self, full: bool = False) -> str:
        """The report as text; with `full`, every operator instead of a line for each module."""
        return "\n\n".join([*summary.sections(self), *summary.graph_listings(self, full)])

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_dict(self) -> dict[str, Any]:
        graphs = [{"kind": type(g).__name__.lower(), "lines": fold(g.graph)} for g in self.graphs]
        return {
            "world_size": self.world_size,
            "replicas": self.replicas,
            "units": [asdict(unit) for unit in self.units],
            "peak_bytes": self.peak_bytes,
            "memory": asdict(self.memory),
            "memory_budget": self.memory_budget,
            "is_fully_captured": self.is_fully_captured,
            "is_complete": self.is_complete,
            "bytes_moved": self.timeline.bytes_moved,
            "estimates": {
                "step_seconds": self.timeline.seconds,
                "exposed_seconds": self.timeline.exposed,
                "rates": self.rates,
            },
            "graphs": graphs,
            "eager_regions": [asdict(region) for region in self.eager_regions],
        }

    def to_dot(self, full: bool = False) -> str:
        """The graphs for Graphviz; with `full`, a box for each operator instead of each module."""
        return to_dot({title: g.graph for title, g in self.titled_graphs.items()}, full)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no network."""
        write_text(path, render(self))

    def _repr_html_(self) -> str:
        return in_frame(render(self))
