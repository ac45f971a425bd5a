"""A weight's buffer is reused after its free, so nothing may keep a view of it."""

from __future__ import annotations

import torch

from shardpass.passes.ir.aliasing import is_understood, memory_roots
from shardpass.passes.ir.partition import Halves
from shardpass.passes.ir.region import RegionContext


def copy_escaping_weights(halves: Halves, context: RegionContext) -> None:
    """A graph's caller, and any operator that is not understood, gets a copy of a weight."""
    for graph in filter(None, (halves.forward, halves.backward)):
        roots = memory_roots(graph)
        for node in [n for n in graph.nodes if n.op == "output" or not is_understood(n)]:
            for value in [n for n in node.all_input_nodes if "weight" in roots[n].meta]:
                if isinstance(example := value.meta.get("val"), torch.Tensor):
                    with graph.inserting_before(node):
                        copy = graph.call_function(torch.ops.aten.clone.default, (value,))
                    copy.meta.update(val=example.clone(), module=node.meta.get("module", ""))
                    node.replace_input_with(value, copy)
