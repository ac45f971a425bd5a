"""The compiler, from one screen: the passes in order, and what holds after each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import fx

from . import verify
from .ir.plan import Context, Plan
from .transforms.gather import insert_frees, insert_gathers, weights_read
from .transforms.reduce import insert_reduces
from .transforms.schedule import delay_reduce_waits, prefetch_gathers

Observer = Callable[[str, fx.Graph], None]


class Pass(NamedTuple):
    run: Callable[[fx.Graph, Context], None]
    #: Rules that hold once this pass has run. They are checked after it and all later passes.
    provides: tuple[verify.Rule, ...] = ()


PIPELINE = [
    Pass(
        insert_gathers,
        (
            verify.weights_come_from_gathers,
            verify.collectives_carry_their_own_weights,
            verify.handles_are_waited_on,
        ),
    ),
    Pass(insert_frees, (verify.uses_lie_between_wait_and_free,)),
    Pass(insert_reduces, (verify.gradients_are_reduced_once,)),
    Pass(prefetch_gathers, (verify.collectives_in_flight_are_bounded,)),
    Pass(delay_reduce_waits),
]


def run_passes(graph: fx.Graph, context: Context, observe: Observer | None = None) -> None:
    """Rewrite a bound graph in place. `observe` sees it before the passes and after each."""
    rules: list[verify.Rule] = [verify.values_precede_uses]
    if observe:
        observe("captured", graph)
    for run, provides in PIPELINE:
        run(graph, context)
        if observe:
            observe(run.__name__, graph)
        rules += provides
        verify.verify(graph, context, rules, after=run.__name__)


def draft_passes(graph: fx.Graph, context: Context) -> None:
    """Rewrite a graph that is only measured and never run, and so needs no verifier."""
    for run, _ in PIPELINE:
        run(graph, context)


def bind(graph: fx.Graph, names: Mapping[int, str], is_backward: bool = False) -> fx.Graph:
    """A copy of a captured graph that takes a runtime, with weights named by input position.

    One capture serves all like blocks, so only the call tells which weights it has.
    """
    bound = fx.Graph()
    bound.placeholder("runtime")
    output = bound.output(bound.graph_copy(graph, {}))
    for node in bound.find_nodes(op="placeholder"):
        if "weight" in node.meta:
            node.meta["weight"] = names[node.meta["input"]]
    if is_backward:
        output.meta["weights"] = dict(names)
    return bound


def names_read(graph: fx.Graph | None, names: Mapping[int, str]) -> list[str]:
    """The weights that a captured graph would read once bound, in the order of their first use."""
    return [names[node.meta["input"]] for node in weights_read(graph).values()] if graph else []


def choose_kept(in_forward: list[str], in_backward: list[str], plan: Plan) -> frozenset[str]:
    """The units that stay gathered between two graphs that read these weights."""
    order, read_again = list(plan.group(in_forward)), list(plan.group(in_backward))
    options = {unit: plan.by_name[unit].options.reshard_after_forward for unit in read_again}
    kept = {unit for unit, reshard in options.items() if reshard is False}
    # A graph that spans the model ends with the unit that backward needs first: freeing that one
    # would not lower the peak. A single block's graph cannot know that it is the last.
    spans_model = len(order) > max(2, len(plan.units) // 2)
    if spans_model and read_again and options[read_again[0]] is None:
        kept.add(read_again[0])
    return frozenset(kept)
