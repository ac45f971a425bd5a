"""The memory model: a ledger of what one rank holds, in which each kind of node enters its own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import fx

from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import (
    GraphCall,
    Piece,
    Recording,
    Site,
    Stop,
    SummedGradients,
    undone_pieces,
)
from shardpass.runtime.shards import split_name
from shardpass.runtime.transport.buffers import Buffer, BufferPool

from . import traffic
from .footprint import footprint_of

# For each logit, the backward of an eager cross entropy holds three values in float32: the
# log-probability, and the gradients before and after the softmax.
_LOSS_BYTES = 12


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank, by kind."""

    shards: int = 0
    #: Shards of gradients, and unsharded ones that wait for their reduce.
    gradients: int = 0
    optimizer: int = 0
    #: The pool that holds gathered weights and staged gradients. It stays allocated.
    gathered: int = 0
    #: All else that the step reads or makes, with the call's inputs and outputs.
    activations: int = 0
    #: Under a budget: the other sharded models, and what only the device's own peak has shown.
    other_models: int = 0
    unforeseen: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __str__(self) -> str:
        return ", ".join(f"{kind} {format_bytes(size)}" for kind, size in self.shown.items())

    @property
    def shown(self) -> dict[str, int]:
        """Without the kinds that most jobs lack, if this one does."""
        rare = ("other_models", "unforeseen")
        return {kind: size for kind, size in asdict(self).items() if size or kind not in rare}


def format_bytes(count: float, rounds_up: bool = False) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            count = math.ceil(count * 10) / 10 if rounds_up else count
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def peak_of(course: Sequence[Memory]) -> Memory:
    return max(course, key=lambda memory: memory.total)


