"""`explain`: turn the record of a call into a report."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from shardpass.capture.breaks import Break
from shardpass.capture.planning import conditions_of
from shardpass.capture.record import CallRecord
from shardpass.execution.model import ShardedModel, state_of
from shardpass.passes.estimates.hardware import MACHINES, Hardware
from shardpass.passes.estimates.memory import peak_of, predict_course
from shardpass.passes.estimates.timeline import simulate
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.sizes import Sizes
from shardpass.passes.transforms.hybrid import replicas_of

from .dry_run import dry_run
from .report import EagerRegion, Report, UnitReport

_UNCAPTURED = "Dynamo did not capture the code that reads these weights"


def explain(
    model: nn.Module, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> Report:
    """Report on the latest call, or on the one that example inputs would make.

    Example inputs are traced on fake tensors, and leave the model as it was. No collective runs,
    so one rank may call this alone.
    """
    state = state_of(model, "explain")
    if args is not None or kwargs is not None:
        return _report_on(state, *dry_run(state, model, args, kwargs), _hardware_of(state))
    record, breaks = state.record or CallRecord(), list(state.compiler.log.breaks.values())
    report = _report_on(state, record, breaks, _hardware_of(state))
    if not (waits := state.engine.waits.seconds()):
        return report
    measured = _waits_by_unit(record.plan or state.plan, waits)
    units = [replace(unit, measured_wait=measured[unit.name]) for unit in report.units]
    return replace(report, units=units)


def _report_on(
    state: ShardedModel, record: CallRecord, breaks: Sequence[Break], hardware: Hardware
) -> Report:
    forwards = [program.forward for program in record.programs]
    backwards = [ran or program.likely_backward() for program, ran in record.programs.items()]
    kept = {unit for program in record.programs for unit in program.kept}
    plan, conditions = record.plan or state.plan, record.conditions or conditions_of(state)
    runs = [
        program.run(Sizes(program.trace.halves.forward, numbers), record.programs.get(program))
        for program, numbers in record.runs
    ]
    course = predict_course(plan, runs, conditions, eager=plan.group(record.eager_reads))
    timeline = simulate(plan, runs, conditions, hardware)
    waits = _waits_by_unit(plan, timeline.waits)
    return Report(
        plan.world_size,
        [
            _unit_report(u, u.travels_as in kept, u.travels_as in plan.carried, waits[u.name])
            for u in plan.units
        ],
        [graph.module for graph in (*forwards, *reversed(backwards)) if graph],
        list(_eager_regions(state, record, breaks)),
        peak_of(course),
        state.settings.memory_budget,
        is_fully_captured=len(record.runs) == 1 and not record.eager_reads and not breaks,
        replicas=replicas_of(plan),
        memory_course=course,
        timeline=timeline,
        rates=hardware.origin,
        is_complete=bool(runs) and not record.eager_reads and not record.has_stopped,
    )


def _waits_by_unit(plan: Plan, waits: Mapping[str, float]) -> dict[str, float]:
    """The runtime times the parts of a unit together, and a bucket as one."""
    totals = {unit.name: 0.0 for unit in plan.units}
    for unit in plan.units:
        totals[unit.name if unit.part_of is None else unit.part_of] += waits.get(unit.name, 0.0)
        if unit.bucket:
            totals[unit.name] += waits.get(unit.bucket, 0.0) / len(plan.buckets[unit.bucket])
    return totals


def _hardware_of(state: ShardedModel) -> Hardware:
    """Only a budget has the rates measured, since that takes a collective."""
    device = state.engine.group.link.pool.device
    if state.planner.hardware == Hardware() and device.type == "cuda":
        for name, machine in MACHINES.items():
            if name in torch.cuda.get_device_name(device):
                return machine.hardware(state.plan.world_size, replicas_of(state.plan))
    return state.planner.hardware


def _unit_report(unit: Unit, is_kept: bool, is_carried: bool, wait: float) -> UnitReport:
    options = {field.name: getattr(unit.options, field.name) for field in fields(unit.options)}
    defaults = {
        "reshard_after_forward": (
            not is_kept,
            "backward needs it first" if is_kept else "the default, which favours memory",
        ),
        "prefetch": (unit.prefetch, "the default"),
        "recompute": (False, "neither asked for nor needed"),
    }
    reasons = {option: unit.decided.get(option, "set by the user") for option in defaults}
    for option, default in defaults.items():
        if options[option] is None:
            options[option], reasons[option] = default
    return UnitReport(
        unit.name,
        unit.params,
        options,
        unit.nbytes,
        unit.reason,
        reasons,
        is_carried,
        wait,
        part_of=unit.part_of,
        bucket=unit.bucket,
    )


def _eager_regions(
    state: ShardedModel, record: CallRecord, breaks: Iterable[Break]
) -> Iterator[EagerRegion]:
    modules = dict(state.root.named_modules())
    by_class: dict[type, str] = {}
    for name, module in modules.items():
        by_class.setdefault(type(module), name)
    for found in breaks:
        owner = next((name for cls, name in by_class.items() if _defines(cls, found)), "")
        yield EagerRegion(owner, f"{found.file}:{found.line}: {found.reason}")
    seen = set()
    for weight, reason in record.eager_reads.items():
        unit = state.plan.owner[weight].name
        if (unit, reason) not in seen:
            seen.add((unit, reason))
            holder = weight.rpartition(".")[0]
            place = _place_of(modules.get(holder, state.root))
            yield EagerRegion(holder, f"{place}: {reason or _UNCAPTURED}")


def _functions(cls: type) -> Iterator[Any]:
    for base in cls.__mro__:
        if base is not nn.Module:
            yield from (inspect.unwrap(f) for f in vars(base).values() if inspect.isfunction(f))


def _defines(cls: type, found: Break) -> bool:
    codes = (f.__code__ for f in _functions(cls) if hasattr(f, "__code__"))
    return any(
        code.co_filename == found.file and any(line == found.line for *_, line in code.co_lines())
        for code in codes
    )


def _place_of(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(module).__name__
