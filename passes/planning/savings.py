"""The ways to trade time for memory, in the order in which a tight budget takes them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from shardpass.passes.compat import storage_id
from shardpass.passes.estimates.cost import operator_seconds
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.modules import is_within, units_around
from shardpass.passes.ir.plan import CHEAP, Plan, Recompute
from shardpass.passes.ir.recording import GraphCall, Recording
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.pipeline import recompute_options
from shardpass.passes.transforms.attention import largest_square
from shardpass.passes.transforms.recompute import Repeatable

# Below this share of the budget, an output is not worth deferring, nor a mask worth tiles.
DEFERRED_SHARE = 32
_REASON = "the fastest way to fit the budget"


class Saving(NamedTuple):
    """An option of a unit, or with `None` a field of the plan."""

    unit: str | None
    option: str
    value: Any


def all_savings(plan: Plan, budget: int) -> list[Saving]:
    units = _may_recompute(plan)
    return _ordered(plan, budget, [Saving(unit, "recompute", True) for unit in units])


def in_line(recording: Recording, plan: Plan, hardware: Hardware, budget: int) -> list[Saving]:
    """Those that would save memory, with the least time for each byte first."""
    cheap, full = (_gains_by_unit(recording, plan, hardware, level) for level in (CHEAP, True))
    rates = {}
    for unit, (seconds, saved) in cheap.items():
        if 0 < saved < full[unit][1] or (saved and seconds < full[unit][0]):
            rates[Saving(unit, "recompute", CHEAP)] = seconds / saved
    for unit, (seconds, saved) in full.items():
        first = rates.get(Saving(unit, "recompute", CHEAP))
        spent, gained = (0.0, 0) if first is None else cheap[unit]
        if saved > gained:
            rate = (seconds - spent) / (saved - gained)
            rates[Saving(unit, "recompute", True)] = max(rate, first or 0.0)
    # Among equals the earliest goes first: the last one is needed again at once, and saves nothing.
    recomputes = sorted(rates, key=lambda each: float(f"{rates[each]:.0e}"))
    calls = (piece for piece in recording.pieces if isinstance(piece, GraphCall))
    graphs = {(call.site.captured.graphs.forward, call.sizes) for call in calls}
    squares = (largest_square(graph, Sizes(graph, dict(sizes))) for graph, sizes in graphs)
    savings = _ordered(plan, budget, recomputes, max(squares, default=0))
    return savings if recording.conditions.device_type == "cpu" else savings + offloads(plan)


def offloads(plan: Plan) -> list[Saving]:
    """The last resort, since pinned memory is scarce too. The earliest units wait longest."""
    return [Saving(unit.name, "offload_activations", True) for unit in plan.units if unit.name]


def with_savings(plan: Plan, savings: Iterable[Saving]) -> Plan:
    chosen: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for unit_name, option, value in savings:
        chosen[unit_name][option] = value
    units = list(plan.units)
    for at, unit in enumerate(plan.units):
        for option, value in chosen[unit.name].items():
            units[at] = units[at].decide(option, value, _REASON)
    return replace(plan, units=tuple(units), **chosen[None])


def _ordered(plan: Plan, budget: int, recomputes: list[Saving], square: int = 0) -> list[Saving]:
    """A chunked loss costs next to no time, and tiles help only where units recompute."""
    chunked = Saving(None, "chunks_loss", True)
    deferred = Saving(None, "defers_above", budget // DEFERRED_SHARE)
    # Deferring costs nothing unless the output is read, but it comes as a tensor subclass.
    at = next((at for at, each in enumerate(recomputes) if each.value is True), len(recomputes))
    recomputing = {each.unit for each in recomputes}
    recomputing.update(unit.name for unit in plan.units if unit.options.recompute)
    tiled = [Saving(unit.name, "in_tiles", True) for unit in plan.units if unit.name in recomputing]
    early, late = [Saving(None, "remakes_scores", True)], [Saving(None, "tiles_attention", True)]
    # Tiles slow down every layer's attention, and save only one layer's `square`.
    if square > budget // DEFERRED_SHARE:
        early.append(late.pop())
    return [chunked, *recomputes[:at], *early, deferred, *recomputes[at:], *late, *tiled]


def _may_recompute(plan: Plan) -> list[str]:
    declined = [unit.name for unit in plan.units if unit.name and unit.options.recompute is False]
    return [
        unit.name
        for unit in plan.units
        if unit.name
        and unit.options.recompute is None
        and not any(is_within(unit.name, outer) for outer in declined)
    ]


def _gains_by_unit(
    recording: Recording, plan: Plan, hardware: Hardware, level: Recompute
) -> dict[str, tuple[float, int]]:
    open_units = set(_may_recompute(plan))
    recomputing = with_savings(plan, (Saving(unit, "recompute", level) for unit in open_units))
    seconds, saved, known = defaultdict[str, float](float), Counter[str](), {}
    for call in recording.pieces:
        if isinstance(call, GraphCall) and not call.is_checkpointed:
            options = recompute_options(call.site, recomputing)
            key = call.site.captured, call.sizes, *options.items()
            if key not in known:
                known[key] = _gains(call, options, hardware)
            for inner, (time, nbytes) in known[key].items():
                module = f"{call.site.module}.{inner}".strip(".")
                for unit in units_around(module, open_units)[:1]:
                    seconds[unit] += time
                    saved[unit] += nbytes
    return defaultdict(lambda: (0.0, 0), {unit: (seconds[unit], saved[unit]) for unit in seconds})


def _gains(
    call: GraphCall, options: dict[str, Recompute], hardware: Hardware
) -> dict[str, tuple[float, int]]:
    """For each unit in a trace: the seconds that its recompute takes, and the bytes saved."""
    graphs = call.site.captured.graphs
    repeatable, sizes = Repeatable(graphs, options), Sizes(graphs.forward, dict(call.sizes))
    units = {n: found.unit for n in graphs.forward.nodes if (found := repeatable.call_of(n))}
    seconds, saved = defaultdict[str, float](float), Counter[str]()
    for node, unit in units.items():
        seconds[unit] += operator_seconds(node, sizes, hardware)
    dropped = {
        storage_id(t): (units[n], t) for n in graphs.saved if n in units for t in tensors_of(n)
    }
    for unit, tensor in dropped.values():
        saved[unit] += sizes.allocated(tensor)
    # What the unit itself makes, and only its recompute needs, is saved in their place.
    counted = {storage_id(tensor) for node in graphs.saved for tensor in tensors_of(node)}
    for node, unit in units.items():
        for source in (each for each in node.all_input_nodes if repeatable.is_kept(each)):
            for tensor in (t for t in tensors_of(source) if storage_id(t) not in counted):
                counted.add(storage_id(tensor))
                saved[unit] -= sizes.allocated(tensor)
    return {unit: (seconds[unit], saved[unit]) for unit in seconds}
