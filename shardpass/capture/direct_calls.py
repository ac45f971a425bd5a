"""Calls a region's operators in the way that costs the host least.

`torch.ops` packs each argument for a call by schema. `x.view(2, 3)` reaches the same kernel in a
third of the time, and on a small model most operators take less than either.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import schema_of
from shardpass.passes.ir.aliasing import memory_roots, written_by
from shardpass.passes.ir.graphs import copy_of
from shardpass.passes.ir.sizes import is_number

from . import compat

aten = torch.ops.aten
#: Each has a method of its name, which takes the schema's arguments and picks this overload.
METHODS = frozenset(
    {
        *(aten.view.default, aten.expand.default, aten.permute.default, aten.t.default),
        *(aten.transpose.int, aten.select.int, aten.unsqueeze.default, aten.squeeze.dim),
        *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
        *(aten.pow.Tensor_Scalar, aten.rsqrt.default, aten.tanh.default, aten.clone.default),
        *(aten.mm.default, aten.bmm.default, aten.addmm.default),
        *(aten.sum.dim_IntList, aten.mean.dim),
    }
)
_TAKE_A_SHAPE = ("view", "expand", "permute")


def with_direct_calls(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """What a region's module computes, operator for operator."""
    graph = copy_of(module.graph)
    for node in list(graph.nodes):
        first = node.args[0] if node.target in METHODS else None
        if isinstance(first, fx.Node) and isinstance(first.meta.get("val"), Tensor):
            name, args = schema_of(node.target).name.removeprefix("aten::"), node.args
            if name in _TAKE_A_SHAPE and len(args) == 2 and args[1]:
                args = (first, *args[1])
            with graph.inserting_before(node):
                call = graph.call_method(name, args, node.kwargs)
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)
        elif node.op == "call_function":
            node.target = compat.without_python_frame(node.target)
    return compat.boxed_module(module, graph, "Region").forward


def only_computes(graph: fx.Graph) -> bool:
    """Whether it runs nothing but ATen's operators, and changes none of its inputs."""
    roots = memory_roots(graph)
    for node in graph.nodes:
        schema = schema_of(node.target)
        is_aten = schema is not None and schema.name.startswith("aten::")
        is_getter = getattr(node.target, "__name__", "") == "getitem"
        if node.op.startswith("call") and not (is_aten or is_getter or is_number(node)):
            return False
        if any(roots[written].op != "call_function" for written in written_by(node)):
            return False
    return True
