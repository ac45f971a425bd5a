"""What check_hosts.py runs on each rank: train, save once, and maybe suffer a fault."""

import argparse
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardpass

STEPS, SAVE_BEFORE, FAULT_IN = 6, 3, 4
WIDTH = 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--fault", choices=["cut", "kill"])
parser.add_argument("--timeout", type=float, required=True)
parser.add_argument("--own-group", action="store_true", help="call init_process_group first")
arguments = parser.parse_args()
pending_faults: list[str] = []


def report(event: str, **fields: object) -> None:
    with (arguments.folder / f"events-{os.environ['RANK']}.jsonl").open("a") as file:
        record = {"event": event, "rank": int(os.environ["RANK"]), "time": time.time(), **fields}
        print(json.dumps(record), file=file)


# An operator, so that the fault strikes inside the captured graph, with a gather in flight.
@torch.library.custom_op("hosts_job::tripwire", mutates_args=())
def tripwire(x: Tensor) -> Tensor:
    if pending_faults:
        report("fault")
        if pending_faults.pop() == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        subprocess.run(["ip", "link", "set", os.environ["GLOO_SOCKET_IFNAME"], "down"], check=True)
    return x.clone()


tripwire.register_fake(torch.empty_like)
tripwire.register_autograd(lambda context, grad: grad)


class Block(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x + tripwire(super().forward(x)).tanh()


def train() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(4)))
    shardpass.shard_compile(model, timeout=arguments.timeout, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint, rank = arguments.folder / "checkpoint", dist.get_rank()
    is_saved = (checkpoint / ".metadata").exists()
    start = shardpass.load(checkpoint, model, optimizer)["step"] if is_saved else 0
    for step in range(start, STEPS):
        if not start and step == SAVE_BEFORE:
            shardpass.save(checkpoint, model, optimizer, extra={"step": step})
        if not start and step == FAULT_IN and arguments.fault and rank == dist.get_world_size() - 1:
            pending_faults.append(arguments.fault)
        torch.manual_seed(1000 * step + rank)
        loss = model(torch.randn(8, WIDTH)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report("step", step=step, loss=loss.item(), start=start)


if arguments.own_group:
    dist.init_process_group("gloo")
if arguments.fault == "cut":
    # torchrun would end a host's other ranks at its first error, before they report their own.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    train()
except shardpass.ShardpassError as error:
    report("error", message=str(error))
    raise
dist.destroy_process_group()
