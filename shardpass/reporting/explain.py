"""`explain`: turn the record of a call into a report."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from shardpass.capture.breaks import Break
from shardpass.capture.compiler import Compiler
from shardpass.execution.experts import gathered_experts, require_tokens_travel
from shardpass.execution.model import ShardedModel, state_of
from shardpass.execution.runner import UNCAPTURED, Runner
from shardpass.passes.estimates.cost import model_flops
from shardpass.passes.estimates.memory import peak_of
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.recording import GraphCall, Recording
from shardpass.passes.step import Step, build_step
from shardpass.runtime.shards import split_name

from .dry_run import dry_run
from .findings import EagerRegion, UnitReport
from .peak import held_at_peak
from .positions import sharing_in
from .report import Report
from .savings import savings_in


def explain(
    model: nn.Module, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> Report:
    """Report on the latest call, or on the one that example inputs would make.

    Example inputs are traced on fake tensors, and leave the model as it was. No collective runs,
    so one rank may call this alone.
    """
    state = state_of(model, "explain")
    if args is not None or kwargs is not None:
        runner, compiler, found = dry_run(state, model, args, kwargs)
        if runner.planner.latest:
            require_tokens_travel(compiler, state.plan, runner.planner.latest)
        return _report_on(state, runner, compiler, found, {})
    breaks = list(state.compiler.log.breaks.values())
    report = _report_on(state, state.runner, state.compiler, breaks, state.engine.waits.seconds())
    return replace(report, ran_as_planned=state.runner.planner.was_planned or not report.graphs)


def _report_on(
    state: ShardedModel,
    runner: Runner,
    compiler: Compiler,
    breaks: Sequence[Break],
    measured: Mapping[str, float],
) -> Report:
    planner, hardware = runner.planner, runner.planner.hardware
    call = planner.latest or Recording(runner.conditions())
    step = planner.step_for(call) if call.pieces else build_step(call, (), state.plan)
    plan, course, timeline = step.plan, step.memory_course(call), step.timeline(call, hardware)
    waits, timed = _waits_by_unit(plan, timeline.waits), _waits_by_unit(plan, measured)
    units = [
        _unit_report(unit, step, waits[unit.name], timed[unit.name] if measured else None)
        for unit in plan.units
    ]
    ranks = state.settings.context_parallel
    return Report(
        plan.world_size,
        units,
        [graph.owning_module for graph in step.graphs if graph.owning_module is not None],
        list(_eager_regions(state, call, breaks)),
        peak_of(course),
        state.settings.memory_budget,
        is_fully_captured=call.is_one_graph,
        is_complete=bool(call.pieces) and not call.eager_reads and not call.has_stopped,
        counts_eager_memory=call.is_one_graph or call.outside.has_eager,
        replicas=plan.replicas,
        memory_course=course,
        timeline=timeline,
        model_flops=_model_flops(call),
        savings=[*savings_in(step, call), *(sharing_in(step, call, ranks) if ranks > 1 else ())],
        at_peak=held_at_peak(step, call, course),
        rates=hardware.origin,
        experts=_experts(call, gathered_experts(compiler, state.plan, call)),
    )


def _experts(call: Recording, gathered: Mapping[str, str]) -> dict[str, str]:
    read = (split_name(name) for piece in call.pieces for name in piece.weights)
    return {module: f"gathered, since {reason}" for module, reason in gathered.items()} | {
        name.rpartition(".")[0]: f"divided among {parts} ranks, and tokens travel"
        for name, parts in read
        if parts > 1
    }


def _model_flops(call: Recording) -> int:
    graphs = Counter((p.site.captured, p.sizes) for p in call.pieces if isinstance(p, GraphCall))
    return sum(count * model_flops(each.graphs, sizes) for (each, sizes), count in graphs.items())


def _waits_by_unit(plan: Plan, waits: Mapping[str, float]) -> dict[str, float]:
    """The runtime times the parts of a unit together, and a bucket as one."""
    totals = {unit.name: 0.0 for unit in plan.units}
    for unit in plan.units:
        totals[unit.agreed_as] += waits.get(unit.name, 0.0)
        if experts := plan.expert_units.get(unit.name):
            totals[unit.agreed_as] += waits.get(experts.name, 0.0)
        if unit.bucket:
            totals[unit.name] += waits.get(unit.bucket, 0.0) / len(plan.buckets[unit.bucket])
    return totals


def _unit_report(unit: Unit, step: Step, wait: float, measured: float | None) -> UnitReport:
    is_kept = unit.travels_as in step.kept
    options = dict(vars(unit.options))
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
        unit.travels_as in step.plan.carried,
        wait,
        measured,
        part_of=unit.part_of,
        bucket=unit.bucket,
        shard_dims={weight.name: weight.dim for weight in unit.weights if weight.dim},
    )


def _eager_regions(
    state: ShardedModel, call: Recording, breaks: Iterable[Break]
) -> Iterator[EagerRegion]:
    modules = dict(state.root.named_modules())
    by_class: dict[type, str] = {}
    for name, module in modules.items():
        by_class.setdefault(type(module), name)
    for found in breaks:
        owner = next((name for cls, name in by_class.items() if _defines(cls, found)), "")
        yield EagerRegion(owner, f"{found.file}:{found.line}: {found.reason}")
    seen = set()
    for weight, reason in call.eager_reads.items():
        unit = state.plan.owner[weight].name
        if (unit, reason) not in seen:
            seen.add((unit, reason))
            holder = weight.rpartition(".")[0]
            place = _place_of(modules.get(holder, state.root))
            yield EagerRegion(holder, f"{place}: {reason or UNCAPTURED}")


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
