"""A report as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from shardpass.passes.estimates.memory import format_bytes
from shardpass.passes.ir.listing import fold, printable
from shardpass.passes.ir.plan import unit_label

if TYPE_CHECKING:
    from .report import Report

_WHOLE_BUDGET = (
    "The budget holds for one forward and its backward. With several forwards before a backward, "
    "the activations of the others come on top."
)
_PARTIAL_BUDGET = (
    "With eager regions or several forwards, the budget bounds only what shardpass itself holds: "
    "shards, gradients, optimizer state and gathered weights."
)
_SHORTEST_FOLDED_RUN = 3
_LONGEST_MESSAGE = 800

Row = tuple[str, ...]


def sections(report: Report, folds_units: bool = False) -> Iterator[str]:
    """All but the graphs. With `folds_units`, a run of like units takes one line."""
    yield unit_table(report, folds_units)
    if buckets := list(_buckets(report)):
        yield section("Buckets, where small units are faster in one collective", _aligned(buckets))
    title = f"Predicted peak {format_bytes(report.peak_bytes)} a rank"
    if report.memory_budget is not None:
        title += f", budget {format_bytes(report.memory_budget)}"
    yield section(title, [str(report.memory), *memory_notes(report), *_decisions(report)])
    if report.graphs:
        yield _step(report)
    if report.has_measured_waits:
        yield _waits(report)
    if report.eager_regions:
        lines = (f"{unit_label(r.module)}: {r.reason}" for r in report.eager_regions)
        yield section("Eager regions", lines)
    elif not report.graphs:
        yield "No call yet. Call the model, or pass example inputs to explain."


def graph_listings(report: Report, full: bool) -> Iterator[str]:
    for title, module in report.titled_graphs.items():
        yield section(title, module.code.strip().splitlines() if full else fold(module.graph))


def section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


def one_line(message: str) -> str:
    """With the middle of a long message cut, since its end has the way out."""
    line, half = " ".join(message.split()), _LONGEST_MESSAGE // 2
    return printable(f"{line[:half]} ... {line[-half:]}" if len(line) > 2 * half else line)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def headline(report: Report) -> str:
    total = format_bytes(sum(unit.nbytes for unit in report.units))
    ranks = f"world size {report.world_size * report.replicas}"
    if report.replicas > 1:
        ranks += f" as {report.replicas} replicas of {report.world_size} shards"
    units = "1 unit" if len(report.units) == 1 else f"{len(report.units)} units"
    return f"{total} of weights in {units}, {ranks}"


def unit_table(report: Report, folds_units: bool = False) -> str:
    header = ("unit", "weights", "size", "after forward", "prefetch", "recompute", "why a unit")
    rows: list[Row] = [
        (
            unit_label(unit.name),
            str(len(unit.params)),
            format_bytes(unit.nbytes),
            "free" if unit.options["reshard_after_forward"] else "keep",
            str(unit.options["prefetch"]),
            "yes" if unit.options["recompute"] else "no",
            unit.reason,
        )
        for unit in report.units
    ]
    return section(headline(report), _aligned([header, *(_folded(rows) if folds_units else rows)]))


def memory_notes(report: Report) -> Iterator[str]:
    if not report.is_fully_captured:
        yield "Activations outside the graphs are not counted."
    if report.memory_budget is not None:
        yield _WHOLE_BUDGET if report.is_fully_captured else _PARTIAL_BUDGET


def bytes_moved(report: Report) -> str:
    moved = report.timeline.bytes_moved
    kinds = (f"{kind} {format_bytes(size)}" for kind, size in moved.items() if size)
    return ", ".join(kinds) or "nothing"


def time_note(report: Report) -> str:
    left_out = "" if report.is_complete else " Eager regions and their collectives are left out."
    return f"Times are estimates from {report.rates}.{left_out}"


def _buckets(report: Report) -> Iterator[Row]:
    for bucket in dict.fromkeys(unit.bucket for unit in report.units if unit.bucket):
        sizes = [unit.nbytes for unit in report.units if unit.bucket == bucket]
        yield bucket, f"{len(sizes)} units", format_bytes(sum(sizes))


def _step(report: Report) -> str:
    total, exposed = map(format_seconds, (report.timeline.seconds, report.timeline.exposed))
    return section(
        f"Estimated step {total}, of which exposed communication {exposed}",
        [f"A rank receives in each step: {bytes_moved(report)}", time_note(report)],
    )


def _waits(report: Report) -> str:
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


def _decisions(report: Report) -> list[str]:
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
