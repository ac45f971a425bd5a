"""When each part of a step runs, by the cost model, with compute and the links side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import GraphCall, Recording, Stop

from . import traffic
from .cost import region_seconds
from .hardware import Hardware

COMPUTE, WAIT = "compute", "wait"
ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all_gather", "reduce_scatter", "all_reduce"
ALL_TO_ALL = "all_to_all"
# What it takes the host to issue a collective. Unlike the link's latency, no prefetch hides that.
_SECONDS_PER_COLLECTIVE = 1e-4


class Span(NamedTuple):
    kind: str
    phase: str
    unit: str
    start: float
    end: float
    #: What a collective receives from other ranks.
    nbytes: int = 0


@dataclass
class Timeline:
    """Estimates for one rank, in seconds. Eager pieces take no time here."""

    spans: list[Span] = field(default_factory=list)
    #: When each node of the graphs has run, and last the optimizer.
    ticks: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.ticks[-1] if self.ticks else 0.0

    @property
    def optimizer_seconds(self) -> float:
        return sum(span.end - span.start for span in self.spans if span.phase == "optimizer")

    @property
    def waits(self) -> dict[str, float]:
        """For each unit, how long compute stands still for its collectives."""
        waits: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if span.kind == WAIT:
                waits[span.unit] += span.end - span.start
        return waits

    @property
    def exposed(self) -> float:
        return sum(self.waits.values())

    @property
    def bytes_moved(self) -> dict[str, int]:
        moved: Counter[str] = Counter()
        for span in self.spans:
            if span.kind not in (COMPUTE, WAIT):
                moved[span.kind] += span.nbytes
        return dict.fromkeys((ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE), 0) | moved


class Clock:
    """Each kind of node moves it on. Collectives queue on their link as they start."""

    def __init__(self, plan: Plan, recording: Recording, hardware: Hardware) -> None:
        self.timeline = Timeline()
        self.plan, self.recording, self.hardware = plan, recording, hardware
        self.phase, self.now, self._link_idle = "", 0.0, 0.0
        #: For kinds of node to pass something on from one node to a later one.
        self.notes: dict[Hashable, Any] = {}
        self._sizes = {p.site: p.sizes for p in recording.pieces if isinstance(p, GraphCall)}
        # The index of compute's latest span.
        self._busy = 0

    def sizes_of(self, call: GraphCall) -> tuple[tuple[int, int], ...]:
        return self._sizes.get(call.site, call.sizes)

    def run_region(self, stop: Stop) -> None:
        assert stop.call and stop.program and stop.region
        seconds = region_seconds(stop.program, self.sizes_of(stop.call), self.hardware)
        self.spend(COMPUTE, stop.unit, seconds[stop.region])

    def transfer(self, kind: str, unit: str, received: int, copied: int = 0) -> Span:
        """Start a collective that receives these bytes, after a copy of `copied` bytes for it."""
        hardware = self.hardware
        copying = 2 * copied / hardware.memory_bytes_per_second
        self.spend(COMPUTE, unit, _SECONDS_PER_COLLECTIVE + copying, extends=True)
        start = max(self.now, self._link_idle)
        self._link_idle = start + received / hardware.link_bytes_per_second
        self._link_idle += hardware.link_latency if received else 0.0
        if copied and self.plan.by_name[unit].options.offload:
            self._link_idle += copied / hardware.host_bytes_per_second
        return self.add(Span(kind, self.phase, unit, start, self._link_idle, received))

    def wait(self, collective: Span | None) -> None:
        if collective:
            self.spend(WAIT, collective.unit, collective.end - self.now)

    def tick(self) -> None:
        """A node has run."""
        self.timeline.ticks.append(self.now)

    def optimize(self) -> None:
        self.phase, conditions, hardware = "optimizer", self.recording.conditions, self.hardware
        # Unfused, SGD reads or writes each shard's worth of memory 3 times, and AdamW about 20.
        passes = 3 + 8 * conditions.optimizer_slots
        for unit in self.plan.units:
            rate = hardware.memory_bytes_per_second
            rate = min(rate, hardware.host_bytes_per_second) if unit.options.offload else rate
            trained = (weight for weight in unit.weights if weight.name in conditions.trainable)
            nbytes = sum(traffic.shard_bytes(weight, self.plan.world_size) for weight in trained)
            self.spend(COMPUTE, "", passes * nbytes / rate)

    def spend(self, kind: str, unit: str, seconds: float, extends: bool = False) -> None:
        """Advance compute's clock. With `extends`, any compute just before takes the time over."""
        if seconds <= 0:
            return
        spans, end = self.timeline.spans, self.now + seconds
        last = spans[self._busy] if spans else None
        if last and last[:2] == (kind, self.phase) and (extends or last.unit == unit):
            spans[self._busy] = last._replace(end=end)
        else:
            self._busy = len(spans)
            spans.append(Span(kind, self.phase, unit, self.now, end))
        self.now = end

    def add(self, span: Span) -> Span:
        self.timeline.spans.append(span)
        return span
