"""The longest sequence, or the largest batch, that fits."""

from __future__ import annotations

from dataclasses import replace

from shardpass.errors import ShardpassError
from shardpass.passes.planning.budget import BudgetTooSmall, required

from . import limits
from .job import Job
from .verdict import Forecast, forecast

#: A length is a multiple of this, and the search ends within this share of the answer.
_SEQUENCE_STEP, _CLOSE_ENOUGH = 128, 0.01


def maximize(job: Job, what: str) -> Forecast:
    """`what` is "seq" or "batch". Memory is nearly linear in both, so few plans are needed."""
    if (limit := job.limit) is None:
        raise ShardpassError("--maximize needs a limit. Give --device-memory or --memory-budget.")
    step = _SEQUENCE_STEP if what == "seq" else 1
    other = job.batch if what == "seq" else job.seq or 1
    most = min(limits.SEQUENCE if what == "seq" else limits.BATCH, limits.TOKENS // other) // step

    def sized(count: int) -> Job:
        return replace(job, seq=count * step) if what == "seq" else replace(job, batch=count)

    # The most that is known to fit, the least that is known not to, and the latest two tried.
    low, high, tried = 0, most + 1, list[tuple[int, int]]()
    count = min(max((job.seq or 4096) // step if what == "seq" else job.batch, 1), most)
    while high - low > max(low * _CLOSE_ENOUGH, 1):
        need = _need(sized(count))
        low, high = (low, count) if need is None or need > limit else (count, high)
        tried = [*tried[-1:], (count, need)] if need else []
        guess = _on_the_line(tried, limit) or min(2 * count, (low + high) // 2)
        margin = max(int(low * _CLOSE_ENOUGH), 1)
        count = min(max(guess, low + margin), high - 1)
    outcome = forecast(sized(max(low, 1)), wants_advice=not low)
    noun = "longest sequence" if what == "seq" else "largest batch"
    answer = (
        f"The {noun} that fits is {low * step:,}." if low else f"Not even --{what} {step} fits."
    )
    report = replace(outcome.report, verdict=[answer, *outcome.report.verdict])
    return replace(outcome, report=report, maximum=low * step)


def _need(job: Job) -> int | None:
    """Under a budget, the least that the planner can get by with. `None` if the model refuses."""
    try:
        report = replace(job, memory_budget=job.memory_budget and 1).report()
    except BudgetTooSmall as refusal:
        return refusal.smallest
    except ShardpassError:
        return None
    return required(report.memory)


def _on_the_line(tried: list[tuple[int, int]], limit: int) -> int | None:
    if len(tried) < 2 or (tried[1][1] - tried[0][1]) * (tried[1][0] - tried[0][0]) <= 0:
        return None
    (first, less), (second, more) = tried
    return max(int(first + (limit - less) * (second - first) / (more - less)), 1)
