"""A step: the forward and the backward step graph, built from what a call did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import mode

from torch import fx

from shardpass.runtime.executor import Executable

from . import ops
from .estimates.hardware import Hardware
from .estimates.memory import Ledger, Memory, peak_of
from .estimates.timeline import Clock, Timeline
from .ir.modules import units_around
from .ir.plan import Context, Plan
from .ir.recording import (
    BETWEEN,
    COLLECT,
    EAGER,
    Compute,
    EagerRead,
    GraphCall,
    Piece,
    Recording,
    Stop,
    SummedGradients,
    undone_pieces,
)
from .pipeline import bind, name_of, step_passes
from .transforms.gather import choose_kept

#: Runs the passes on a step graph that has only its compute nodes.
Schedule = Callable[[fx.Graph, Context], None]


@dataclass(eq=False)
class Step:
    plan: Plan
    kept: frozenset[str]
    forward: fx.Graph
    backward: fx.Graph | None
    #: The pieces of backward, which its compute nodes know by their index.
    backward_pieces: Sequence[Piece]

    @property
    def graphs(self) -> list[fx.Graph]:
        return [graph for graph in (self.forward, self.backward) if graph]

    @cached_property
    def executables(self) -> list[Executable]:
        return [executable(graph, is_planned=True) for graph in self.graphs]

    def memory_course(self, recording: Recording) -> list[Memory]:
        """The most that is held during each node of the graphs, and last in the optimizer."""
        stops = list(map(ops.stop_of, ops.compute_nodes(self.forward)))
        ledger = Ledger(self.plan, recording, self.backward_pieces, stops)
        for graph in self.graphs:
            ledger.is_backward = graph is self.backward
            for node in graph.nodes:
                ops.kind_of(node).memory(node, ledger)
                ledger.tick()
            if graph is self.forward:
                ledger.end_forward()
        return ledger.close()

    def peak(self, recording: Recording) -> Memory:
        return peak_of(self.memory_course(recording))

    def timeline(self, recording: Recording, hardware: Hardware) -> Timeline:
        clock = Clock(self.plan, recording, hardware)
        for graph, clock.phase in zip(self.graphs, ("forward", "backward"), strict=False):
            for node in graph.nodes:
                ops.kind_of(node).time(node, clock)
                clock.tick()
        if self.backward:
            clock.optimize()
        clock.tick()
        return clock.timeline


def draft(graph: fx.Graph, context: Context) -> None:
    """Schedule a graph that is only measured and never run, and so needs no verifier."""
    for run, _ in step_passes(context.plan):
        run(graph, context)


def build_step(
    recording: Recording, backward: Sequence[Piece], plan: Plan, schedule: Schedule = draft
) -> Step:
    pieces = recording.pieces
    reasons = [recording.opening, *(_then(piece) for piece in pieces)]
    is_bare = recording.is_one_graph
    graphs = [_graph(pieces, plan, [] if is_bare else reasons)]
    if backward:
        undone = undone_pieces(pieces, backward)
        reasons = [reasons[at + 1] and f"backward of {reasons[at + 1]}" for at in undone] + [""]
        graphs.append(_graph(backward, plan, [] if is_bare and len(backward) == 1 else reasons))
    reads = [[n for node in ops.compute_nodes(g) for n in ops.weights_of(node)] for g in graphs]
    kept = choose_kept(reads[0], reads[1] if backward else (), plan)
    schedule(graphs[0], Context(plan, "forward", kept))
    if backward:
        starts = map(ops.start_of, ops.find(graphs[0], ops.keep))
        kept_as = {ops.unit_of(start): start.kwargs for start in starts}
        schedule(graphs[1], Context(plan, "backward", kept, kept_as=kept_as))
    return Step(plan, kept, graphs[0], graphs[1] if backward else None, backward)


def piece_graph(piece: Piece, regions_of: Plan, context: Context, schedule: Schedule) -> Executable:
    """The fallback: a graph for one piece alone. `regions_of` is the plan that cut its trace."""
    graph = _graph([piece], regions_of, [])
    ops.notes_of(graph).plan = context.plan
    schedule(graph, context)
    return executable(graph, is_planned=False)


def executable(graph: fx.Graph, is_planned: bool) -> Executable:
    nodes = list(graph.nodes)
    computes = [at for at, node in enumerate(nodes) if ops.is_compute(node)]
    end = len(nodes)
    if not is_planned:  # the wait for its last reduce may overlap with the next piece
        busy = [at for at, node in enumerate(nodes) if node.target in ops.RELEASES]
        waits = (at for at, node in enumerate(nodes) if node.target is ops.wait)
        end = next((at for at in waits if at > max([*busy, *computes])), end)
    pauses = dict(pairwise([*computes, end]))
    stops = [at for at in computes if not ops.stop_of(nodes[at]).is_between]
    return Executable(
        [(ops.kind_of(node), node) for node in nodes],
        stops,
        [ops.stop_of(nodes[at]).compute for at in stops],
        [pauses[at] for at in stops],
    )


def computes_of(piece: Piece, plan: Plan) -> list[Compute]:
    if isinstance(piece, GraphCall):
        return bind(piece, plan).computes
    if isinstance(piece, SummedGradients):
        return [Compute(COLLECT, gradients=piece.weights)]
    return [Compute(EAGER, reads=piece.weights)]


def _then(piece: Piece) -> str:
    return piece.then if isinstance(piece, GraphCall) else getattr(piece, "reason", "")


def _graph(pieces: Sequence[Piece], plan: Plan, reasons: Sequence[str]) -> fx.Graph:
    """`reasons` says why Python runs before each piece, and after the last; empty if it doesn't."""
    graph = fx.Graph()

    for index, piece in enumerate([*pieces, None]):
        # Eager code that reads weights lasts until the next piece, and so is its own gap.
        if reasons and not (index and isinstance(pieces[index - 1], EagerRead)):
            reason = reasons[index] or "autograd, between the graphs"
            graph.call_function(ops.eager, (reason,)).meta["stop"] = Stop(
                Compute(BETWEEN), index, ""
            )
        if isinstance(piece, GraphCall):
            _add_regions(graph, piece, index, plan)
        elif piece is not None:
            unit = plan.home[piece.weights[0]].agreed_as
            if isinstance(piece, SummedGradients):
                node = ops.insert(graph, ops.sum_gradients, unit, unit)
            else:
                node = ops.insert(graph, ops.eager, unit, piece.reason)
            node.meta["stop"] = Stop(computes_of(piece, plan)[0], index, unit)
    graph.output(None).meta["notes"] = ops.GraphNotes(plan, ops.compute_nodes(graph))
    return graph


