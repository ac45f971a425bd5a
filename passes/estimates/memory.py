"""The memory model: what one rank holds at each node of a step's graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.experts import split_name
from shardpass.passes.ir.recording import Collect, GraphCall, Piece, Recording, Site
from shardpass.passes.step import Step, undone_pieces

from . import traffic
from .footprint import footprint_of


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank, by kind."""

    shards: int = 0
    #: Shards of gradients, and whole ones that wait for their reduce.
    gradients: int = 0
    optimizer: int = 0
    #: The pool that holds gathered weights and staged gradients. It stays allocated.
    gathered: int = 0
    #: All else that the step reads or makes, with the call's inputs and outputs.
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __str__(self) -> str:
        return ", ".join(f"{kind} {format_bytes(size)}" for kind, size in asdict(self).items())


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def predict_peak(step: Step, recording: Recording) -> Memory:
    return peak_of(predict_course(step, recording))


def peak_of(course: Sequence[Memory]) -> Memory:
    return max(course, key=lambda memory: memory.total)


def predict_course(step: Step, recording: Recording) -> list[Memory]:
    """The most that is held during each node of the graphs, and last in the optimizer.

    The step is like the one before it, with the sizes of `recording`. The caller is taken to hold
    the call's outputs to the end.
    """
    rank = _Rank(step, recording)
    for graph in step.graphs:
        for node in graph.nodes:
            if node.target in ops.ALL:
                rank.communicate(node)
            elif node.target in (ops.to_host, ops.from_host):
                rank.move(node)
            elif "compute" in node.meta and node.target is not ops.vote:
                (rank.forward if graph is step.forward else rank.backward)(node)
            rank.tick()
    rank.optimize()
    pool = traffic.pool_bytes(rank.pool_events)
    return [Memory(**high, gathered=pool) for high in rank.highs]


