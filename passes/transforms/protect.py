"""A weight's buffer is reused after its free, so nothing may keep a view of it."""

from __future__ import annotations

import torch

from shardpass.passes.ir.aliasing import is_understood, memory_roots
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import example

from .editing import clone_before


def copy_escaping_weights(graphs: GraphPair, context: RegionContext) -> None:
    """A graph's caller, and any operator that is not understood, gets a copy of a weight."""
    for graph in graphs:
        roots = memory_roots(graph)
        for node in [n for n in graph.nodes if n.op == "output" or not is_understood(n)]:
            for value in [n for n in node.all_input_nodes if "weight" in roots[n].meta]:
                if isinstance(example(value), torch.Tensor):
                    node.replace_input_with(value, clone_before(node, value))