class Ledger:
    """The running count of bytes outside the buffer pool, and the requests that the pool gets.

    The step is like the one before it, with the sizes of `recording`. The caller is taken to hold
    the call's outputs to the end.
    """

    def __init__(
        self, plan: Plan, recording: Recording, backward: Sequence[Piece], stops: Sequence[Stop]
    ) -> None:
        """`backward` has the pieces of backward, and `stops` the compute of forward."""
        self.plan, self.conditions = plan, recording.conditions
        self._recording, self._backward = recording, backward
        shards = {
            weight.name: traffic.shard_bytes(weight, plan.world_size)
            for unit in plan.units
            for weight in unit.weights
            if self.conditions.device_type == "cpu" or not unit.options.offload
        }
        self._trainable = {n: size for n, size in shards.items() if n in self.conditions.trainable}
        self._with_gradient: set[str] = set()
        #: Bytes by the fields of `Memory`.
        self.now = Counter(
            shards=sum(shards.values()),
            optimizer=self.conditions.optimizer_slots * sum(self._trainable.values()),
            other_models=self.conditions.others.nbytes,
            unforeseen=self.conditions.unforeseen,
        )
        self.now["gradients"] += self.conditions.ignored
        self.now["optimizer"] += self.conditions.ignored * self.conditions.optimizer_slots
        #: Under `no_sync` unsharded gradients stay to the end of backward, and no shards arrive.
        self.unsharded_sums = 0
        if self.conditions.has_gradients or (
            recording.is_training and self.conditions.may_have_gradients
        ):
            self.add_gradients(self._trainable)
        if self.conditions.has_unsharded_gradients:
            trainable = self.conditions.trainable
            self.unsharded_sums = sum(traffic.summed_bytes(name, plan) for name in trainable)
            self.now["gradients"] += self.unsharded_sums
        #: For kinds of node to pass something on from one node to a later one.
        self.notes: dict[Hashable, Any] = {}
        #: Unsharded gradients that await their reduce: their bytes, and if they are contiguous.
        self.unreduced: dict[str, tuple[int, bool]] = {}
        #: The latest compute of backward, and the bytes that autograd holds until the next.
        self.running: fx.Node | None = None
        self.with_autograd = 0
        self.is_backward, self._of_other_forwards = False, 0
        self._highs: list[Counter[str]] = []
        self._high: Counter[str] = Counter()
        self._pool_events: list[tuple[Hashable, int]] = []
        # What the regions have saved for backward, and what outlasts the step.
        self._saved, self._lasting = 0, recording.outside.lasting
        deferring = [2 * s.piece + 1 for s in stops if s.program and s.program.defers]
        self._defers_at = max(deferring, default=0)
        is_deferred = deferring and not recording.is_one_graph
        self._deferred = recording.outside.deferrable if is_deferred else 0
        self._moments = [2 * at + 1 for at in undone_pieces(recording.pieces, backward)]
        self._collected = {n for p in backward if isinstance(p, SummedGradients) for n in p.weights}
        #: What each graph could move to the host, and what is there.
        self.movable: dict[Site, int] = {}
        self.on_host: dict[Site, int] = {}
        self._sizes = {p.site: p.sizes for p in recording.pieces if isinstance(p, GraphCall)}

    def sizes_of(self, call: GraphCall) -> tuple[tuple[int, int], ...]:
        return self._sizes.get(call.site, call.sizes) if self.is_backward else call.sizes

    def observe(self, **temporary: int) -> None:
        """Note a moment at which these bytes are alive beside `now`."""
        if self.now.total() + sum(temporary.values()) > self._high.total():
            self._high = self.now.copy()
            self._high.update(temporary)

    def borrow(self, owner: Hashable, sizes: Iterable[int]) -> None:
        """Take buffers from the runtime's pool."""
        self._pool_events += [(owner, size) for size in sizes if size]

    def give_back(self, owner: Hashable) -> None:
        self._pool_events.append((owner, 0))

    def add_gradients(self, names: Iterable[str]) -> None:
        """These parameters have a `.grad` from now on."""
        new = {split_name(name)[0] for name in names} - self._with_gradient
        self._with_gradient |= new
        self.now["gradients"] += sum(self._trainable.get(name, 0) for name in new)

    def tick(self) -> None:
        """A node has run."""
        self.observe()
        self._highs.append(self._high)
        self._high = Counter()

    def end_forward(self) -> None:
        own, beside = self.now["activations"], self.conditions.beside
        # Those that have run may have had a plan that keeps more.
        more = max(beside.alike - beside.waiting * own, 0)
        self._of_other_forwards = int((self.conditions.forwards - 1) * own + more) + beside.unlike
        outside = self._recording.outside
        in_one_piece = (
            _LOSS_BYTES * outside.largest_output if self.conditions.has_outside_loss else 0
        )
        self.observe(activations=max(outside.for_the_loss or in_one_piece, beside.passing))

    def close(self) -> list[Memory]:
        """The most that is held during each node, and last in the optimizer."""
        for high in self._highs:
            high["activations"] += self._of_other_forwards
        self.now["activations"] = self._lasting - self._deferred
        if self.unsharded_sums:
            self.now["gradients"] -= self.unsharded_sums
            self.add_gradients(self._trainable)
        # Adam's temporaries. On the host it takes one weight at a time, elsewhere all at once.
        sizes = [self._trainable.get(name, 0) for name in self._with_gradient]
        sizes += filter(None, [self.conditions.ignored])
        if sizes and self.conditions.optimizer_slots > 1:
            on_host = self.conditions.device_type == "cpu"
            self.observe(optimizer=2 * max(sizes) if on_host else sum(sizes))
        self.tick()
        pool = max(pool_bytes(self._pool_events), self.conditions.others.pool)
        return [Memory(**high, gathered=pool) for high in self._highs]

    def compute(self, node: fx.Node, stop: Stop) -> None:
        """A region, an eager piece, or the Python between two pieces."""
        if self.is_backward:
            self.now["gradients"] -= self.with_autograd
            self.running, self.with_autograd = node, 0
            self._in_backward(stop)
            return
        moment = 2 * stop.piece + (not stop.is_between)
        outside = self._recording.outside.peaks[moment]
        if moment > self._defers_at:
            outside -= self._deferred
        if stop.region:
            self._run_region(stop, self._recording.pieces[stop.piece], outside)
        else:
            self.now["activations"] = self._on_device + outside

    @property
    def _on_device(self) -> int:
        """Inputs that have moved are counted outside, so this may be negative."""
        return self._saved - sum(self.on_host.values())

    def _in_backward(self, stop: Stop) -> None:
        outside, pieces, index = self._recording.outside, self._backward, stop.piece
        if stop.region:
            self._run_region(stop, pieces[index], self._held(self._moments[index] - 1))
            return
        # The moments of forward that eager backward may be undoing, until the next piece begins.
        first = index - stop.is_between
        latest = self._moments[first] if first >= 0 else len(outside.held) - 1
        earliest = self._moments[first + 1] if first + 1 < len(pieces) else 0
        self.now["activations"] = self._on_device + self._held(latest)
        if index < len(pieces) and not isinstance(pieces[index], GraphCall):
            for name in self._collected.intersection(pieces[index].weights):
                self._hold_unreduced(name, traffic.unsharded_bytes(name, self.plan), True)
        self.observe(activations=max(outside.temporary[earliest : latest + 1], default=0))

    def _held(self, moment: int) -> int:
        if self._recording.is_one_graph:
            return self._lasting
        return self._recording.outside.held[moment] - self._deferred

    def _run_region(self, stop: Stop, call: Piece, outside: int) -> None:
        assert isinstance(call, GraphCall) and stop.program is not None
        footprint, number = footprint_of(stop.program, self.sizes_of(call)), stop.number
        regions = footprint.backward if call.is_backward else footprint.forward
        if call.is_backward and not number:
            self.on_host.pop(call.site, None)
            self._saved = max(self._saved - footprint.saved, 0)
        if call.is_backward and footprint.saves_a_result:
            outside = self._held(self._moments[stop.piece])
        self.now["activations"] = self._on_device + outside
        self.observe(activations=regions[number].activations, gradients=regions[number].gradients)
        self.now["activations"] += regions[number].left
        for at, (nbytes, is_contiguous) in regions[number].handed_on.items():
            self._hold_unreduced(call.site.names[at], nbytes, is_contiguous)
        if not call.is_backward and number == len(regions) - 1:
            if self.is_backward or not call.is_checkpointed:
                self._saved += footprint.saved
            inputs = self._recording.outside.private_inputs.get(2 * stop.piece + 1, 0)
            self.movable[call.site] = footprint.saved + inputs
            if self._recording.is_one_graph and not self.is_backward:
                self._lasting = outside + footprint.results

    def _hold_unreduced(self, name: str, nbytes: int, is_contiguous: bool) -> None:
        if name not in self.unreduced:
            self.unreduced[name] = nbytes, is_contiguous
            self.now["gradients"] += nbytes


def pool_bytes(events: Sequence[tuple[Hashable, int]]) -> int:
    """The size at which the runtime's pool settles, if every step repeats these events.

    An event is an owner with the size that it takes, or with zero when it gives all back.
    """
    pool = BufferPool(torch.device("meta"))
    while True:
        before, taken = pool.idle_sizes, dict[Hashable, list[Buffer]]()
        for owner, size in events:
            if size:
                taken.setdefault(owner, []).append(pool.take(size))
            else:
                for buffer in taken.pop(owner, ()):
                    pool.give_back(buffer)
        for buffer in (each for buffers in taken.values() for each in buffers):
            pool.give_back(buffer)
        if pool.idle_sizes == before:
            return sum(before)
