"""How a rank's connections, and its work on the whole model, grow with the number of ranks.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.growth

Prints one row of a table. Times are the slowest rank's own CPU seconds, which leave out the time
that it waits for a core, so there may be more ranks than cores.
"""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

import shardpass

_WIDTH, _BLOCKS = 512, 14  # 29.4M parameters


def block() -> nn.Module:
    up, down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
    return nn.Sequential(nn.LayerNorm(_WIDTH), up, nn.GELU(), down)


def connections() -> int:
    found = psutil.Process().net_connections("tcp")
    return sum(each.status == psutil.CONN_ESTABLISHED for each in found)


def cpu_seconds_of(action: Callable[..., object], *args: Any) -> float:
    dist.barrier()
    start = time.process_time()
    action(*args)
    return time.process_time() - start


@torch.no_grad()
def write_back(model: nn.Module) -> None:
    with shardpass.gathered(model, writeback=True):
        for param in model.parameters():
            param.mul_(0.5)


def measure(folder: str) -> dict[str, float]:
    with torch.device("meta"):
        model = nn.Sequential(*(block() for _ in range(_BLOCKS)))
    before = connections()
    shardpass.shard_compile(model)
    optimizer = torch.optim.AdamW(model.parameters())
    seconds = {"materialize": cpu_seconds_of(shardpass.materialize, model)}
    model(torch.randn(4, _WIDTH)).square().mean().backward()
    optimizer.step()
    seconds["full_state_dict"] = cpu_seconds_of(shardpass.full_state_dict, model)
    seconds["writeback"] = cpu_seconds_of(write_back, model)
    seconds["save"] = cpu_seconds_of(shardpass.save, folder, model, optimizer)
    return {"connections": connections() - before, **seconds}


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        figures = measure(folder[0])
        most = torch.tensor(list(figures.values()))
        dist.all_reduce(most, dist.ReduceOp.MAX)
    if not dist.get_rank():
        opened, *seconds = most.tolist()
        row = dist.get_world_size(), int(opened), *(f"{each:.2f} s" for each in seconds)
        for cells in (("ranks", *figures), ["---"] * len(row), row):
            print("|", " | ".join(map(str, cells)), "|")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
