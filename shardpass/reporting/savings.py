"""In words: what a step keeps, makes again and runs in tiles, read from its graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import fx

from shardpass.errors import unit_label
from shardpass.passes import ops
from shardpass.passes.estimates.footprint import footprint_of
from shardpass.passes.estimates.memory import format_bytes
from shardpass.passes.ir.aliasing import aliased_input, memory_roots
from shardpass.passes.ir.listing import counted, op_name
from shardpass.passes.ir.recording import GraphCall, Recording
from shardpass.passes.ir.region import Program
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.pipeline import bind
from shardpass.passes.step import Step

_OPERATORS_SHOWN = 6


def savings_in(step: Step, recording: Recording) -> Iterator[str]:
    """Lines for each run of graphs that the passes treated alike, if they changed anything."""
    alike: dict[Program, list[GraphCall]] = {}
    for call in recording.pieces:
        if isinstance(call, GraphCall):
            alike.setdefault(bind(call, step.plan).program, []).append(call)
    for program, calls in alike.items():
        if lines := list(_changes(program, calls[0])):
            first, last = (unit_label(call.site.module) for call in (calls[0], calls[-1]))
            subject = first if len(calls) == 1 else f"{first} to {last}"
            yield f"{subject}, {_reason(step)}:"
            yield from (f"  {line}" for line in lines)
    if moved := [str(node.args[0]) for node in ops.find(step.forward, ops.to_host)]:
        yield f"{moved[0]} to {moved[-1]}, to fit the budget:"
        yield "  what is kept waits in pinned host memory, and comes back one graph ahead"
    if recording.outside.for_the_loss:
        yield "the logits are lazy, so that a loss outside the model runs in tiles of rows"
    if made_by := recording.outside.logits_made_by:
        yield f"lazy logits were made by {made_by[0]}, on top of the budget"


def _reason(step: Step) -> str:
    asked = any(u.options.recompute and "recompute" not in u.decided for u in step.plan.units)
    is_budgeted = any(unit.decided for unit in step.plan.units)
    reasons = {"as recompute asks": asked, "to fit the budget": is_budgeted}
    return " or ".join(reason for reason, holds in reasons.items() if holds)


def _changes(program: Program, call: GraphCall) -> Iterator[str]:
    forward, backward = program.graphs.forward, program.graphs.backward
    undoing = list(backward.nodes) if backward else []
    nodes = [each for node in undoing for each in (node, *node.meta.get("inner", ()))]
    if repeated := [n for n in nodes if n.meta.get("is_repeated") and not aliased_input(n)]:
        roots = memory_roots(forward)
        kept = {roots[node]: None for node in program.graphs.saved if tensors_of(node)}
        size = format_bytes(footprint_of(program, call.sizes).saved)
        made = [_maker(node) for node in kept if node.op == "call_function"]
        yield f"keeps its inputs{f' and {size} from {_counted(made)}' if made else ''}"
        yield f"recomputes {_counted(map(_maker, repeated))}"
    for phase, in_phase in (("forward", list(forward.nodes)), ("backward", undoing)):
        for node in in_phase:
            if "tiles" in node.meta:
                work = _counted(n for n in node.meta["inner"] if not aliased_input(n))
                length = Sizes(forward, dict(call.sizes)).of(node.meta["length"])
                yield f"{phase} runs in {node.meta['tiles'].count(length)} tiles of rows: {work}"
                if "only" in node.kwargs:
                    yield "those leave out the rows whose label is ignored"
            elif "is_deferred" in node.meta:
                yield "makes a wide output only when it is read"


def _maker(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if op_name(node) == "getitem" else node


def _counted(nodes: Iterable[fx.Node]) -> str:
    return counted(nodes, _OPERATORS_SHOWN)
