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


#: Given a peak and the room for it. It returns the same job if it has nothing to change.
Remedy = Callable[[Job, Memory, int], Job]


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
    tried = [
        _apply(remedy, start, report, limit)
        if report.peak_bytes - most_saved(report.memory) <= _room(limit)
        else (start, report)  # alone it cannot be enough, so it is not planned
        for remedy, most_saved in _REMEDIES.items()
    ]
    if not any(_fits(found, limit) for _, found in tried):
        together = tried[0]
        for remedy in [*_REMEDIES, _shorter_sequences][1:]:
            together = _apply(remedy, *together, limit)
        tried = [together]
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


def _room(limit: int) -> int:
    return int(limit / (1 + RESERVE))


def _apply(remedy: Remedy, job: Job, report: Report, limit: int) -> tuple[Job, Report]:
    """A change that saves nothing is left out."""
    for _ in range(_ATTEMPTS):
        changed = job if _fits(report, limit) else remedy(job, report.memory, _room(limit))
        if changed == job or (found := _planned(changed)) is None:
            break
        if found.peak_bytes >= report.peak_bytes * 0.99 and not _fits(found, limit):
            break
        job, report = changed, found
    return job, report


def _split(memory: Memory) -> int:
    """What more ranks would share. Of gradients, the unsharded ones are not."""
    return memory.shards + memory.optimizer + min(memory.gradients, memory.shards)


def _recompute_cheaply(job: Job, memory: Memory, room: int) -> Job:
    return job if job.recompute else replace(job, recompute=CHEAP)


def _recompute(job: Job, memory: Memory, room: int) -> Job:
    return replace(job, recompute=True)


def _narrow(job: Job, memory: Memory, room: int) -> Job:
    if job.mixed_precision or (job.dtype and job.dtype.itemsize <= 2):
        return job
    return replace(job, mixed_precision=MixedPrecisionPolicy(torch.bfloat16))


def _smaller_batch(job: Job, memory: Memory, room: int) -> Job:
    return replace(job, batch=_scaled(job.batch, memory, room))


def _shorter_sequences(job: Job, memory: Memory, room: int) -> Job:
    if not job.seq or memory.total - memory.activations > room:
        return job
    return replace(job, seq=1 << (_scaled(job.seq, memory, room).bit_length() - 1))


def _scaled(size: int, memory: Memory, room: int) -> int:
    left = room - (memory.total - memory.activations)
    return max(min(size * left // max(memory.activations, 1), size - 1), 1)


def _more_ranks(job: Job, memory: Memory, room: int) -> Job:
    left = room - (memory.total - _split(memory))
    if left <= 0:
        return job
    shards = job.shards << max((_split(memory) // left).bit_length(), 1)
    # Fewer replicas of more shards need no more machines.
    replicas = -(-job.replicas * job.shards // shards)
    is_allowed = shards * replicas <= limits.RANKS
    return replace(job, shards=shards, replicas=replicas) if is_allowed else job


def _offload(job: Job, memory: Memory, room: int) -> Job:
    return replace(job, offload=True) if job.machine else job


#: In the order in which they are combined, each with the most that it could save.
_REMEDIES: dict[Remedy, Callable[[Memory], int]] = {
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
        if before.has_mesh:
            yield f"--mesh {after.replicas}x{after.shards}"
    if after.offload != before.offload:
        yield "--offload"
    if after.seq != before.seq:
        yield f"--seq {after.seq}"
    if after.memory_budget != before.memory_budget:
        yield f"--memory-budget {after.memory_budget}"
