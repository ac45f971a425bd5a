"""Pretrain a small mixture of experts from the meta device, with tokens that travel to experts.

torchrun --standalone --nproc-per-node 4 examples/experts.py results/experts
torchrun --standalone --nproc-per-node 2 examples/experts.py results/experts   # resumes
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import shardpass

STEPS_PER_RUN, LEARNING_RATE = 4, 0.01
CONFIG = Qwen3MoeConfig(
    vocab_size=64,
    hidden_size=32,
    moe_intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    num_experts=8,
    num_experts_per_tok=2,
    use_cache=False,
)


def batch(step: int) -> torch.Tensor:
    """For all ranks together: rows that count upwards."""
    starts = torch.randint(64, (8, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(16)) % CONFIG.vocab_size


def main(folder: Path) -> list[float]:
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(CONFIG)
    shardpass.shard_compile(model, expert_parallel=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)

    if (folder / ".metadata").exists():
        start = shardpass.load(folder, model, optimizer)["step"]
    else:
        shardpass.materialize(model, seed=0)
        start = 0

    losses = []
    for step in range(start, start + STEPS_PER_RUN):
        ids = batch(step).chunk(dist.get_world_size())[dist.get_rank()].to(model.device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")

    shardpass.save(folder, model, optimizer, extra={"step": start + STEPS_PER_RUN})
    return losses


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results/experts"))
