"""A step: the forward and the backward step graph, built from what a call did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mode

from torch import fx

from .ir import ops
from .ir.modules import units_around
from .ir.plan import Context, Plan
from .ir.recording import Collect, EagerRead, GraphCall, Piece, Recording
from .pipeline import STEP_PASSES, bind, name_of
from .transforms.gather import choose_kept

#: Runs the passes on a step graph that has only its compute nodes.
Schedule = Callable[[fx.Graph, Context], None]


@dataclass(eq=False)
class Step:
    plan: Plan
    kept: frozenset[str]
    forward: fx.Graph
    backward: fx.Graph | None
    #: The pieces of backward. Each compute node has its piece's index in `meta["piece"]`.
    backward_pieces: Sequence[Piece]

    @property
    def graphs(self) -> list[fx.Graph]:
        return [graph for graph in (self.forward, self.backward) if graph]


def draft(graph: fx.Graph, context: Context) -> None:
    """Schedule a graph that is only measured and never run, and so needs no verifier."""
    for run, _ in STEP_PASSES:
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
    for graph, phase in zip(graphs, ("forward", "backward"), strict=False):
        schedule(graph, Context(plan, phase, kept))
    return Step(plan, kept, graphs[0], graphs[1] if backward else None, backward)


def compute_of(piece: EagerRead | Collect) -> ops.Compute:
    if isinstance(piece, Collect):
        return ops.Compute(ops.COLLECT, gradients=piece.weights)
    return ops.Compute(ops.EAGER, reads=piece.weights)


def _then(piece: Piece) -> str:
    return piece.then if isinstance(piece, GraphCall) else getattr(piece, "reason", "")


def _graph(pieces: Sequence[Piece], plan: Plan, reasons: Sequence[str]) -> fx.Graph:
    """`reasons` says why Python runs before each piece, and after the last; empty if it doesn't."""
    graph = fx.Graph()

    def label(node: fx.Node, compute: ops.Compute, index: int, unit: str) -> None:
        node.meta.update(compute=compute, piece=index, unit=unit)

    for index, piece in enumerate([*pieces, None]):
        # Eager code that reads weights lasts until the next piece, and so is its own gap.
        if reasons and not (index and isinstance(pieces[index - 1], EagerRead)):
            node = graph.call_function(
                ops.eager, (reasons[index] or "autograd, between the graphs",)
            )
            label(node, ops.Compute(ops.BETWEEN), index, "")
        if isinstance(piece, GraphCall):
            bound = bind(piece, plan)
            if bound.vote:
                unit = bound.vote.experts
                label(node := ops.insert(graph, ops.vote, unit, unit), bound.vote, index, unit)
                node.meta["call"] = piece
            for number, (region, compute, _) in enumerate(bound.regions):
                named = [*(piece.site.names[at] for at in region.gradients), *compute.reads]
                homes = [plan.home[name].name for name in named]
                unit = mode(homes or [*units_around(piece.site.module, plan.by_name), ""])
                if region.exchange:
                    unit = compute.experts
                    node = ops.insert(
                        graph, ops.all_to_all, unit, unit, name_of(region.exchange.target)
                    )
                else:
                    node = graph.create_node(
                        "call_module", "region", name=ops.node_name("run", unit)
                    )
                label(node, compute, index, unit)
                node.meta.update(call=piece, program=bound.program, number=number, region=region)
        elif piece is not None:
            unit = plan.home[piece.weights[0]].agreed_as
            if isinstance(piece, Collect):
                node = ops.insert(graph, ops.sum_gradients, unit, unit)
            else:
                node = ops.insert(graph, ops.eager, unit, piece.reason)
            label(node, compute_of(piece), index, unit)
    graph.output(None).meta.update(plan=plan, order=ops.compute_nodes(graph))
    return graph


def undone_pieces(forward: Sequence[Piece], backward: Sequence[Piece]) -> list[int]:
    """For each piece of backward, the index of forward's piece that it has come back to."""
    found, latest = [], len(forward) - 1
    for piece in backward:
        weights = set(piece.weights)
        if not isinstance(piece, Collect):
            earlier = range(latest, -1, -1)
            latest = next(
                (i for i in earlier if not weights.isdisjoint(forward[i].weights)), latest
            )
        found.append(latest)
    return found


def likely_backward(recording: Recording, plan: Plan) -> tuple[Piece, ...]:
    """The backward to expect before one has run: forward in reverse."""
    return tuple(_reversed(recording, plan))


def _reversed(recording: Recording, plan: Plan) -> Iterator[Piece]:
    trainable = recording.conditions.trainable
    pieces = [
        piece
        for piece in recording.pieces
        if (
            piece.site.captured.halves.backward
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
            yield from [piece] * piece.is_checkpointed
            names = frozenset(name for unit in shared & units.keys() for name in units[unit])
            absent = piece.site.captured.likely_absent
            yield replace(piece, is_backward=True, absent=absent, shared=names)
        else:
            yield piece
        uses.subtract(units.keys())
        for unit in units:
            if unit in shared and not uses[unit]:
                yield Collect(unit, tuple(n for n in plan.by_name[unit].params if n in trainable))
