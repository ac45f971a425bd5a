"""What PyTorch can tell about the nodes of a trace that have no schema.

A node that gets no `meta["writes"]` here is taken to write to all that it is given.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, fx

from shardpass.passes.ir.aliasing import memory_roots, operands_of, writers_of

from . import compat

# In Triton's IR: what reaches memory in a way that PyTorch's analysis does not follow.
_UNTRACKED = re.compile(r"tt\.int_to_ptr|tt\.descriptor_(reduce|scatter)|pure = false")
# These compute their results with the graphs that they are given, and do nothing else.
_CONTROL_FLOW = frozenset(
    {
        *("cond", "while_loop", "while_loop_stack_output", "scan", "associative_scan", "map_impl"),
        *("flex_attention", "flex_attention_backward", "invoke_subgraph", "out_dtype"),
    }
)


def describe_kernels(module: fx.GraphModule) -> None:
    known: dict[str, tuple[list[str], bool]] = {}
    for node in module.graph.nodes:
        if node.target is compat.triton_kernel:
            _describe_triton_kernel(node, known)
        elif compat.higher_order_name(node.target) in _CONTROL_FLOW:
            bodies = [getattr(module, n.target) for n in node.all_input_nodes if n.op == "get_attr"]
            if not any(_writes_an_input(b) for b in bodies if isinstance(b, fx.GraphModule)):
                node.meta["writes"] = ()


def _describe_triton_kernel(node: fx.Node, known: dict[str, tuple[list[str], bool]]) -> None:
    launch: Any = node.kwargs
    kernel, constants = compat.triton_kernel_of(launch)
    values: Any = fx.map_arg(launch["kwargs"], lambda source: source.meta["val"])
    kinds = {name: v.dtype if isinstance(v, Tensor) else type(v) for name, v in values.items()}
    descriptors = launch["tma_descriptor_metadata"]
    if (key := repr((id(kernel), constants, kinds, descriptors))) not in known:
        try:
            code = compat.triton_ir(kernel, {**values, **constants}, descriptors)
            names = [] if _UNTRACKED.search(code) else compat.triton_writes(launch, values)
            known[key] = names, "tt.dot" in code
        except Exception:  # as without a driver, or for an argument that it cannot describe
            known[key] = [], True
    names, has_matmul = known[key]
    if names:  # no kernel is launched to write nothing
        written = {launch["kwargs"][name] for name in names}
        places = tuple(at for at, each in enumerate(operands_of(node)) if each in written)
        node.meta.update(writes=places, is_kernel=True, has_matmul=has_matmul)


def _writes_an_input(body: fx.GraphModule) -> bool:
    describe_kernels(body)
    written = writers_of(body.graph.nodes, memory_roots(body.graph))
    return any(root.op == "placeholder" for root in written)
