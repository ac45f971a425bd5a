"""The script of docs/tutorial.md: one training loop, unsharded, under shardpass or under FSDP2.

torchrun --standalone --nproc-per-node 2 -m examples.tutorial --shard shardpass
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardpass
from benchmarks.tensor_memory import count_frees_on_all_threads, peak_of_step

VOCABULARY, WIDTH, HEADS, BLOCKS, BATCH, LENGTH, STEPS = 4096, 128, 4, 4, 8, 128, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, inputs, targets):
        x = self.embedding(inputs)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


parser = argparse.ArgumentParser()
parser.add_argument("--shard", choices=["shardpass", "fsdp2"], help="default: one plain process")
parser.add_argument("--memory-budget", help="for each rank, such as 30MiB")
parser.add_argument("--explain", action="store_true", help="print shardpass's plan")
options = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.set_num_threads(1)
count_frees_on_all_threads()

torch.manual_seed(0)
model = LanguageModel()
# The ranks divide one batch among them, so the losses do not depend on their number.
tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1)).chunk(ranks)[rank]
inputs, targets = tokens[:, :-1].clone(), tokens[:, 1:].clone()

if options.shard:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (ranks,))
if options.shard == "shardpass":
    shardpass.shard_compile(model, mesh=mesh, memory_budget=options.memory_budget)
elif options.shard == "fsdp2":
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
losses, seconds = [], []


def step():
    start = time.perf_counter()
    loss = model(inputs, targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
    seconds.append(time.perf_counter() - start)


for _ in range(STEPS):
    step()
median = statistics.median(seconds[2:])
report = shardpass.explain(model) if options.explain else None
peak = peak_of_step(model, optimizer, step)  # one more step, under the profiler

mean = torch.stack(losses) / ranks
if options.shard:
    dist.all_reduce(mean)
if rank == 0:
    print(f"loss {mean[0]:.4f} -> {mean[-1]:.4f}")
    print(f"peak {peak / 2**20:.1f} MiB, step {1000 * median:.0f} ms")
    if report:
        print(report)
if options.shard:
    dist.destroy_process_group()