def _add_regions(graph: fx.Graph, call: GraphCall, index: int, plan: Plan) -> None:
    bound = bind(call, plan)
    if bound.vote:
        unit = bound.vote.experts
        ops.insert(graph, ops.vote, unit, unit).meta["stop"] = Stop(bound.vote, index, unit, call)
    for number, (region, compute) in enumerate(bound.regions):
        if compute.table:
            unit = plan.home[compute.table].name
            kind = ops.send_rows if call.is_backward else ops.fetch_rows
            node = ops.insert(graph, kind, unit, unit, compute.table)
        elif region.exchange:
            unit = compute.experts
            node = ops.insert(graph, ops.all_to_all, unit, unit, name_of(region.exchange.target))
        else:
            named = [*(call.site.names[at] for at in region.gradients), *compute.reads]
            homes = [plan.home[name].name for name in named]
            unit = mode(homes or [*units_around(call.site.module, plan.by_name), ""])
            node = graph.create_node("call_module", "region", name=ops.node_name("run", unit))
        node.meta["stop"] = Stop(compute, index, unit, call, bound.program, number, region)


def likely_backward(recording: Recording, plan: Plan) -> tuple[Piece, ...]:
    """The backward to expect before one has run: forward in reverse."""
    return tuple(_reversed(recording, plan))


def _reversed(recording: Recording, plan: Plan) -> Iterator[Piece]:
    trainable = recording.conditions.trainable
    pieces = [
        piece
        for piece in recording.pieces
        if (
            piece.site.captured.graphs.backward
            if isinstance(piece, GraphCall)
            else recording.is_training
        )
    ]
    trained = [plan.group(trainable.intersection(piece.weights)) for piece in pieces]
    uses = Counter(unit for units in trained for unit in units)
    eager = {
        u for p, us in zip(pieces, trained, strict=True) if isinstance(p, EagerRead) for u in us
    }
    shared = {unit for unit, count in uses.items() if count > 1} | eager
    for piece, units in zip(reversed(pieces), reversed(trained), strict=True):
        if isinstance(piece, GraphCall):
            if piece.is_checkpointed:
                yield piece
            names = frozenset(name for unit in shared & units.keys() for name in units[unit])
            absent = piece.site.captured.likely_absent
            yield replace(piece, is_backward=True, absent=absent, shared=names)
        else:
            yield piece
        uses.subtract(units.keys())
        for unit in units:
            if unit in shared and not uses[unit]:
                yield SummedGradients(
                    unit, tuple(n for n in plan.by_name[unit].params if n in trainable)
                )
