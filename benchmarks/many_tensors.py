"""The step of a model with thousands of small tensors, beside FSDP2's.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.many_tensors

Both have a unit for each block of 30 layers. They take turns, and the median of five steps counts.
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardpass

_WIDTH, _LAYERS_IN_A_BLOCK, _WARM_UP, _STEPS = 16, 30, 3, 5


def build(tensors: int) -> nn.Sequential:
    def block() -> nn.Module:
        return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS_IN_A_BLOCK)))

    return nn.Sequential(*(block() for _ in range(tensors // (2 * _LAYERS_IN_A_BLOCK))))


def measure(tensors: int) -> list[float]:
    ours, theirs = shardpass.shard_compile(build(tensors)), build(tensors)
    for module in (*theirs, theirs):
        fully_shard(module)
    times: dict[nn.Module, list[float]] = {ours: [], theirs: []}
    optimizers = {model: torch.optim.AdamW(model.parameters()) for model in times}
    for _ in range(_WARM_UP + _STEPS):
        for model, optimizer in optimizers.items():
            dist.barrier()
            start = time.perf_counter()
            model(torch.randn(4, _WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            times[model].append(time.perf_counter() - start)
    return [statistics.median(each[_WARM_UP:]) for each in times.values()]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for tensors in (1260, 5040):
        ours, theirs = measure(tensors)
        if dist.get_rank() == 0:
            print(f"{tensors} tensors: shardpass {ours:.2f} s, FSDP2 {theirs:.2f} s")
    dist.destroy_process_group()
