"""What would make a job fit. Each piece of advice has been planned, and found to fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardpass.errors import ShardpassError
from shardpass.passes.estimates.memory import Memory
from shardpass.passes.ir.plan import CHEAP
from shardpass.passes.planning.budget import RESERVE, required
from shardpass.reporting.report import Report

from . import limits
from .job import Job

# A size is first guessed in proportion, and may need a correction.
_ATTEMPTS = 3


class Advice(NamedTuple):
    #: What to add to the command.
    flags: str
    peak_bytes: int
    step_seconds: float
    #: Whether a part of the step could not be traced, so that it may still not fit.
    is_lower_bound: bool


Remedy = Callable[[Job, Memory, int], Job | None]


def advise(job: Job, report: Report, limit: int) -> list[Advice]:
    """Each single change that is enough. If there is none, several together."""
    budget = job.memory_budget and min(job.memory_budget, limit)
    # A budget would hide what each change saves.
    start = replace(job, memory_budget=None)
    if budget != job.memory_budget:  # the planner has spent memory that the device lacks
        lowered = replace(job, memory_budget=budget)
        if (found := _planned(lowered)) and _fits(found, limit):
            return [_advice(job, lowered, found)]
        report = start.report()
    remedies = [_recompute_cheaply, _recompute, _narrow, _smaller_batch, _more_ranks, _offload]
    tried = [_apply(remedy, start, report, limit) for remedy in remedies]
    if not any(_fits(found, limit) for _, found in tried):
        tried = [tried[0]]
        for remedy in [*remedies[1:], _shorter_sequences]:
            tried = [_apply(remedy, *tried[0], limit, is_alone=False)]
    fitting = {}
    for changed, found in tried:
        changed = replace(changed, memory_budget=budget)
        if _fits(found, limit):
            advice = _advice(job, changed, found)
            fitting[advice.flags] = advice
    return list(fitting.values())


def _advice(job: Job, changed: Job, found: Report) -> Advice:
    flags = " ".join(_flags(job, changed))
    return Advice(flags, found.peak_bytes, found.timeline.seconds, not found.is_complete)


def _planned(job: Job) -> Report | None:
    """A model may refuse a change, as batch norm refuses a batch of one."""
    try:
        return job.report()
    except ShardpassError:
        return None


def _fits(report: Report, limit: int) -> bool:
    return required(report.memory) <= limit


def _apply(
    remedy: Remedy, job: Job, report: Report, limit: int, is_alone: bool = True
) -> tuple[Job, Report]:
    """A change that saves nothing is left out. One that alone cannot be enough is not planned."""
    room = int(limit / (1 + RESERVE))
    if is_alone and report.peak_bytes - _MOST_SAVED[remedy](report.memory) > room:
        return job, report
    for _ in range(_ATTEMPTS):
        changed = None if _fits(report, limit) else remedy(job, report.memory, room)
        if changed is None or changed == job or (found := _planned(changed)) is None:
            break
        if found.peak_bytes >= report.peak_bytes * 0.99 and not _fits(found, limit):
            break
        job, report = changed, found
    return job, report


def _split(memory: Memory) -> int:
    """What more ranks would share. Of gradients, the whole ones are not."""
    return memory.shards + memory.optimizer + min(memory.gradients, memory.shards)


def _recompute_cheaply(job: Job, memory: Memory, room: int) -> Job | None:
    return None if job.recompute else replace(job, recompute=CHEAP)


def _recompute(job: Job, memory: Memory, room: int) -> Job:
    return replace(job, recompute=True)


def _narrow(job: Job, memory: Memory, room: int) -> Job | None:
    if job.mixed_precision or (job.dtype and job.dtype.itemsize <= 2):
        return None
    return replace(job, mixed_precision=MixedPrecisionPolicy(torch.bfloat16))


def _smaller_batch(job: Job, memory: Memory, room: int) -> Job:
    return replace(job, batch=_scaled(job.batch, memory, room))


def _shorter_sequences(job: Job, memory: Memory, room: int) -> Job | None:
    if not job.seq or memory.total - memory.activations > room:
        return None
    return replace(job, seq=1 << (_scaled(job.seq, memory, room).bit_length() - 1))


def _scaled(size: int, memory: Memory, room: int) -> int:
    left = room - (memory.total - memory.activations)
    return max(min(size * left // max(memory.activations, 1), size - 1), 1)


def _more_ranks(job: Job, memory: Memory, room: int) -> Job | None:
    left = room - (memory.total - _split(memory))
    if left <= 0:
        return None
    shards = job.shards << max((_split(memory) // left).bit_length(), 1)
    # Fewer replicas of more shards need no more machines.
    replicas = -(-job.replicas * job.shards // shards)
    is_allowed = shards * replicas <= limits.RANKS
    return replace(job, shards=shards, replicas=replicas) if is_allowed else None


def _offload(job: Job, memory: Memory, room: int) -> Job | None:
    return replace(job, offload=True) if job.machine else None


_MOST_SAVED: dict[Remedy, Callable[[Memory], int]] = {
    _recompute_cheaply: lambda memory: memory.activations,
    _recompute: lambda memory: memory.activations,
    _narrow: lambda memory: memory.activations + memory.gathered + memory.gradients,
    _smaller_batch: lambda memory: memory.activations,
    _more_ranks: _split,
    _offload: _split,
}


def _flags(before: Job, after: Job) -> Iterator[str]:
    if after.recompute != before.recompute:
        yield "--recompute cheap" if after.recompute == CHEAP else "--recompute"
    if after.mixed_precision != before.mixed_precision:
        yield "--mixed-precision bfloat16"
    if after.batch != before.batch:
        yield f"--batch {after.batch}"
    if after.shards != before.shards:
        yield f"--world-size {after.shards * after.replicas}"
        yield from [f"--mesh {after.replicas}x{after.shards}"] * before.has_mesh
    if after.offload != before.offload:
        yield "--offload"
    if after.seq != before.seq:
        yield f"--seq {after.seq}"
    if after.memory_budget != before.memory_budget:
        yield f"--memory-budget {after.memory_budget}"
