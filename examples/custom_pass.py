"""A pass of your own: start the gather of a large head early enough to hide it.

torchrun --standalone --nproc-per-node 2 examples/custom_pass.py
"""

import torch
from torch import nn

import shardpass
from shardpass import ir


def gather_early(unit, regions_ahead):
    def move_gather(graph, context):
        if context.phase != "forward":
            return
        regions = []
        for node in list(graph.nodes):
            if node.op == "call_module":
                regions.append(node)
            elif node.target is ir.wait and unit in ir.units_of(node) and regions:
                gather = node.args[0]
                regions[-regions_ahead:][0].prepend(gather)

    return move_gather


if __name__ == "__main__":
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)), nn.Linear(64, 1024))
    shardpass.shard_compile(model, policy=nn.Linear, passes=[gather_early("6", regions_ahead=4)])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(8, 64, device=model[0].weight.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(shardpass.explain(model))
