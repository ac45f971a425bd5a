"""A report as one page of HTML."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterator
from importlib import resources

from torch import fx

from shardpass.errors import unit_label
from shardpass.passes.estimates.memory import format_bytes
from shardpass.passes.ir.listing import op_name, operators_of, statement
from shardpass.reporting import summary
from shardpass.reporting.findings import Findings, UnitReport
from shardpass.reporting.folding import folded
from shardpass.reporting.lines import Line, lines_of
from shardpass.reporting.summary import format_seconds

from .charts import charts
from .markup import Content, Markup, tag


def render(report: Findings) -> str:
    script = _asset("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title = report.title or "shardpass report"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _asset("report.css")),
    ]
    body = [
        tag("header", tag("h1", title), tag("p", summary.headline(report)), _figures(report)),
        _verdict(report),
        _step(report),
        _units(report),
        _savings(report),
        _eager_regions(report),
        _graphs(report),
        tag("script", script),
    ]
    return "<!DOCTYPE html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")


def in_frame(page: str) -> str:
    """For notebooks: the frame keeps the page's styles and script apart from theirs."""
    style = "width:100%;height:900px;border:0"
    opening = f'<iframe title="shardpass report" sandbox="allow-scripts" style="{style}"'
    return f'{opening} srcdoc="{html.escape(page)}"></iframe>'


def _asset(name: str) -> Markup:
    return Markup((resources.files(__package__) / name).read_text(encoding="utf-8"))


def _section(title: str, tools: Content, *content: Content) -> Markup:
    heading = tag("div", tag("h2", title), tools, class_="heading")
    return tag("section", heading, content, id=title.lower().replace(" ", "-"))


def _note(text: str) -> Markup:
    return tag("p", text, class_="note")


def _figures(report: Findings) -> Markup:
    timeline = report.timeline
    figures = {"predicted peak of a rank": format_bytes(report.peak_bytes)}
    if report.graphs:
        figures |= {
            "estimated step": format_seconds(timeline.seconds),
            "estimated exposed communication": format_seconds(timeline.exposed),
            "received by a rank in a step": format_bytes(sum(timeline.bytes_moved.values())),
        }
    return tag("dl", (tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()))


def _verdict(report: Findings) -> Content:
    if not report.verdict:
        return ()
    first, *advice = report.verdict
    return tag("aside", tag("b", first), tag("ul", (tag("li", line) for line in advice)))


def _step(report: Findings) -> Markup:
    notes = list(summary.memory_notes(report))
    if not report.graphs or not report.timeline.seconds:
        return _section("Step", (), _note(" ".join([f"At the peak: {report.memory}.", *notes])))
    zoom = tag("label", "Zoom", tag("input", type="range", id="zoom", max=6, step="any", value=0))
    notes += [summary.time_note(report), f"A rank receives: {summary.bytes_moved(report)}."]
    return _section("Step", zoom, charts(report), _note(" ".join(notes)))


def _units(report: Findings) -> Markup:
    columns = ["unit", "size", "after forward", "prefetch", "recompute", "planned wait"]
    if report.has_measured_waits:
        columns.append("measured wait")
    longest = max((max(u.planned_wait, u.measured_wait or 0.0) for u in report.units), default=0)
    table = tag(
        "table",
        tag("thead", tag("tr", (tag("th", column) for column in columns))),
        tag("tbody", (tag("tr", _cells(unit, longest)) for unit in report.units)),
    )
    hint = "" if report.has_measured_waits else "Run a step under torch.profiler to measure waits."
    return _section("Units", tag("small", hint), tag("div", table, class_="frame", tabindex=0))


def _cells(unit: UnitReport, longest_wait: float) -> Iterator[Markup]:
    name, count = unit_label(unit.name), summary.plural(len(unit.params), "weight")
    reason = f"{unit.reason}, in bucket {unit.bucket}" if unit.bucket else unit.reason
    yield tag("td", tag("button", name, data_unit=unit.bucket or name), tag("small", reason))
    yield tag("td", format_bytes(unit.nbytes), tag("small", count, title="\n".join(unit.params)))
    for option, decision in summary.choices(unit).items():
        yield tag("td", decision, tag("small", unit.reasons.get(option, "")))
    for wait in (unit.planned_wait, unit.measured_wait):
        if wait is not None and unit.part_of is not None:
            yield tag("td", tag("small", f"counted in {unit_label(unit.part_of)}"))
        elif wait is not None:
            share = tag("div", class_="share", style=f"width:{wait / (longest_wait or 1):.1%}")
            yield tag("td", format_seconds(wait), share, class_="wait")


def _savings(report: Findings) -> Content:
    lines = [*report.savings, *(["at the peak:"] if report.at_peak else [])]
    lines += (f"  {line}" for line in summary.at_peak(report))
    return _section("Activations", (), tag("pre", "\n".join(lines))) if lines else ()


def _eager_regions(report: Findings) -> Markup:
    items = [
        tag("li", tag("b", unit_label(region.module)), " ", region.reason)
        for region in report.eager_regions
    ]
    return _section("Eager regions", (), tag("ul", items) if items else _note("None."))


def _graphs(report: Findings) -> Markup:
    if not report.graphs:
        return _section("Graphs", (), _note("None. Call the model, or pass example inputs."))
    hint = "Search modules, operators and shapes"
    tools = [
        tag("output", id="found"),
        tag("input", type="search", id="search", placeholder=hint, aria_label=hint),
    ]
    graphs = (_graph(title, g.graph) for title, g in report.titled_graphs.items())
    return _section("Graphs", tools, _note("The coloured lines are the inserted nodes."), graphs)


def _graph(title: str, graph: fx.Graph) -> Markup:
    lines = map(_line, folded(lines_of(graph)))
    return tag("details", tag("summary", title), lines, class_="graph", open="")


def _line(line: Line) -> Markup:
    if line.node is None:
        return tag("details", tag("summary", line.text), map(_line, line.hidden), class_="fold")
    classes = f"line inserted {op_name(line.node)}" if line.is_inserted else "line"
    code = tag("pre", "\n".join(map(statement, operators_of(line.node))))
    return tag("details", tag("summary", line.text.strip()), code, class_=classes)
