"""A report as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from shardpass.errors import unit_label
from shardpass.passes.estimates.memory import format_bytes
from shardpass.passes.ir.listing import printable
from shardpass.passes.ir.plan import CHEAP

from .findings import Findings, UnitReport
from .folding import folded
from .lines import Line, lines_of

_UNPLANNED_NOTE = (
    "The latest call had no plan, and gathered each unit when it was needed. The graphs below run "
    "once calls repeat its path."
)
_SHORTEST_FOLDED_RUN = 3
_LONGEST_MESSAGE = 800
_LARGEST_SHOWN = 4

Row = tuple[str, ...]


def sections(report: Findings, folds: bool = True) -> Iterator[str]:
    """All but the graphs. With `folds`, a run of like units takes one line."""
    yield unit_table(report, folds)
    if dims := {name: dim for unit in report.units for name, dim in unit.shard_dims.items()}:
        lines = [f"{name}: {dim}" for name, dim in dims.items()]
        yield section(
            "Split on a later dimension, as asked for or to avoid padding",
            _fold(list(dims), lines, folds),
        )
    if report.experts:
        lines = [f"{unit_label(module)}: {fate}" for module, fate in report.experts.items()]
        yield section("Experts", _fold(list(report.experts), lines, folds))
    if buckets := list(_buckets(report)):
        yield section(
            "Buckets, where small units are faster in one collective",
            _fold([b[0] for b in buckets], _aligned(buckets), folds),
        )
    title = f"Predicted peak {format_bytes(report.peak_bytes)} a rank"
    if report.memory_budget is not None:
        title += f", budget {format_bytes(report.memory_budget)}"
    yield section(title, [str(report.memory), *memory_notes(report), *_decisions(report)])
    if report.at_peak:
        yield section("Activations at the peak", at_peak(report, folds))
    if report.savings:
        yield section("Activations", report.savings)
    if report.graphs:
        yield _step(report)
    if report.has_measured_waits:
        yield _waits(report)
    if report.eager_regions:
        lines = [f"{unit_label(r.module)}: {r.reason}" for r in report.eager_regions]
        yield section(
            "Eager regions", _fold([r.module for r in report.eager_regions], lines, folds)
        )
    elif not report.graphs:
        yield "No call yet. Call the model, or pass example inputs to explain."


def graph_listings(report: Findings, full: bool) -> Iterator[str]:
    yield from [_UNPLANNED_NOTE] * (not report.ran_as_planned)
    for title, module in report.titled_graphs.items():
        lines = (line.text for line in folded(lines_of(module.graph)))
        yield section(title, module.code.strip().splitlines() if full else lines)
    regions = {name: region for graph in report.graphs for name, region in graph.named_children()}
    for name, region in regions.items() if full else ():
        yield section(name, str(region.code).strip().splitlines())


def _fold(subjects: Sequence[str], texts: Sequence[str], folds: bool) -> Sequence[str]:
    return [line.text for line in folded(list(map(Line, texts, subjects)))] if folds else texts


def section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


def one_line(message: str) -> str:
    """With the middle of a long message cut, since its end has the way out."""
    line, half = " ".join(message.split()), _LONGEST_MESSAGE // 2
    return printable(f"{line[:half]} ... {line[-half:]}" if len(line) > 2 * half else line)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def headline(report: Findings) -> str:
    total = format_bytes(sum(unit.nbytes for unit in report.units))
    ranks = f"world size {report.world_size * report.replicas}"
    if report.replicas > 1:
        ranks += f" as {report.replicas} replicas of {report.world_size} shards"
    units = "1 unit" if len(report.units) == 1 else f"{len(report.units)} units"
    return f"{total} of weights in {units}, {ranks}"


def unit_table(report: Findings, folds: bool = False) -> str:
    header = ("unit", "weights", "size", "after forward", "prefetch", "recompute", "why a unit")
    rows: list[Row] = [
        (
            unit_label(unit.name),
            str(len(unit.params)),
            format_bytes(unit.nbytes),
            "free" if unit.options["reshard_after_forward"] else "keep",
            str(unit.options["prefetch"]),
            recompute_label(unit),
            unit.reason,
        )
        for unit in report.units
    ]
    return section(headline(report), _aligned([header, *(_folded(rows) if folds else rows)]))


def recompute_label(unit: UnitReport) -> str:
    label = {True: "yes", False: "no"}.get(unit.options["recompute"], CHEAP)
    return f"{label}, in tiles" if unit.options.get("in_tiles") else label


def at_peak(report: Findings, folds: bool = False) -> list[str]:
    shown = report.at_peak[: _LARGEST_SHOWN if folds else None]
    rows: list[Row] = [(format_bytes(held.nbytes), held.what, held.why) for held in shown]
    if smaller := report.at_peak[len(shown) :]:
        rows.append(
            (format_bytes(sum(held.nbytes for held in smaller)), f"{len(smaller)} more", "")
        )
    return _aligned(rows)


def memory_notes(report: Findings) -> Iterator[str]:
    if not report.counts_eager_memory:
        yield "What eager pieces keep is not counted. A budget, or example inputs, has it measured."


def bytes_moved(report: Findings) -> str:
    moved = report.timeline.bytes_moved
    kinds = (f"{kind} {format_bytes(size)}" for kind, size in moved.items() if size)
    return ", ".join(kinds) or "nothing"


def time_note(report: Findings) -> str:
    left_out = "" if report.is_complete else " The compute of eager pieces is left out."
    return f"Times are estimates from {report.rates}.{left_out}"


def _buckets(report: Findings) -> Iterator[Row]:
    for bucket in dict.fromkeys(unit.bucket for unit in report.units if unit.bucket):
        sizes = [unit.nbytes for unit in report.units if unit.bucket == bucket]
        yield bucket, f"{len(sizes)} units", format_bytes(sum(sizes))


def _step(report: Findings) -> str:
    total, exposed = map(format_seconds, (report.timeline.seconds, report.timeline.exposed))
    return section(
        f"Estimated step {total}, of which exposed communication {exposed}",
        [f"A rank receives in each step: {bytes_moved(report)}", time_note(report)],
    )


def _waits(report: Findings) -> str:
    wholes = (unit for unit in report.units if unit.part_of is None)
    units = sorted(wholes, key=lambda unit: -(unit.measured_wait or 0.0))
    rows = [
        (unit_label(u.name), format_seconds(u.measured_wait or 0.0), format_seconds(u.planned_wait))
        for u in units
    ]
    return section(
        "Waits for collectives in the latest call, the longest first",
        _aligned([("unit", "measured", "planned"), *rows]),
    )


def _decisions(report: Findings) -> list[str]:
    if report.memory_budget is None:
        return []
    decisions = Counter(
        f"{option}={unit.options[option]}: {reason}"
        for unit in report.units
        for option, reason in unit.reasons.items()
    )
    return [f"{decision} ({n} unit{'s' * (n != 1)})" for decision, n in sorted(decisions.items())]


def _folded(rows: Iterable[Row]) -> Iterator[Row]:
    for _, group in groupby(rows, key=lambda row: (row[0].rpartition(".")[0], *row[1:])):
        run = list(group)
        if len(run) < _SHORTEST_FOLDED_RUN:
            yield from run
        else:
            last = run[-1][0].rpartition(".")[2]
            yield (f"{run[0][0]} to {last} ({len(run)} units)", *run[0][1:])


def _aligned(rows: Sequence[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
