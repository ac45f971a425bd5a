"""A long run with changing lengths: memory must stay flat, and compiles must stop.

torchrun --standalone --nproc-per-node 2 benchmarks/soak.py
"""

import argparse
import random
import resource
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardpass
from shardpass.execution.model import state_of


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=2, vocab_size=512, **sizes)
    model = shardpass.shard_compile(LlamaForCausalLM(config))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    lengths = random.Random(dist.get_rank())
    for step in range(1, steps + 1):
        tokens = torch.randint(config.vocab_size, (2, lengths.randint(8, 128)))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(steps // 10, 1) == 0 and dist.get_rank() == 0:
            compiles = state_of(model, "soak").compiler.captures
            print(f"step {step:5}  {resident_mib():7.1f} MiB resident  {compiles} compiles")


if __name__ == "__main__":
    main()