class _Rank:
    """The running count of bytes outside the pool, and the requests that the pool gets."""

    def __init__(self, step: Step, recording: Recording) -> None:
        self._step, self._plan, self._recording = step, step.plan, recording
        self._conditions = conditions = recording.conditions
        shards = {
            weight.name: traffic.shard_bytes(weight, step.plan.world_size)
            for unit in step.plan.units
            for weight in unit.weights
            if conditions.device_type == "cpu" or not unit.options.offload
        }
        self._trainable = {n: size for n, size in shards.items() if n in conditions.trainable}
        self._with_gradient: set[str] = set()
        self._now = Counter(
            shards=sum(shards.values()),
            optimizer=conditions.optimizer_slots * sum(self._trainable.values()),
        )
        self._add_gradients(self._trainable if conditions.has_gradients else ())
        # Under `no_sync` the whole gradients stay to the end of backward, and no shards arrive.
        self._sums = 0
        if conditions.has_whole_gradients:
            self._sums = sum(traffic.summed_bytes(name, step.plan) for name in conditions.trainable)
            self._now["gradients"] += self._sums
        self.highs: list[Counter[str]] = []
        self._high: Counter[str] = Counter()
        self.pool_events: list[tuple[object, int]] = []
        # What the regions have saved for backward, and what outlasts the step.
        self._saved, self._lasting = 0, recording.outside.lasting
        #: Whole gradients that await their reduce: their bytes, and whether they are contiguous.
        self._whole: dict[str, tuple[int, bool]] = {}
        self._reduces: dict[fx.Node, tuple[traffic.Traffic, int]] = {}
        self._running, self._with_autograd = step.forward.output_node(), 0
        self._arrived: dict[tuple[str, ...], int] = {}
        self._all_reduce: tuple[tuple[str, ...], int] | None = None
        deferring = [
            2 * node.meta["piece"] + 1
            for node in step.forward.find_nodes(op="call_module")
            if node.meta["program"].defers
        ]
        self._defers_at = max(deferring, default=0)
        self._deferred = recording.outside.deferrable if deferring else 0
        self._deferred *= not recording.is_one_graph
        pieces = step.backward_pieces
        self._moments = [2 * at + 1 for at in undone_pieces(recording.pieces, pieces)]
        self._collected = {n for p in pieces if isinstance(p, Collect) for n in p.weights}
        #: What each graph could move to the host, the one that is leaving, and all that are there.
        self._movable: dict[Site, int] = {}
        self._leaving: Site | None = None
        self._on_host: dict[Site, int] = {}
        self._sizes = {p.site: p.sizes for p in recording.pieces if isinstance(p, GraphCall)}

    @property
    def _on_device(self) -> int:
        """Inputs that have moved are counted outside, so this may be negative."""
        return self._saved - sum(self._on_host.values())

    def tick(self) -> None:
        self._observe()
        self.highs.append(self._high)
        self._high = Counter()

    def forward(self, node: fx.Node) -> None:
        moment = 2 * node.meta["piece"] + (node.meta["compute"].kind != ops.BETWEEN)
        outside = self._recording.outside.peaks[moment] - self._deferred * (
            moment > self._defers_at
        )
        if "region" in node.meta:
            self._run_region(node, self._recording.pieces[node.meta["piece"]], outside, True)
        else:
            self._now["activations"] = self._on_device + outside

    def backward(self, node: fx.Node) -> None:
        self._now["gradients"] -= self._with_autograd
        self._running, self._with_autograd = node, 0
        outside, pieces = self._recording.outside, self._step.backward_pieces
        index = node.meta["piece"]
        if "region" in node.meta:
            self._run_region(node, pieces[index], self._held(self._moments[index] - 1), False)
            return
        # The moments of forward that eager backward may be undoing, until the next piece begins.
        first = index - (node.meta["compute"].kind == ops.BETWEEN)
        latest = self._moments[first] if first >= 0 else len(outside.held) - 1
        earliest = self._moments[first + 1] if first + 1 < len(pieces) else 0
        self._now["activations"] = self._on_device + self._held(latest)
        if index < len(pieces) and not isinstance(pieces[index], GraphCall):
            for name in self._collected.intersection(pieces[index].weights):
                self._hold_whole(name, traffic.whole_bytes(name, self._plan), True)
        self._observe(activations=max(outside.temporary[earliest : latest + 1], default=0))

    def move(self, node: fx.Node) -> None:
        site = node.meta.get("site")
        if self._leaving is not None:
            self._on_host[self._leaving] = self._movable.get(self._leaving, 0)
        self._leaving = site if node.target is ops.to_host else None
        self._on_host.pop(site, None)  # type: ignore[arg-type]

    def _held(self, moment: int) -> int:
        if self._recording.is_one_graph:
            return self._lasting
        return self._recording.outside.held[moment] - self._deferred

    def _run_region(self, node: fx.Node, call: Piece, outside: int, in_forward: bool) -> None:
        assert isinstance(call, GraphCall)
        sizes = call.sizes if in_forward else self._sizes.get(call.site, call.sizes)
        footprint, number = footprint_of(node.meta["program"], sizes), node.meta["number"]
        regions = footprint.backward if call.is_backward else footprint.forward
        if call.is_backward and not number:
            self._on_host.pop(call.site, None)
            self._saved = max(self._saved - footprint.saved, 0)
        if call.is_backward and footprint.saves_a_result:
            outside = self._held(self._moments[node.meta["piece"]])
        self._now["activations"] = self._on_device + outside
        self._observe(activations=regions[number].activations, gradients=regions[number].gradients)
        self._now["activations"] += regions[number].left
        for at, (nbytes, is_contiguous) in regions[number].handed_on.items():
            self._hold_whole(call.site.names[at], nbytes, is_contiguous)
        if not call.is_backward and number == len(regions) - 1:
            self._saved += 0 if in_forward and call.is_checkpointed else footprint.saved
            inputs = self._recording.outside.private_inputs.get(2 * node.meta["piece"] + 1, 0)
            self._movable[call.site] = footprint.saved + inputs
            if in_forward and self._recording.is_one_graph:
                self._lasting = outside + footprint.results

    def _hold_whole(self, name: str, nbytes: int, is_contiguous: bool) -> None:
        if name not in self._whole:
            self._whole[name] = nbytes, is_contiguous
            self._now["gradients"] += nbytes

    def communicate(self, node: fx.Node) -> None:
        start, unit = ops.start_of(node), ops.unit_of(node)
        # Backward frees a kept unit under another node than the one that gathered it.
        is_kept = start.target is ops.reclaim or ops.users(start, ops.keep)
        owner = unit if is_kept else start
        if node.target is ops.all_gather:
            sent = traffic.of_gather(node, self._plan)
            self.pool_events += [(owner, size) for size in sent.buffers]
            self.pool_events += [((node, "wire"), sent.wire)] if sent.wire else []
        elif node.target is ops.wait and start.target is ops.all_gather:
            self.pool_events.append(((start, "wire"), 0))
        elif node.target is ops.free:
            # Carried weights matter to the pool only where a reduce needs a buffer beside them.
            if not (node.kwargs and self._conditions.has_gradients and not self._sums):
                self.pool_events.append((owner, 0))
        elif node.target is ops.reduce_scatter:
            self._start_reduce(node)
        elif node.target is ops.wait and start.target is ops.reduce_scatter:
            self._finish_reduce(start)
        elif node.target is ops.all_reduce:
            self._start_all_reduce(ops.weights_of(node))

    def _start_reduce(self, node: fx.Node) -> None:
        wholes = {name: self._whole.pop(name, (0, True)) for name in ops.weights_of(node)}
        strided = [name for name, (_, is_contiguous) in wholes.items() if not is_contiguous]
        sent = traffic.of_reduce(node, self._plan, strided, self._conditions.device_type)
        self.pool_events += [(node, size) for size in sent.buffers]
        self._now["gradients"] += sent.chunk
        self._observe()
        in_place = sum(wholes[name][0] for name in sent.sent_in_place)
        self._release(node, sum(nbytes for nbytes, _ in wholes.values()) - in_place)
        self._reduces[node] = sent, in_place

    def _finish_reduce(self, node: fx.Node) -> None:
        sent, in_place = self._reduces.pop(node)
        self.pool_events.append((node, 0))
        self._observe(gradients=sent.unpacked)
        self._release(node, in_place)
        if self._plan.replicas > 1:
            self._arrived[ops.weights_of(node)] = sent.chunk
        else:
            self._now["gradients"] -= sent.chunk
            self._add_gradients(() if self._sums else ops.weights_of(node))

    def _release(self, reduce: fx.Node, nbytes: int) -> None:
        """Autograd holds the gradients that it has summed until the next compute begins."""
        if self._running in reduce.all_input_nodes and self._running.target is ops.sum_gradients:
            self._with_autograd += nbytes
        else:
            self._now["gradients"] -= nbytes

    def _start_all_reduce(self, names: tuple[str, ...]) -> None:
        """It holds this replica's shards and their sums, until the next one starts."""
        self._observe()
        self._finish_all_reduce()
        chunk = self._arrived[names]
        self._all_reduce = names, chunk
        self._now["gradients"] += chunk
        received = traffic.received_apart(chunk, self._plan.replicas, self._conditions.device_type)
        self.pool_events += [(ops.all_reduce, received)] if received else []

    def _finish_all_reduce(self) -> None:
        if self._all_reduce:
            (names, chunk), self._all_reduce = self._all_reduce, None
            self.pool_events.append((ops.all_reduce, 0))
            self._now["gradients"] -= 2 * chunk
            self._add_gradients(names)

    def optimize(self) -> None:
        """Adam's temporaries. On the host it takes one weight at a time, elsewhere all at once."""
        self._finish_all_reduce()
        self._now["activations"] = self._lasting - self._deferred
        self._now["gradients"] -= self._sums
        self._add_gradients(self._trainable if self._sums else ())
        sizes = [self._trainable.get(name, 0) for name in self._with_gradient]
        if sizes and self._conditions.optimizer_slots > 1:
            on_host = self._conditions.device_type == "cpu"
            self._observe(optimizer=2 * max(sizes) if on_host else sum(sizes))
        self.tick()

    def _observe(self, **temporary: int) -> None:
        if self._now.total() + sum(temporary.values()) > self._high.total():
            self._high = self._now.copy()
            self._high.update(temporary)

    def _add_gradients(self, names: Iterable[str]) -> None:
        new = {split_name(name)[0] for name in names} - self._with_gradient
        self._with_gradient |= new
        self._now["gradients"] += sum(self._trainable.get(name, 0) for name in new)
