"""The activations that are alive at a step's peak, and why no pass has done without each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import fx

from shardpass.errors import unit_label
from shardpass.passes import ops
from shardpass.passes.compat import storage_id
from shardpass.passes.estimates.footprint import alive_at_peak, saved_alone, sizes_of
from shardpass.passes.estimates.memory import Memory
from shardpass.passes.ir.aliasing import aliased_input
from shardpass.passes.ir.listing import op_name
from shardpass.passes.ir.modules import units_around
from shardpass.passes.ir.plan import CHEAP, Plan
from shardpass.passes.ir.recording import GraphCall, Recording, Stop
from shardpass.passes.ir.sizes import tensors_of
from shardpass.passes.step import Step
from shardpass.passes.transforms.repeat import can_repeat

from .findings import Held

_AT_WORK = "the running region needs it"
_REST = "graphs' inputs and outputs, eager code, and workspace"


def held_at_peak(step: Step, call: Recording, course: Sequence[Memory]) -> list[Held]:
    """The largest first. Like values of like blocks are one entry."""
    at = max(range(len(course)), key=lambda index: course[index].total)
    nodes = [node for graph in step.graphs for node in graph.nodes]
    done = nodes[: at + 1] if at < len(nodes) else []  # the optimizer comes last
    stops = [ops.stop_of(node) for node in done if ops.is_compute(node)]
    running = stops[-1] if stops and stops[-1].region else None
    sizes = {piece.site: piece.sizes for piece in call.pieces if isinstance(piece, GraphCall)}
    found = Counter[tuple[str, str]]()
    for stop in [*_waiting_for_backward(stops, running), *filter(None, [running])]:
        assert stop.call and stop.program
        numbers, program = sizes.get(stop.call.site, stop.call.sizes), stop.program
        if stop is running:
            alive = alive_at_peak(program, numbers, stop.call.is_backward, stop.number)
        else:
            alive = saved_alone(program)
        found += _by_cause(alive, stop, numbers, step.plan)
    held = [Held(nbytes, *key) for key, nbytes in found.items()]
    alone = step.memory_course(replace(call, conditions=call.conditions.alone))[at].activations
    if (others := course[at].activations - alone) > 0:
        held.append(Held(others, "the step's other calls", "they share one backward with this one"))
    if (rest := alone - found.total()) > 0:
        held.append(Held(rest, "outside the regions", _REST))
    return sorted(held, reverse=True)


def _waiting_for_backward(stops: Sequence[Stop], running: Stop | None) -> list[Stop]:
    """A region of each graph whose forward has ended, and whose backward has not begun."""
    waiting: list[Stop] = []
    for stop in stops:
        if not (stop.call and stop.program and stop.region) or stop.call.is_checkpointed:
            continue
        if not stop.call.is_backward:
            if stop.region is stop.program.forward.regions[-1] and stop is not running:
                waiting.append(stop)
        elif not stop.number:
            undone = [each for each in waiting if each.call and each.call.site is stop.call.site]
            waiting = [each for each in waiting if each not in undone[-1:]]
    return waiting


def _by_cause(
    alive: Iterable[fx.Node], stop: Stop, numbers: tuple[tuple[int, int], ...], plan: Plan
) -> Counter[tuple[str, str]]:
    assert stop.call and stop.program
    saved, sizes = stop.program.graphs.saved, sizes_of(stop.program, numbers)
    found, seen = Counter[tuple[str, str]](), set[int]()
    for node in alive:
        value = saved[node.meta["saved"]] if "saved" in node.meta else node
        maker = value
        while source := aliased_input(maker) or (op_name(maker) == "getitem" and maker.args[0]):
            maker = source
        module = f"{stop.call.site.module}.{maker.meta.get('module', '')}".strip(".")
        name = "a gradient" if "tangent" in node.meta else op_name(maker)
        what = f"{name} in {unit_label(re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', module))}"
        why = _why_saved(maker, module, plan) if value in saved else _AT_WORK
        for tensor in tensors_of(node):
            if storage_id(tensor) not in seen:
                seen.add(storage_id(tensor))
                found[what, why] += sizes.allocated(tensor)
    return found


def _why_saved(maker: fx.Node, module: str, plan: Plan) -> str:
    units = [plan.by_name[name] for name in units_around(module, plan.by_name) if name]
    if not units:
        return "saved, since the root never recomputes"
    if not any(unit.options.recompute for unit in units):
        is_planners = any(unit.decided for unit in units) and units[0].options.recompute is None
        return (
            "saved, since the budget has room" if is_planners else "saved, since recompute is off"
        )
    if not can_repeat(maker):
        return "saved, since its operator cannot run again"
    if any(unit.options.recompute is True for unit in units):
        return "saved, since other code reads or changes it"
    return f'saved, since it is too dear for recompute="{CHEAP}"'
