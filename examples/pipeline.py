"""A pipeline of two stages, each sharded over the other ranks.

torchrun --standalone --nproc-per-node 4 examples/pipeline.py
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardpass

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("pp", "dp"))
index = mesh["pp"].get_local_rank()

torch.manual_seed(0)
layers = [(f"layer{n}", nn.Sequential(nn.Linear(16, 16), nn.Tanh())) for n in range(4)]
# Layers keep the names that they have in the whole model, so a checkpoint fits any split.
model = nn.Sequential(OrderedDict(layers[2 * index : 2 * index + 2]))
shardpass.shard_compile(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

device = next(model.parameters()).device
stage = PipelineStage(model, index, 2, device, group=mesh["pp"].get_group())
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)

torch.manual_seed(mesh["dp"].get_local_rank())
for step in range(20):
    inputs, losses = torch.randn(64, 16, device=device), []
    if stage.is_first:
        schedule.step(inputs)
    else:
        schedule.step(target=inputs[:, :1].tanh().expand(-1, 16), losses=losses)
    shardpass.clip_grad_norm_(model.parameters(), 1.0)  # by the norm of both stages
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"step {step}: loss {sum(losses).item() / len(losses):.3f}")

dist.destroy_process_group()
