"""What it costs ranks that agree to check that they do, on the reference model.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.agreement

The cost is too small to show between two timed runs, so this counts a step's rounds and times a
round by itself.
"""

import statistics
import time
from collections.abc import Callable

import torch.distributed as dist

from shardpass import shard_compile
from shardpass.demo.training import Trainer
from shardpass.execution.model import state_of
from shardpass.runtime.consensus.agreement import END, Request

from .workloads import workloads


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    dist.init_process_group("gloo")
    trainer = Trainer(workloads()["1x128"], shard_compile, "cpu")
    session = state_of(trainer.model, "the benchmark").session
    group = session.group
    step = median_seconds(trainer.step, 7)
    before = group.rounds
    trainer.step()
    rounds = group.rounds - before
    each = median_seconds(lambda: session.agree(Request(END)), 500)
    if dist.get_rank() == 0:
        share = rounds * each / step
        print(f"{rounds} rounds of {each * 1e3:.2f} ms in {step * 1e3:.0f} ms: {share:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
