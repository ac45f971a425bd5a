"""A kind of node of your own: measure each unit's weights while they are unsharded anyway.

torchrun --standalone --nproc-per-node 2 examples/custom_node.py
"""

import torch
from torch import nn

import shardpass
from shardpass import ir

norms = {}


class WeightNorm(ir.NodeKind):
    """`weight_norm(unit, weights)` notes the norm of the weights that a `wait` has."""

    def run(self, node, executor):
        unit, weights = node.args[0], executor.values[node.args[1]]
        norms[unit] = torch.nn.utils.get_total_norm(weights.values())

    def memory(self, node, ledger):
        ledger.observe(activations=4 * len(ir.weights_of(node.args[1])))

    def time(self, node, clock):
        nbytes = clock.plan.by_name[node.args[0]].nbytes
        clock.spend("compute", node.args[0], nbytes / clock.hardware.memory_bytes_per_second)


weight_norm = WeightNorm("weight_norm")


def measure_weights(graph, context):
    if context.phase == "forward":
        for wait in graph.find_nodes(op="call_function", target=ir.wait):
            with graph.inserting_after(wait):
                graph.call_function(weight_norm, (wait.args[0].args[0], wait))


if __name__ == "__main__":
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    shardpass.shard_compile(model, policy=nn.Linear, passes=[measure_weights])
    model(torch.randn(8, 64, device=model[0].weight.device)).square().mean().backward()
    if torch.distributed.get_rank() == 0:
        print(shardpass.explain(model))
        print({unit: round(norm.item(), 3) for unit, norm in norms.items()})
