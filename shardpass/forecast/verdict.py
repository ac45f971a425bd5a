"""Whether a job fits, in words and as data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardpass.checkpoint.names import listed
from shardpass.errors import unit_label
from shardpass.passes import ops
from shardpass.passes.estimates.memory import format_bytes
from shardpass.passes.planning.budget import RESERVE, BudgetTooSmall, required
from shardpass.reporting.report import Report
from shardpass.reporting.summary import format_seconds, section, sections

from .advice import Advice, advise
from .job import Job


@dataclass(frozen=True)
class Forecast:
    report: Report
    #: `None` if there is no limit, or if only a part of the step could be traced.
    fits: bool | None
    advice: list[Advice]
    #: For each device. Without sequences it counts samples.
    tokens_per_second: float | None = None
    #: Model FLOPs utilization, if the device's peak is known.
    mfu: float | None = None
    #: The answer to `--maximize`.
    maximum: int | None = None

    def __str__(self) -> str:
        verdict = section(self.report.verdict[0], self.report.verdict[1:])
        return "\n\n".join([self.report.title, *sections(self.report), verdict])

    def to_dict(self) -> dict[str, Any]:
        return {
            "job": self.report.title,
            "fits": self.fits,
            "verdict": list(self.report.verdict),
            "advice": [advice._asdict() for advice in self.advice],
            "tokens_per_second": self.tokens_per_second,
            "mfu": self.mfu,
            "maximum": self.maximum,
            "device_memory": self.report.capacity,
            **self.report.to_dict(),
        }


def forecast(job: Job, wants_advice: bool = True) -> Forecast:
    lines: list[str] = []
    is_refused = False
    try:
        report = job.report()
    except BudgetTooSmall as refusal:
        report, is_refused = replace(job, memory_budget=None).report(), True
        lines.append(
            f"This is the plan without a budget. The smallest that the planner can meet is "
            f"--memory-budget {refusal.smallest} ({format_bytes(refusal.smallest)})."
        )
    limit = job.limit or 0
    name = "the budget" if limit == job.memory_budget else "the device's memory"
    share = f"{format_bytes(report.peak_bytes)} of {format_bytes(limit)}, {name}"
    fits, advice = None, []
    if not limit:
        first = "No limit to fit in. Give one with --device-memory or --memory-budget."
    elif required(report.memory) > limit:
        reserve = f", and {RESERVE:.0%} in reserve" if report.peak_bytes <= limit else ""
        fits, first = False, f"Does not fit: it needs {share}{reserve}."
        if wants_advice:
            advice = advise(job, report, limit)
            lines += list(map(_in_words, advice)) or ["No change that was tried makes it fit."]
    elif is_refused:
        fits, first = False, "Does not fit: the planner refuses this budget."
    elif report.is_complete:
        fits, first = True, f"Fits: it needs {share}."
    else:
        first = f"Cannot tell whether it fits: it needs at least {share}."
    lines += _cautions(job, report)
    rate = mfu = None
    if report.is_complete and (seconds := report.timeline.seconds):
        rate = job.tokens / seconds
        mfu = report.model_flops / seconds / job.peak_flops if job.peak_flops else None
        speed = f"About {rate:,.0f} {'tokens' if job.seq else 'samples'}/s a device"
        lines.append(f"{speed}." if mfu is None else f"{speed}, {mfu:.1%} MFU.")
    report = replace(report, title=_title(job), verdict=[first, *lines], capacity=job.capacity)
    return Forecast(report, fits, advice, rate, mfu)


def _in_words(advice: Advice) -> str:
    peak, step = format_bytes(advice.peak_bytes), format_seconds(advice.step_seconds)
    if advice.is_lower_bound:
        return f"May fit with {advice.flags}: at least {peak}."
    return f"Fits with {advice.flags}: {peak}, estimated step {step}."


def _cautions(job: Job, report: Report) -> Iterator[str]:
    if not report.is_complete:
        yield "A part of the step is eager or could not be traced, so the figures are lower bounds."
    kinds = (*ops.GATHERS, ops.fetch_rows)
    read = {ops.unit_of(n) for graph in report.graphs for n in ops.find(graph.graph, *kinds)}
    unread = [unit_label(u.name) for u in report.units if read.isdisjoint([u.bucket, u.name])]
    if unread and report.is_complete:
        yield f"The traced call uses no weight of {listed(unread)}. A call that does needs more."
    if (config := job.blueprint.config) is None:
        return
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if isinstance(positions, int) and job.seq and 0 < positions < job.seq:
        yield f"--seq {job.seq} is longer than the model's {positions} positions."
    if getattr(config, "quantization_config", None):
        yield "The config is for quantized weights. This plan is for plain ones."


def _title(job: Job) -> str:
    sizes = f"{job.batch} x {job.seq}" if job.seq else str(job.batch)
    machine = job.machine.name if job.machine else "CPU"
    dtype = job.dtype or ("float32" if job.blueprint.config else None)
    parts = [
        f"{job.blueprint.spec} on {job.replicas * job.shards} x {machine}",
        f"batch {sizes} a {'rank' if job.group_size == 1 else f'group of {job.group_size} ranks'}",
        dtype and f"{dtype} weights",
        job.mixed_precision and f"{job.mixed_precision.param_dtype} compute",
    ]
    return ", ".join(part for part in parts if part).replace(", torch.", ", ")
