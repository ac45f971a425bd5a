"""Run with: torchrun --standalone --nproc-per-node 2 examples/muon.py"""

import torch
import torch.distributed as dist
from torch import nn

import shardpass

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(4)))
shardpass.shard_compile(model)
# Each matrix is sent to one rank, orthogonalised there, and sent back.
optimizers = [
    torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.05),
    torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2]),
]

torch.manual_seed(dist.get_rank())
for step in range(40):
    x = torch.randn(64, 32, device=model[0][0].weight.device) / 4
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
