"""Runs a step graph, as a cursor that the model's own code moves.

Python drives the call. When it reaches a region or an eager piece, the executor runs the nodes that
stand before that one. A call with no graph, or one that has left its graph, falls back to gathering
and reducing each unit when it is needed, with every collective agreed on its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Plan

from .activations import HostStore
from .collectives.gather_reduce import Gather
from .consensus.agreement import ALL_REDUCE, GATHER, REDUCE, Request
from .engine import Engine
from .weight_cache import Role, WeightCache

Tensors = dict[str, Tensor]


class Executor:
    def __init__(self, engine: Engine, lean: Plan, spare: int) -> None:
        """The fallback groups weights as `lean` does. Eager code keeps `spare` other units."""
        self.engine, self.cache = engine, WeightCache(engine)
        self.host = HostStore(engine.group.link.pool.device)
        self.lean, self._spare = lean, spare
        self._plan = lean
        self._graph: fx.Graph | None = None
        # The nodes still to run, and those of them that the model's code will announce.
        self._nodes: deque[fx.Node] = deque()
        self._stops: deque[fx.Node] = deque()
        self._values: dict[fx.Node, Any] = {}
        self._interruptions = 0
        #: The gathers that the compute reads which is under way.
        self.in_use: list[Gather] = []

    @property
    def is_following(self) -> bool:
        return self._graph is not None

    def follow(self, graph: fx.Graph, beginning: Sequence[ops.Compute]) -> bool:
        """Start on a graph, if it begins as the call does and every other rank has one too."""
        stops = [n for n in ops.compute_nodes(graph) if n.meta["compute"].kind != ops.BETWEEN]
        if [node.meta["compute"] for node in islice(stops, len(beginning))] != list(beginning):
            return False
        group, notes = self.engine.group, graph.output_node().meta
        first = self.engine.request(GATHER, stops[0].meta["unit"], ())
        requests = [] if notes.get("is_interrupted") else list(self._requests(graph))
        if not group.agree_on_schedule(first, requests):
            return False
        self._graph, self._interruptions = graph, group.interruptions
        self._nodes, self._stops = deque(graph.nodes), deque(stops)
        return True

    def switch_to(self, plan: Plan) -> None:
        """Buffers that another plan needed would count against this one's budget."""
        if plan is not self._plan and plan != self._plan:
            self.cache.drop()
            self.engine.group.link.pool.trim()
        self._plan = plan

    def reach(self, compute: ops.Compute, read_later: Collection[str], may_keep: bool) -> Tensors:
        """The whole weights for the next region or eager piece."""
        if self._stops and self._stops[0].meta["compute"] == compute:
            while self._nodes[0] is not self._stops[0]:
                self._run(self._nodes.popleft())
            waits = (n for n in self._stops[0].all_input_nodes if n.target is ops.wait)
            self.in_use = [g for n in waits if (g := self._values.get(ops.start_of(n)))]
            self._stops.popleft()
            # Eager code may have written to a weight since its gather began.
            if (wholes := self.current(compute.reads)) is not None:
                return wholes
        self.leave()
        return self._fetch(compute, read_later, may_keep)

    def current(self, names: Collection[str]) -> Tensors | None:
        """These weights, if the compute that is under way has them as they now are."""
        wholes: Tensors = {}
        for gather in self.in_use:
            own = [name for name in names if name in gather.wholes]
            if self.cache.is_current(gather, own):
                wholes.update((name, gather.wholes[name]) for name in own)
        return wholes if len(wholes) == len(names) else None

    def complete(self, gradients: Tensors, read_later: Collection[str]) -> None:
        """The compute that was reached has run. This takes over its gradients, and empties them."""
        self.in_use = []
        if self._graph is not None:
            self._values[self._nodes.popleft()] = gradients
            while self._nodes and "compute" not in self._nodes[0].meta:
                self._run(self._nodes.popleft())
        elif gradients:
            self.cache.make_room(read_later)
            self._reduce(gradients)

    def vote(self, compute: ops.Compute, weights: Collection[str], claim: str) -> bool:
        """Whether all ranks are about to run a graph that reads these weights, and sends tokens."""
        self.reach(compute, weights, may_keep=False)
        is_unanimous = self.engine.is_unanimous(compute.experts, weights, claim)
        self.complete({}, weights)
        return is_unanimous

    def all_to_all(self, unit: str, weights: Collection[str], node: fx.Node, args: Any) -> Any:
        assert callable(node.target)
        return self.engine.all_to_all(unit, weights, node.target, args)

    def finish(self) -> bool:
        """The call, or its part of backward, is over. Returns whether it kept to a graph."""
        is_complete = self._graph is not None and not self._stops
        while self._nodes and is_complete:
            self._run(self._nodes.popleft())
        self.leave()
        return is_complete

    def leave(self, succeeded: bool = True) -> None:
        """Hand all that the graph holds to the fallback. The group serves what was agreed."""
        if self._graph is not None and self.engine.group.interruptions > self._interruptions:
            self._graph.output_node().meta["is_interrupted"] = True
        values, self._values, self._graph, self.in_use = self._values, {}, None, []
        self._nodes.clear()
        self._stops.clear()
        self.cache.held.update(
            (g, Role.RECENT) for n, g in values.items() if n.target in ops.GATHERS
        )
        for node, gradients in values.items() if succeeded else ():
            if "compute" in node.meta:
                self._reduce(gradients)

    def _run(self, node: fx.Node) -> None:
        target, values, engine = node.target, self._values, self.engine
        if target in ops.GATHERS:
            values[node] = self.cache.take(_agreed_as(node), ops.weights_of(node))
        elif target is ops.wait and (gather := values.get(ops.start_of(node))):
            engine.wait_gather(gather)
            values[node] = gather.wholes
        elif target is ops.wait:
            engine.wait_reduce_scatters()
        elif target is ops.keep:
            self.cache.held[values.pop(ops.start_of(node))] = Role.KEPT
        elif target is ops.free and node.kwargs.get("unless_accumulating") and engine.is_carrying:
            self.cache.held[values.pop(ops.start_of(node))] = Role.CARRIED
        elif target is ops.free:
            engine.release(values.pop(ops.start_of(node)))
        elif target is ops.reduce_scatter:
            made = [values.get(source) or {} for source in node.all_input_nodes]
            names = ops.weights_of(node)
            gradients = {n: m.pop(n) for n in names for m in made if n in m}
            (engine.add_up if self._adds_up(node) else engine.reduce)(_agreed_as(node), gradients)
        elif target is ops.all_reduce:
            if not engine.is_deferring:
                engine.all_reduce(_agreed_as(node), ops.weights_of(node))
        elif target is ops.to_host:
            self.host.send()
        elif target is ops.from_host:
            self.host.fetch(ops.unit_of(node))
        elif callable(target) and "compute" not in node.meta:  # a node of the user's
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.get)
            values[node] = target(*args, **kwargs)

    def _requests(self, graph: fx.Graph) -> Iterator[Request]:
        """The collectives that the graph will start, given what the cache has."""
        kinds: dict[Any, str] = dict.fromkeys(ops.GATHERS, GATHER) | {ops.reduce_scatter: REDUCE}
        kinds |= {} if self.engine.is_deferring else {ops.all_reduce: ALL_REDUCE}
        taken: list[Gather] = []
        for node in ops.find(graph, *kinds, ops.vote, ops.all_to_all):
            if node.target not in kinds:
                yield self.engine.ballot(node.meta["compute"].experts, node.meta["call"].weights)
                continue
            kind, names = kinds[node.target], ops.weights_of(node)
            if kind == GATHER and (cached := self.cache.find(names, but=taken)):
                taken.append(cached)
            elif not (kind == REDUCE and self._adds_up(node)):
                yield self.engine.request(kind, _agreed_as(node), names)

    def _adds_up(self, reduce: fx.Node) -> bool:
        engine = self.engine
        return "unless_accumulating" in reduce.kwargs and engine.is_deferring and engine.may_add_up

    def _fetch(self, compute: ops.Compute, read_later: Collection[str], may_keep: bool) -> Tensors:
        needed = dict.fromkeys((*compute.reads, *read_later))
        self.cache.make_room(needed, 0 if compute.kind == ops.REGION else self._spare)
        by_unit, wholes = self.lean.group(needed), Tensors()
        for name in self.lean.group(compute.reads):
            unit = self.lean.by_name[name]
            gather = self.cache.take(unit.agreed_as, by_unit[name])
            is_kept = may_keep and unit.options.reshard_after_forward is False
            self.cache.held[gather] = Role.KEPT if is_kept else Role.RECENT
            self.in_use.append(gather)
            self.engine.wait_gather(gather)
            wholes.update((weight, gather.wholes[weight]) for weight in by_unit[name])
        return wholes

    def _reduce(self, gradients: Tensors) -> None:
        for unit, names in self.lean.group(gradients).items():
            label = self.lean.by_name[unit].agreed_as
            own = {name: gradients.pop(name) for name in names}
            if self.lean.accumulates and self.engine.may_add_up:
                self.engine.add_up(label, own)
            else:
                self.engine.reduce(label, own)
                self.engine.all_reduce_arrived()


def _agreed_as(node: fx.Node) -> str:
    return node.graph.output_node().meta["plan"].by_name[ops.unit_of(node)].agreed_as
