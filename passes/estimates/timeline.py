"""When each part of a step runs, by the cost model, with compute and the links side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.experts import count_tokens
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import Conditions, GraphCall, Recording, Site
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.pipeline import bind
from shardpass.passes.step import Step

from . import traffic
from .cost import region_seconds
from .footprint import footprint_of
from .hardware import Hardware

COMPUTE, WAIT = "compute", "wait"
ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all_gather", "reduce_scatter", "all_reduce"
ALL_TO_ALL = "all_to_all"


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
            moved[span.kind] += span.nbytes
        kinds = (ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, *[ALL_TO_ALL] * (ALL_TO_ALL in moved))
        return {kind: moved[kind] for kind in kinds}


def simulate(step: Step, recording: Recording, hardware: Hardware) -> Timeline:
    clock = _Clock(step.plan, hardware)
    sizes = {piece.site: piece.sizes for piece in recording.pieces if isinstance(piece, GraphCall)}
    for graph, clock.phase in zip(step.graphs, ("forward", "backward"), strict=False):
        for node in graph.nodes:
            if "region" in node.meta:
                call, program = node.meta["call"], node.meta["program"]
                seconds = region_seconds(program, sizes.get(call.site, call.sizes), hardware)
                clock.await_activations(call.site)
                clock.spend(COMPUTE, node.meta["unit"], seconds[node.meta["region"]])
                if exchange := node.meta["region"].exchange:
                    numbers = dict(sizes.get(call.site, call.sizes))
                    received = _tokens_received(exchange, Sizes(program.halves.forward, numbers))
                    clock.exchange(node.meta["unit"], received)
            elif node.target in ops.ALL:
                clock.communicate(node)
            elif node.target is ops.to_host and "site" in node.meta:
                clock.send(node.meta["site"], _movable(node.meta["site"], step, recording))
            elif node.target is ops.from_host and "site" in node.meta:
                clock.fetch(node.meta["site"])
            clock.timeline.ticks.append(clock.now)
    clock.optimize(recording.conditions, is_training=step.backward is not None)
    return clock.timeline


def _tokens_received(exchange: fx.Node, sizes: Sizes) -> int:
    """If the router spreads them evenly."""
    results = tensors_of(exchange)[: 1 if exchange.target is count_tokens else None]
    parts = exchange.meta["parts"]
    return sum(map(sizes.allocated, results)) * (parts - 1) // parts


def _movable(site: Site, step: Step, recording: Recording) -> int:
    at, call = next(
        (at, piece)
        for at, piece in enumerate(recording.pieces)
        if isinstance(piece, GraphCall) and piece.site is site
    )
    saved = footprint_of(bind(call, step.plan).program, call.sizes).saved
    return saved + recording.outside.private_inputs.get(2 * at + 1, 0)


class _Clock:
    """Collectives queue on their link in the order in which they start."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        self.timeline = Timeline()
        self._plan, self._hardware = plan, hardware
        self.phase, self.now, self._link_idle = "", 0.0, 0.0
        self._started: dict[fx.Node, Span] = {}
        self._all_reduce: Span | None = None
        # For activations: how long each graph's take to move, and when copies end.
        self._copy_seconds: dict[Site, float] = {}
        self._fetched: dict[Site, float] = {}
        self._host_idle = 0.0
        # The index of compute's latest span.
        self._busy = 0

    def communicate(self, node: fx.Node) -> None:
        unit = ops.unit_of(node)
        if node.target is ops.all_gather:
            sent = traffic.of_gather(node, self._plan)
            if sent.scales:
                self._wait(self._transfer(ALL_GATHER, unit, traffic.Traffic(sent.scales, ())))
            self._started[node] = self._transfer(ALL_GATHER, unit, sent)
        elif node.target is ops.wait:
            self._wait(self._started.get(ops.start_of(node)))
        elif node.target in (ops.reduce_scatter, ops.all_reduce):
            sent = traffic.of_reduce(node, self._plan, (), device_type="")
            if node.target is ops.all_reduce:
                self._start_all_reduce(unit, sent.chunk)
            else:
                self._started[node] = self._transfer(REDUCE_SCATTER, unit, sent)

    def exchange(self, unit: str, received: int) -> None:
        start, hardware = max(self.now, self._link_idle), self._hardware
        self._link_idle = start + hardware.link_latency + received / hardware.link_bytes_per_second
        self._wait(self._add(Span(ALL_TO_ALL, self.phase, unit, start, self._link_idle, received)))

    def send(self, site: Site, nbytes: int) -> None:
        self.spend(WAIT, site.module, self._host_idle - self.now)
        self._copy_seconds[site] = nbytes / self._hardware.host_bytes_per_second
        self._host_idle = self.now + self._copy_seconds[site]

    def fetch(self, site: Site) -> None:
        self._host_idle = max(self._host_idle, self.now) + self._copy_seconds.get(site, 0.0)
        self._fetched[site] = self._host_idle

    def await_activations(self, site: Site) -> None:
        self.spend(WAIT, site.module, self._fetched.pop(site, 0.0) - self.now)

    def optimize(self, conditions: Conditions, is_training: bool) -> None:
        self._wait(self._all_reduce)
        self.phase = "optimizer"
        # Unfused, SGD reads or writes each shard's worth of memory 3 times, and AdamW about 20.
        passes, hardware = 3 + 8 * conditions.optimizer_slots, self._hardware
        for unit in self._plan.units if is_training else ():
            rate = hardware.memory_bytes_per_second
            rate = min(rate, hardware.host_bytes_per_second) if unit.options.offload else rate
            trained = (weight for weight in unit.weights if weight.name in conditions.trainable)
            nbytes = sum(traffic.shard_bytes(weight, self._plan.world_size) for weight in trained)
            self.spend(COMPUTE, "", passes * nbytes / rate)
        self.timeline.ticks.append(self.now)

    def _transfer(self, kind: str, unit: str, sent: traffic.Traffic) -> Span:
        hardware, chunk, received = self._hardware, sent.chunk, sent.received(self._plan.world_size)
        self.spend(COMPUTE, unit, 2 * chunk / hardware.memory_bytes_per_second, extends=True)
        start = max(self.now, self._link_idle)
        self._link_idle = start + received / hardware.link_bytes_per_second
        self._link_idle += hardware.link_latency if received else 0.0
        if self._plan.by_name[unit].options.offload:
            self._link_idle += chunk / hardware.host_bytes_per_second
        return self._add(Span(kind, self.phase, unit, start, self._link_idle, received))

    def _start_all_reduce(self, unit: str, chunk: int) -> None:
        hardware, replicas = self._hardware, self._plan.replicas
        self._wait(self._all_reduce)
        received = 2 * chunk * (replicas - 1) // replicas
        rate = hardware.replica_bytes_per_second or hardware.link_bytes_per_second
        end = self.now + (hardware.replica_latency or hardware.link_latency) + received / rate
        self._all_reduce = self._add(Span(ALL_REDUCE, self.phase, unit, self.now, end, received))

    def _wait(self, collective: Span | None) -> None:
        if collective:
            self.spend(WAIT, collective.unit, collective.end - self.now)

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

    def _add(self, span: Span) -> Span:
        self.timeline.spans.append(span)
        return span
