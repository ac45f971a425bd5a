"""A report as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, starmap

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
        title = "Split on a later dimension, as asked for or to avoid padding"
        yield _listing(title, (Line(f"{name}: {dim}", name) for name, dim in dims.items()), folds)
    if report.experts:
        yield _listing("Experts", starmap(_about, report.experts.items()), folds)
    if buckets := list(_buckets(report)):
        lines = map(Line, _aligned(buckets), (name for name, *_ in buckets))
        yield _listing("Buckets, where small units are faster in one collective", lines, folds)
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
        regions = (_about(region.module, region.reason) for region in report.eager_regions)
        yield _listing("Eager regions", regions, folds)
    elif not report.graphs:
        yield "No call yet. Call the model, or pass example inputs to explain."


def graph_listings(report: Findings, full: bool) -> Iterator[str]:
    if not report.ran_as_planned:
        yield _UNPLANNED_NOTE
    if full:
        regions = (child for graph in report.graphs for child in graph.named_children())
        for title, module in {**report.titled_graphs, **dict(regions)}.items():
            yield section(title, str(module.code).strip().splitlines())
    else:
        for title, module in report.titled_graphs.items():
            yield _listing(title, lines_of(module.graph), folds=True)


def _about(module: str, text: str) -> Line:
    return Line(f"{unit_label(module)}: {text}", module)


def _listing(title: str, lines: Iterable[Line], folds: bool) -> str:
    return section(title, (line.text for line in (folded(list(lines)) if folds else lines)))


def section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


def one_line(message: str) -> str:
    """With the middle of a long message cut, since its end has the way out."""
    line, half = " ".join(message.split()), _LONGEST_MESSAGE // 2
    return printable(f"{line[:half]} ... {line[-half:]}" if len(line) > 2 * half else line)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def headline(report: Findings) -> str:
    total = format_bytes(sum(unit.nbytes for unit in report.units))
    ranks = f"world size {report.world_size * report.replicas}"
    if report.replicas > 1:
        ranks += f" as {report.replicas} replicas of {report.world_size} shards"
    return f"{total} of weights in {plural(len(report.units), 'unit')}, {ranks}"


def unit_table(report: Findings, folds: bool = False) -> str:
    header = ("unit", "weights", "size", "after forward", "prefetch", "recompute", "why a unit")
    rows: list[Row] = []
    for unit in report.units:
        sizes = str(len(unit.params)), format_bytes(unit.nbytes)
        rows.append((unit_label(unit.name), *sizes, *choices(unit).values(), unit.reason))
    return section(headline(report), _aligned([header, *(_folded(rows) if folds else rows)]))


def choices(unit: UnitReport) -> dict[str, str]:
    """The options in effect, as the tables of units show them."""
    recompute = {True: "yes", False: "no"}.get(unit.options["recompute"], CHEAP)
    return {
        "reshard_after_forward": "free" if unit.options["reshard_after_forward"] else "keep",
        "prefetch": str(unit.options["prefetch"]),
        "recompute": f"{recompute}, in tiles" if unit.options.get("in_tiles") else recompute,
    }


def at_peak(report: Findings, folds: bool = False) -> list[str]:
    shown = report.at_peak[: _LARGEST_SHOWN if folds else None]
    rows: list[Row] = [(format_bytes(held.nbytes), held.what, held.why) for held in shown]
    if smaller := report.at_peak[len(shown) :]:
        rest = sum(held.nbytes for held in smaller)
        rows.append((format_bytes(rest), f"{len(smaller)} more", ""))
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
    unsplit = (unit for unit in report.units if unit.part_of is None)
    units = sorted(unsplit, key=lambda unit: -(unit.measured_wait or 0.0))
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
    return [f"{decision} ({plural(n, 'unit')})" for decision, n in sorted(decisions.items())]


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
