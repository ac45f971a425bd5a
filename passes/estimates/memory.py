"""The memory model: what one rank holds at the peak of a step, by liveness over its graphs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardpass.passes.compat import storage_id
from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.transforms.hybrid import replicas_of
from shardpass.passes.transforms.outline import find_stretches

from . import traffic

#: How many units stay gathered for eager code. Two, so that code that alternates between a block
#: and its parent's weights does not thrash.
EAGER_UNITS = 2


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank, by kind."""

    shards: int = 0
    #: Shards of gradients, and whole ones that wait for their reduce.
    gradients: int = 0
    optimizer: int = 0
    #: The pool that holds gathered weights and staged gradients. It stays allocated.
    gathered: int = 0
    #: All else that the graphs read or make, with the call's inputs and outputs.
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


@dataclass(frozen=True)
class Conditions:
    """What memory depends on beside the plan and the graphs."""

    trainable: frozenset[str]
    optimizer_slots: int = 2
    #: Gradients of an earlier backward exist from the start, as in accumulation.
    has_gradients: bool = False
    device_type: str = "cpu"
    #: A backend compiles the stretches between communication nodes.
    is_compiled: bool = False


class Run(NamedTuple):
    """A scheduled pair of graphs, with the sizes of one call."""

    forward: fx.Graph
    backward: fx.Graph | None
    #: How many of forward's outputs are results. The others are saved for backward.
    result_count: int
    sizes: Sizes


def predict_peak(
    plan: Plan, runs: Sequence[Run], conditions: Conditions, eager: Collection[str] = ()
) -> Memory:
    return peak_of(predict_course(plan, runs, conditions, eager))


def peak_of(course: Sequence[Memory]) -> Memory:
    return max(course, key=lambda memory: memory.total)


def predict_course(
    plan: Plan, runs: Sequence[Run], conditions: Conditions, eager: Collection[str] = ()
) -> list[Memory]:
    """The most that is held up to each of `Timeline.ticks`, since the one before.

    The step is like the one before it: forwards, backwards, and the optimizer. The caller is taken
    to hold the last run's results to the end. Of code outside the graphs, only the weights and
    gradients of the units in `eager` are known.
    """
    step = _Step(plan, conditions)
    eager_units = [plan.by_name[name] for name in eager]
    step.reserve_for_eager(eager_units)
    step.reserve_for_prefetch([run.forward for run in runs[1:]])
    values = [_Values(step, run.sizes) for run in runs]
    saved = [v.forward(run, run is runs[-1]) for v, run in zip(values, runs, strict=True)]
    step.backward_of_eager(eager_units)
    for v, run, held in reversed(list(zip(values, runs, saved, strict=True))):
        v.backward(run, held)
    step.finish_backward()
    step.optimize()
    step.tick()
    pool = traffic.pool_bytes(step.pool_events)
    return [Memory(**high, gathered=pool) for high in step.highs]


