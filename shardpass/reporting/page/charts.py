"""The timeline and, on the same axis below it, memory over the step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import accumulate, groupby

from shardpass.errors import unit_label
from shardpass.passes.estimates import timeline
from shardpass.passes.estimates.memory import Memory, format_bytes, peak_of
from shardpass.passes.estimates.timeline import Span
from shardpass.reporting.findings import Findings
from shardpass.reporting.summary import format_seconds

from .markup import Markup, tag

_LANES = {
    timeline.COMPUTE: "compute",
    timeline.WAIT: "compute waits",
    timeline.ALL_GATHER: "all-gather",
    timeline.REDUCE_SCATTER: "reduce-scatter",
    timeline.ALL_REDUCE: "all-reduce",
    timeline.ALL_TO_ALL: "all-to-all",
}
# From the bottom up: what stays through the step, then what comes and goes.
_KINDS = (
    "other_models",
    "unforeseen",
    "shards",
    "optimizer",
    "gathered",
    "gradients",
    "activations",
)
assert set(_KINDS) == {field.name for field in fields(Memory)}
_COLUMNS, _HEIGHT = 2000, 1000
_HEADROOM = 1.12
_AXIS_MARKS = 8


def charts(report: Findings) -> Markup:
    spans, total = report.timeline.spans, report.timeline.seconds
    rows = [_row("", _phases(spans, total), "phases")]
    for kind, label in _LANES.items():
        bars = [_bar(span, total) for span in spans if span.kind == kind]
        if bars or kind not in (timeline.ALL_REDUCE, timeline.ALL_TO_ALL):
            rows.append(_row(label, bars, f"lane {kind}"))
    rows.append(_row(_legend(report.memory), _memory(report), "memory"))
    marks = (
        tag("span", format_seconds(total * n / _AXIS_MARKS), style=f"left:{n / _AXIS_MARKS:%}")
        for n in range(_AXIS_MARKS)
    )
    rows.append(_row("estimated time", list(marks), "axis"))
    return tag("div", tag("div", rows, id="chart"), id="chart-frame", tabindex=0)


def _row(label: str, content: Sequence[Markup], classes: str) -> Markup:
    parts = (tag("div", label, class_="label"), tag("div", content, class_="track"))
    return tag("div", parts, class_=f"row {classes}")


def _placed(start: float, end: float, total: float) -> str:
    return f"left:{start / total:.4%};width:{(end - start) / total:.4%}"


def _phases(spans: Sequence[Span], total: float) -> list[Markup]:
    busy = (span for span in spans if span.kind in (timeline.COMPUTE, timeline.WAIT))
    runs = ((phase, list(run)) for phase, run in groupby(busy, key=lambda span: span.phase))
    return [
        tag("span", phase, style=_placed(run[0].start, run[-1].end, total), title=phase)
        for phase, run in runs
    ]


def _bar(span: Span, total: float) -> Markup:
    is_optimizer = span.phase == "optimizer"
    name = "optimizer" if is_optimizer else unit_label(span.unit)
    details = f"{name}: {_LANES[span.kind]}, {format_seconds(span.end - span.start)}"
    return tag(
        "span",
        tag("span", name.rpartition(".")[2]),
        class_="bar",
        style=_placed(span.start, span.end, total),
        title=f"{details}, {format_bytes(span.nbytes)}" if span.nbytes else details,
        data_unit=None if is_optimizer else name,
    )


def _legend(peak: Memory) -> Markup:
    items = (
        tag("li", kind, tag("small", format_bytes(getattr(peak, kind))), class_=kind)
        for kind in reversed(_KINDS)
        if kind in peak.shown
    )
    return tag("div", "memory at the peak", tag("ul", items))


def _memory(report: Findings) -> list[Markup]:
    limits = {"peak": report.peak_bytes, "budget": report.memory_budget, "device": report.capacity}
    levels = {name: size for name, size in limits.items() if size}
    top = max(levels.values(), default=1) * _HEADROOM
    columns = list(_columns(report))
    stacks = [list(accumulate(getattr(held, kind) for kind in _KINDS)) for _, held in columns]
    areas = []
    for level, kind in reversed(list(enumerate(_KINDS))):
        if kind not in report.memory.shown:
            continue
        heights = (round(_HEIGHT * (1 - stack[level] / top)) for stack in stacks)
        steps = groupby(zip(heights, (end for end, _ in columns), strict=True), lambda s: s[0])
        outline = "".join(f"V{y}H{list(run)[-1][1]}" for y, run in steps)
        areas.append(tag("path", d=f"M0 {_HEIGHT}{outline}V{_HEIGHT}Z", class_=kind))
    box = f"0 0 {_COLUMNS} {_HEIGHT}"
    title = tag("title", "Predicted memory of a rank over the step")
    lines = [
        tag(
            "div",
            tag("span", f"{name} {format_bytes(size)}"),
            class_=f"level {name}",
            style=f"bottom:{size / top:.2%}",
        )
        for name, size in levels.items()
    ]
    return [tag("svg", title, areas, viewBox=box, preserveAspectRatio="none", role="img"), *lines]


def _columns(report: Findings) -> Iterator[tuple[int, Memory]]:
    """Where each step of the chart ends, and the most that it holds, so that no peak is lost."""
    total = report.timeline.seconds
    ends = (max(round(_COLUMNS * tick / total), 1) for tick in report.timeline.ticks)
    for end, run in groupby(zip(ends, report.memory_course, strict=True), lambda pair: pair[0]):
        yield end, peak_of([held for _, held in run])
