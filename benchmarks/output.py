"""A suite's outcomes as Markdown, JSON and a plot."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shardpass.demo.measure import LOSS_TOLERANCE
from shardpass.passes.estimates.memory import format_bytes

from .contenders import BASELINE
from .runner import Outcome
from .suites import MEMORY, SPEED, STARTUP
from .tables import markdown

_STARTUP_TITLES = {
    "setup": "build and shard",
    "first_step": "first step",
    "passes": "passes",
}


def write(stem: Path, setting: dict[str, Any], outcomes: Sequence[Outcome]) -> None:
    document = {"setting": setting, "outcomes": [asdict(outcome) for outcome in outcomes]}
    stem.with_suffix(".json").write_text(json.dumps(document, indent=2))
    stem.with_suffix(".md").write_text(text(setting, outcomes))
    _plot([outcome for outcome in outcomes if outcome.figures]).savefig(stem.with_suffix(".png"))


def text(setting: dict[str, Any], outcomes: Sequence[Outcome]) -> str:
    sections = [", ".join(f"{key}: {value}" for key, value in setting.items())]
    measured = [outcome for outcome in outcomes if outcome.figures]
    if compared := [outcome for outcome in measured if outcome.case.measure != STARTUP]:
        sections.append(_comparison_table(compared))
        if not any(outcome.faults for outcome in compared):
            sections.append(
                f"All that communicate have {BASELINE}'s losses, within {LOSS_TOLERANCE:.1%}."
            )
    if started := [outcome for outcome in measured if outcome.case.measure == STARTUP]:
        sections.append(_startup_table(started))
    for outcome in outcomes:
        if outcome.skipped:
            sections.append(f"Skipped {outcome.case.label}: {outcome.skipped}.")
        sections += [f"FAILED {outcome.case.label}: {fault}" for fault in outcome.faults]
    return "\n\n".join(sections) + "\n"


def _comparison_table(outcomes: Sequence[Outcome]) -> str:
    columns: dict[str, dict[str, str]] = {}
    for outcome in outcomes:
        for name, figures in outcome.figures.items():
            for title, cell in _cells(outcome.case.measure, figures).items():
                columns.setdefault(f"{title}, {outcome.case.label}", {})[name] = cell
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return markdown(["", *columns], rows)


def _cells(measure: str, figures: dict[str, Any]) -> dict[str, str]:
    if measure == SPEED:
        return {SPEED: f"{figures['ratio']:.2f} ({1000 * figures['step_seconds']:.0f} ms)"}
    return {
        MEMORY: f"{figures['ratio']:.2f} ({format_bytes(figures['peak_bytes'])})",
        "first step": f"{figures['first_step']:.1f} s",
    }


def _startup_table(outcomes: Sequence[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        figures = outcome.figures["shardpass"]
        seconds = [f"{figures[key]:.1f} s" for key in _STARTUP_TITLES]
        share = figures["passes"] / figures["first_step"]
        rows.append([outcome.case.label, *seconds, f"{share:.0%}"])
    return markdown(["", *_STARTUP_TITLES.values(), "share of passes"], rows)


def _plot(outcomes: Sequence[Outcome]) -> Figure:
    figure = Figure(figsize=(8, 0.5 + sum(map(_height, outcomes))), layout="constrained")
    if outcomes:
        grid = figure.add_gridspec(len(outcomes), height_ratios=list(map(_height, outcomes)))
        for index, outcome in enumerate(outcomes):
            _draw(figure.add_subplot(grid[index]), outcome)
    return figure


def _height(outcome: Outcome) -> float:
    return 0.7 + 0.3 * max(len(outcome.figures), 3)


def _draw(axes: Axes, outcome: Outcome) -> None:
    if outcome.case.measure == STARTUP:
        figures = outcome.figures["shardpass"]
        values = {"first step": figures["first_step"], "shardpass's passes": figures["passes"]}
        meaning = "seconds"
    else:
        values = {name: figures["ratio"] for name, figures in outcome.figures.items()}
        better = "higher" if outcome.case.measure == SPEED else "lower"
        meaning = f"{outcome.case.measure} over {BASELINE}, {better} is better"
    colors = ["tab:blue" if name.startswith("shardpass") else "silver" for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colors), fmt=" %.2f")
    axes.set_title(f"{outcome.case.label}: {meaning}", loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