class _Step:
    """The running count of bytes outside the pool, and the requests that the pool gets."""

    def __init__(self, plan: Plan, conditions: Conditions) -> None:
        self.plan, self.conditions = plan, conditions
        on_host = conditions.device_type == "cpu"
        shards = {
            weight.name: traffic.shard_bytes(weight, plan.world_size)
            for unit in plan.units
            for weight in unit.weights
            if on_host or not unit.options.offload
        }
        self._trainable = {n: size for n, size in shards.items() if n in conditions.trainable}
        self._with_gradient: set[str] = set()
        self.now = Counter(
            shards=sum(shards.values()),
            optimizer=conditions.optimizer_slots * sum(self._trainable.values()),
        )
        self._add_gradients(self._trainable if conditions.has_gradients else ())
        self.highs: list[Counter[str]] = []
        self._high = self.now.copy()
        self.pool_events: list[tuple[object, int]] = []
        self._reduce: tuple[fx.Node, traffic.Traffic, _Values] | None = None
        # On a hybrid mesh: the reduce that awaits its all-reduce, and the one that is in it.
        self._arrived: tuple[fx.Node, int] | None = None
        self._all_reduce: tuple[fx.Node, int] | None = None

    def observe(self, kind: str = "activations", transient: int = 0) -> None:
        if self.now.total() + transient > self._high.total():
            self._high = self.now.copy()
            self._high[kind] += transient

    def tick(self) -> None:
        self.observe()
        self.highs.append(self._high)
        self._high = Counter()

    def _add_gradients(self, names: Iterable[str]) -> None:
        new = set(names) - self._with_gradient
        self._with_gradient |= new
        self.now["gradients"] += sum(self._trainable.get(name, 0) for name in new)

    def communicate(self, node: fx.Node, values: _Values) -> None:
        unit = ops.unit_of(node)
        if node.target is ops.all_gather:
            sent = traffic.of_gather(node, self.plan)
            self.pool_events += [(unit, size) for size in sent.buffers]
            self.pool_events += [(node, sent.wire)] if sent.wire else []
        elif node.target is ops.wait and ops.start_of(node).target is ops.all_gather:
            self.pool_events.append((ops.start_of(node), 0))
        elif node.target is ops.free:
            if not (self.conditions.has_gradients and unit in self.plan.carried):
                self.pool_events.append((unit, 0))
        elif node.target is ops.reduce_scatter:
            self._finish_reduce()
            sent = traffic.of_reduce(node, self.plan, values.sizes, self.conditions.device_type)
            self._reduce = (node, sent, values)
            self.pool_events += [(node, size) for size in sent.buffers]
            self.now["gradients"] += sent.chunk
            values.hold(sent.sent_in_place)
            self._start_all_reduce()
        elif node.target is ops.wait and ops.start_of(node).target is ops.reduce_scatter:
            self._finish_reduce()

    def finish_backward(self) -> None:
        self._finish_reduce()
        self._start_all_reduce()
        self._finish_all_reduce()

    def _finish_reduce(self) -> None:
        if self._reduce:
            (node, sent, values), self._reduce = self._reduce, None
            self.pool_events.append((node, 0))
            self.observe("gradients", sent.unpacked)
            if replicas_of(self.plan) > 1:
                self._arrived = (node, sent.chunk)
            else:
                self.now["gradients"] -= sent.chunk
                self._add_gradients(ops.names_of(node))
            self.observe()
            values.drop(sent.sent_in_place)

    def _start_all_reduce(self) -> None:
        """It holds this replica's shards and their sums, until the next one starts."""
        if self._arrived:
            self.observe()
            self._finish_all_reduce()
            self._all_reduce, self._arrived = self._arrived, None
            _, chunk = self._all_reduce
            self.now["gradients"] += chunk
            replicas, device_type = replicas_of(self.plan), self.conditions.device_type
            if received := traffic.received_apart(chunk, replicas, device_type):
                self.pool_events.append((ops.all_reduce, received))
            self.observe()

    def _finish_all_reduce(self) -> None:
        if self._all_reduce:
            (node, chunk), self._all_reduce = self._all_reduce, None
            self.pool_events.append((ops.all_reduce, 0))
            self.now["gradients"] -= 2 * chunk
            self._add_gradients(ops.names_of(node))

    def reserve_for_eager(self, units: list[Unit]) -> None:
        """Eager code may read its units in any order, so each buffer may grow to the largest."""
        sizes = {u.name: traffic.of_eager_gather(u, self.plan).pooled for u in units}
        kept = [u.name for u in units if u.options.reshard_after_forward is False]
        freed = [u for u in units if u.options.reshard_after_forward is not False]
        ahead = max((unit.prefetch for unit in freed), default=0)
        rotating = min(len(freed), EAGER_UNITS + ahead)
        largest = max((sizes[unit.name] for unit in freed), default=0)
        staging = [max(sizes.values())] if units else []
        buffers = [*(sizes[name] for name in kept), *[largest] * rotating, *staging]
        self.pool_events += [(None, size) for size in buffers if size]

    def reserve_for_prefetch(self, later_graphs: list[fx.Graph]) -> None:
        """Between graphs the runtime prefetches by itself, where no node shows it."""
        handles = [handle for graph in later_graphs for handle in ops.find(graph, ops.all_gather)]
        if handles:
            ahead = max(self.plan.by_name[ops.unit_of(handle)].prefetch for handle in handles)
            largest = max(traffic.of_gather(handle, self.plan).pooled for handle in handles)
            self.pool_events += [(None, largest)] * min(ahead, len(handles))

    def backward_of_eager(self, units: list[Unit]) -> None:
        self._add_gradients(name for unit in units for name in unit.params)
        wholes = (sum(w.nbytes for w in u.weights if w.name in self._trainable) for u in units)
        # One unit's gradients are made while those of the one before are reduced.
        self.observe("gradients", sum(sorted(wholes)[-2:]))

    def optimize(self) -> None:
        """Adam's temporaries. On the host it takes one weight at a time, elsewhere all at once."""
        sizes = [self._trainable.get(name, 0) for name in self._with_gradient]
        if sizes and self.conditions.optimizer_slots > 1:
            on_host = self.conditions.device_type == "cpu"
            self.observe("optimizer", 2 * max(sizes) if on_host else sum(sizes))


