"""When each part of a step runs, by the cost model, with compute and the links side by side."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.modules import module_names, unit_around
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.sizes import Sizes
from shardpass.passes.transforms.hybrid import replicas_of

from . import traffic
from .cost import operator_seconds
from .hardware import Hardware
from .memory import Conditions, Run

COMPUTE, WAIT = "compute", "wait"
ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all_gather", "reduce_scatter", "all_reduce"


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
    """Estimates for one rank, in seconds. Code outside the graphs takes no time here."""

    spans: list[Span] = field(default_factory=list)
    #: When each node of the graphs has run, inputs aside, and last the optimizer.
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
        waits: dict[str, float] = {}
        for span in self.spans:
            if span.kind == WAIT:
                waits[span.unit] = waits.get(span.unit, 0.0) + span.end - span.start
        return waits

    @property
    def exposed(self) -> float:
        return sum(self.waits.values())

    @property
    def bytes_moved(self) -> dict[str, int]:
        moved: Counter[str] = Counter()
        for span in self.spans:
            moved[span.kind] += span.nbytes
        return {kind: moved[kind] for kind in (ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE)}


def simulate(
    plan: Plan, runs: Sequence[Run], conditions: Conditions, hardware: Hardware
) -> Timeline:
    clock = _Clock(plan, hardware)
    clock.run("forward", [(run.forward, run.sizes) for run in runs])
    clock.run("backward", [(run.backward, run.sizes) for run in reversed(runs) if run.backward])
    clock.finish_reduces()
    clock.optimize(conditions, is_training=any(run.backward for run in runs))
    return clock.timeline


class _Clock:
    """Collectives queue on their link in the order in which they start."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        self.timeline = Timeline()
        self._plan, self._hardware = plan, hardware
        self._phase, self._now, self._link_idle = "", 0.0, 0.0
        self._reduce: Span | None = None
        self._all_reduce: Span | None = None
        self._reduced_bytes = 0
        # The index of compute's latest span.
        self._busy = 0

    def run(self, phase: str, graphs: Sequence[tuple[fx.Graph, Sizes]]) -> None:
        self._phase = phase
        to_come = deque(node for graph, _ in graphs for node in ops.find(graph, ops.all_gather))
        prefetched: deque[Span] = deque()
        for graph, sizes in graphs:
            modules = module_names(graph)
            gathers: dict[fx.Node, Span] = {}
            waits_left = len(ops.find(graph, *ops.GATHERS))
            for node in (node for node in graph.nodes if node.op != "placeholder"):
                if node.target is ops.all_gather:
                    started = prefetched.popleft() if prefetched else None
                    gathers[node] = started or self._gather(to_come.popleft())
                elif node.target is ops.reduce_scatter:
                    self._start_reduce(node, sizes)
                elif node.target is ops.wait and ops.start_of(node).target in ops.GATHERS:
                    self._wait(gathers.get(ops.start_of(node)))
                    waits_left -= 1
                    # With its last weights in hand, the runtime prefetches for the next graphs.
                    while not waits_left and to_come and len(prefetched) < self._ahead(to_come[0]):
                        prefetched.append(self._gather(to_come.popleft()))
                elif node.target not in ops.ALL:
                    seconds = operator_seconds(node, sizes, self._hardware)
                    self._spend(COMPUTE, unit_around(modules[node], self._plan.by_name), seconds)
                self.timeline.ticks.append(self._now)

    def finish_reduces(self) -> None:
        self._wait(self._reduce)
        self._start_all_reduce(self._reduce)
        self._wait(self._all_reduce)

    def optimize(self, conditions: Conditions, is_training: bool) -> None:
        self._phase = "optimizer"
        # Unfused, SGD reads or writes each shard's worth of memory 3 times, and AdamW about 20.
        passes, hardware = 3 + 8 * conditions.optimizer_slots, self._hardware
        for unit in self._plan.units if is_training else ():
            rate = hardware.memory_bytes_per_second
            rate = min(rate, hardware.host_bytes_per_second) if unit.options.offload else rate
            trained = (weight for weight in unit.weights if weight.name in conditions.trainable)
            nbytes = sum(traffic.shard_bytes(weight, self._plan.world_size) for weight in trained)
            self._spend(COMPUTE, "", passes * nbytes / rate)
        self.timeline.ticks.append(self._now)

    def _ahead(self, handle: fx.Node) -> int:
        return self._plan.by_name[ops.unit_of(handle)].prefetch

    def _gather(self, handle: fx.Node) -> Span:
        sent, unit = traffic.of_gather(handle, self._plan), ops.unit_of(handle)
        if sent.scales:
            self._wait(self._transfer(ALL_GATHER, unit, sent.scales))
        return self._transfer(ALL_GATHER, unit, sent.chunk)

    def _start_reduce(self, handle: fx.Node, sizes: Sizes) -> None:
        earlier = self._reduce
        self._wait(earlier)
        chunk = traffic.of_reduce(handle, self._plan, sizes, device_type="").chunk
        self._reduce = self._transfer(REDUCE_SCATTER, ops.unit_of(handle), chunk)
        self._start_all_reduce(earlier)
        self._reduced_bytes = chunk

    def _transfer(self, kind: str, unit: str, chunk: int) -> Span:
        hardware, received = self._hardware, chunk * (self._plan.world_size - 1)
        self._spend(COMPUTE, unit, 2 * chunk / hardware.memory_bytes_per_second, extends=True)
        start = max(self._now, self._link_idle)
        self._link_idle = start + received / hardware.link_bytes_per_second
        self._link_idle += hardware.link_latency if received else 0.0
        if self._plan.by_name[unit].options.offload:
            self._link_idle += chunk / hardware.host_bytes_per_second
        return self._add(Span(kind, self._phase, unit, start, self._link_idle, received))

    def _start_all_reduce(self, reduced: Span | None) -> None:
        hardware, replicas = self._hardware, replicas_of(self._plan)
        if reduced and replicas > 1:
            self._wait(self._all_reduce)
            received = 2 * self._reduced_bytes * (replicas - 1) // replicas
            rate = hardware.replica_bytes_per_second or hardware.link_bytes_per_second
            end = self._now + (hardware.replica_latency or hardware.link_latency) + received / rate
            span = Span(ALL_REDUCE, self._phase, reduced.unit, self._now, end, received)
            self._all_reduce = self._add(span)

    def _wait(self, collective: Span | None) -> None:
        if collective:
            self._spend(WAIT, collective.unit, collective.end - self._now)

    def _spend(self, kind: str, unit: str, seconds: float, extends: bool = False) -> None:
        """Advance compute's clock. With `extends`, any compute just before takes the time over."""
        if seconds <= 0:
            return
        spans, end = self.timeline.spans, self._now + seconds
        last = spans[self._busy] if spans else None
        if last and last[:2] == (kind, self._phase) and (extends or last.unit == unit):
            spans[self._busy] = last._replace(end=end)
        else:
            self._busy = len(spans)
            spans.append(Span(kind, self._phase, unit, self._now, end))
        self._now = end

    def _add(self, span: Span) -> Span:
        self.timeline.spans.append(span)
        return span
