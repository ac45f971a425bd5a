"""Run a suite's cases, and turn what the ranks return into figures."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from shardpass.demo.launch import Launcher, RankFailed
from shardpass.demo.measure import WARM_UP_STEPS, has_same_losses, speed_ratios
from shardpass.demo.training import History, Workload

from . import jobs
from .contenders import BASELINE, LIMIT
from .environments import obstacle, run_in
from .suites import MEMORY, SPEED, Case, Suite


@dataclass
class Outcome:
    case: Case
    #: By contender. `ratio` is over the baseline, and the raw steps are under `history`.
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: str = ""
    faults: list[str] = field(default_factory=list)


def run_case(case: Case, suite: Suite, workload: Workload, launcher: Launcher) -> Outcome:
    outcome = Outcome(case, skipped=obstacle(case.environment, launcher))
    if not outcome.skipped:
        measure = {SPEED: _speed, MEMORY: _memory}.get(case.measure, _start_up)
        try:
            measure(outcome, suite, workload, launcher)
        except RankFailed as failure:
            outcome.faults.append(str(failure))
    return outcome


def _speed(outcome: Outcome, suite: Suite, workload: Workload, launcher: Launcher) -> None:
    job = partial(jobs.race, workload, suite.contenders, suite.turns, launcher.device_type)
    histories = run_in(outcome.case.environment, launcher, job)
    for name, history in histories.items():
        ratios = speed_ratios(history, histories[BASELINE])
        outcome.figures[name] = {
            "ratio": statistics.median(ratios),
            "lowest_ratio": min(ratios),
            "highest_ratio": max(ratios),
            "step_seconds": statistics.median(history.seconds[WARM_UP_STEPS:]),
        }
    _add_histories(outcome, histories)


def _memory(outcome: Outcome, suite: Suite, workload: Workload, launcher: Launcher) -> None:
    footprints = {}
    for name in suite.contenders:
        if name != LIMIT:
            job = partial(jobs.alone, workload, name, launcher.device_type)
            footprints[name] = run_in(outcome.case.environment, launcher, job)
    for name, footprint in footprints.items():
        outcome.figures[name] = {
            "ratio": footprint.peak_bytes / footprints[BASELINE].peak_bytes,
            "peak_bytes": footprint.peak_bytes,
            "first_step": footprint.history.seconds[0],
        }
    _add_histories(outcome, {name: footprint.history for name, footprint in footprints.items()})


def _start_up(outcome: Outcome, suite: Suite, workload: Workload, launcher: Launcher) -> None:
    job = partial(jobs.start_up, workload, outcome.case.fake_world, launcher.device_type)
    if outcome.case.fake_world:
        launcher = Launcher(1, launcher.device_type, launcher.threads)
    outcome.figures["shardpass"] = asdict(run_in(outcome.case.environment, launcher, job))


def _add_histories(outcome: Outcome, histories: dict[str, History]) -> None:
    baseline = histories[BASELINE]
    for name, history in histories.items():
        outcome.figures[name]["history"] = asdict(history)
        if name != LIMIT and not has_same_losses(history, baseline):
            outcome.faults.append(
                f"{name} has the losses {history.losses}, but {BASELINE} {baseline.losses}"
            )
