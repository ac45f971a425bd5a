"""The demo itself: train beside FSDP2, show the plan, then compare speed and memory."""

from __future__ import annotations

import statistics
from functools import partial

import torch.distributed as dist
from tqdm import tqdm

from shardpass.api import shard_compile
from shardpass.errors import ShardpassError
from shardpass.passes.estimates.memory import format_bytes
from shardpass.reporting.explain import explain
from shardpass.reporting.lines import lines_of
from shardpass.reporting.summary import unit_table

from .baseline import fsdp2
from .launch import Launcher
from .measure import WARM_UP_STEPS, footprint, has_same_losses, speed_ratios, take_turns
from .training import History, Parallelize, Trainer, Workload
from .transformer import Transformer, passage

_CONTENDERS: dict[str, Parallelize] = {"shardpass": shard_compile, "FSDP2": fsdp2}
_GRAPH_LINES = 12


def compare(width: int, layers: int, length: int, steps: int, measure_memory: bool) -> None:
    workload = Workload(partial(Transformer, width, layers, length), partial(passage, length), 3e-4)
    launcher = Launcher()
    _say(
        f"Training a transformer of {layers} blocks on {launcher.world_size} local CPU ranks. "
        "shardpass and FSDP2 take turns.\nThe first step compiles, which takes some seconds."
    )
    (ours, theirs), plan = launcher.run(partial(_train, workload, steps))[0]
    _say(f"\n{plan}\n")
    if not has_same_losses(ours, theirs):
        raise ShardpassError(f"The losses differ: {ours.losses}, and with FSDP2 {theirs.losses}.")

    pair = (ours, theirs)
    speed = statistics.median(speed_ratios(ours, theirs))
    medians = [statistics.median(history.seconds[WARM_UP_STEPS:]) for history in pair]
    rows = [
        ["", *_CONTENDERS, ""],
        ["loss", *(f"{h.losses[0]:.3f} -> {h.losses[-1]:.3f}" for h in pair), ""],
        ["step", *(f"{1000 * median:.0f} ms" for median in medians), f"{speed:.2f}x the speed"],
    ]
    if measure_memory:
        _say("Measuring memory, each in processes of its own.\n")
        jobs = [partial(footprint, workload, each, "cpu") for each in _CONTENDERS.values()]
        alone = [launcher.run(job)[0] for job in jobs]
        peaks = [each.peak_bytes for each in alone]
        share = f"{peaks[0] / peaks[1]:.2f}x the memory"
        rows.append(["peak memory", *map(format_bytes, peaks), share])
        rows.append(["first step", *(f"{each.history.seconds[0]:.1f} s" for each in alone), ""])
    for row in rows:
        _say("{:<13}{:<17}{:<17}{}".format(*row).rstrip())


def _say(text: str) -> None:
    print(text, flush=True)


def _train(workload: Workload, steps: int) -> tuple[list[History], str]:
    trainers = [Trainer(workload, parallelize, "cpu") for parallelize in _CONTENDERS.values()]
    with tqdm(range(steps), unit="step", disable=dist.get_rank() != 0) as progress:
        for step in progress:
            take_turns(trainers, step)
            progress.set_postfix(loss=f"{trainers[0].history.losses[-1]:.3f}", refresh=False)
    report = explain(trainers[0].model)
    lines = [f"  {line.text}" for line in lines_of(report.graphs[0].graph)][:_GRAPH_LINES]
    plan = [unit_table(report), "", "The rewritten forward graph begins", *lines, "  ..."]
    return [trainer.history for trainer in trainers], "\n".join(plan)
