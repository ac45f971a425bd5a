"""What the benchmark's ranks run."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the fake backend

from shardpass import shard_compile
from shardpass.demo.measure import WARM_UP_STEPS, Footprint, footprint, take_turns
from shardpass.demo.training import History, Trainer, Workload

from .contenders import CONTENDERS

_SAMPLE_SECONDS = 0.005


def race(
    workload: Workload, names: Sequence[str], turns: int, device_type: str
) -> dict[str, History]:
    trainers = [Trainer(workload, CONTENDERS[name], device_type) for name in names]
    for turn in range(WARM_UP_STEPS + turns):
        take_turns(trainers, turn)
    return {name: trainer.history for name, trainer in zip(names, trainers, strict=True)}


def alone(workload: Workload, name: str, device_type: str) -> Footprint:
    return footprint(workload, CONTENDERS[name], device_type)


@dataclass
class Startup:
    first_step: float = 0.0
    #: Seconds of it with code of `shardpass.passes` on the stack.
    passes: float = 0.0
    #: Building and sharding the model, which precede the first step.
    setup: float = 0.0


def start_up(workload: Workload, fake_world: int | None, device_type: str) -> Startup:
    if fake_world:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=fake_world)
    start = time.perf_counter()
    trainer = Trainer(workload, shard_compile, device_type)
    sampled = time.perf_counter()
    startup = Startup(setup=sampled - start)

    # Sampling, since a tracing profiler would slow Dynamo several times over.
    def sample(number: int, frame: FrameType | None) -> None:
        nonlocal sampled
        previous, sampled = sampled, time.perf_counter()
        if _is_in_a_pass(frame):
            startup.passes += sampled - previous

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, _SAMPLE_SECONDS, _SAMPLE_SECONDS)
    trainer.step()
    signal.setitimer(signal.ITIMER_REAL, 0)
    startup.first_step = trainer.history.seconds[0]
    return startup


def _is_in_a_pass(frame: FrameType | None) -> bool:
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("shardpass.passes."):
            return True
        frame = frame.f_back
    return False