class _Values:
    """The allocations of one run. Each lives while any name refers to it or to a view of it."""

    def __init__(self, step: _Step, sizes: Sizes) -> None:
        self._step, self.sizes = step, sizes
        self._references: Counter[int] = Counter()
        self._allocations: dict[int, tuple[str, int]] = {}
        self._weights: set[int] = set()
        self._gradients: set[int] = set()

    def hold(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            key = storage_id(tensor)
            self._references[key] += 1
            if self._references[key] == 1 and key not in self._weights:
                kind = "gradients" if key in self._gradients else "activations"
                self._allocations[key] = (kind, self.sizes.allocated(tensor))
                self._step.now[kind] += self._allocations[key][1]

    def drop(self, tensors: Iterable[Tensor]) -> None:
        for key in map(storage_id, tensors):
            self._references[key] -= 1
            if not self._references[key] and key in self._allocations:
                kind, size = self._allocations.pop(key)
                self._step.now[kind] -= size

    def forward(self, run: Run, holds_results: bool) -> list[Tensor]:
        """Returns what is saved, which stays held."""
        self.hold(_tensors(run.forward.find_nodes(op="placeholder")))
        outputs: Any = run.forward.output_node().args[0]
        results, saved = _tensors(outputs[: run.result_count]), outputs[run.result_count :]
        # An earlier graph's results count as the inputs of a later one.
        self._walk(run.forward, [*_tensors(saved), *(results if holds_results else ())])
        if run.backward is None and not holds_results:
            self.drop(_tensors(run.forward.find_nodes(op="placeholder")))
        return _tensors(saved)

    def backward(self, run: Run, saved: list[Tensor]) -> None:
        if run.backward is None:
            return
        for handle in ops.find(run.backward, ops.reduce_scatter):
            self._gradients.update(map(storage_id, _tensors(handle.all_input_nodes)))
        inputs = [node for node in run.backward.find_nodes(op="placeholder") if node.users]
        tangents = _tensors(node for node in inputs if "tangent" in node.meta)
        self.hold(tangents)  # autograd has them until the graph returns
        self._walk(run.backward, outlasting=[], handed_over=saved)
        self.drop([*tangents, *_tensors(run.forward.find_nodes(op="placeholder"))])

    def _walk(
        self, graph: fx.Graph, outlasting: list[Tensor], handed_over: Sequence[Tensor] = ()
    ) -> None:
        """Generated code deletes each name after its last use."""
        self._weights.update(
            map(storage_id, _tensors(n for n in graph.nodes if "weight" in n.meta))
        )
        dying = _dying_after(graph, self._step.conditions.is_compiled)
        self.hold(_tensors(node for node in graph.find_nodes(op="placeholder") if node.users))
        self.drop(handed_over)
        for node in graph.nodes:
            if node.op == "placeholder":
                continue
            if node.op == "output":
                self.hold(outlasting)
            elif node.target in ops.ALL:
                self._step.communicate(node, self)
            made = tensors_of(node) if node.op != "output" else []
            self.hold(made)
            self._step.observe(transient=self._workspace(node))
            self._step.tick()
            self.drop(_tensors(dying[node]))
            if not node.users:
                self.drop(made)

    def _workspace(self, node: fx.Node) -> int:
        """A convolution copies its operands into the layout that its kernel prefers."""
        aten = torch.ops.aten
        if node.target not in (aten.convolution.default, aten.convolution_backward.default):
            return 0
        result = [node] if node.target is aten.convolution.default else []
        operands = _tensors([*node.all_input_nodes, *result])
        return sum(self.sizes.numel(tensor) * tensor.itemsize for tensor in operands)


def _dying_after(graph: fx.Graph, is_compiled: bool) -> dict[fx.Node, list[fx.Node]]:
    last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
    # The outer graph holds a stretch's arguments until the whole stretch has run.
    for stretch in find_stretches(graph) if is_compiled else ():
        inside = set(stretch)
        for source in (source for node in stretch for source in node.all_input_nodes):
            if source not in inside and last_use[source] in inside:
                last_use[source] = stretch[-1]
    dying: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for source, node in last_use.items():
        dying[node].append(source)
    return dying


def _tensors(nodes: Iterable[object]) -> list[Tensor]:
    return [tensor for node in nodes if isinstance(node, fx.Node) for tensor in tensors_of(node)]
