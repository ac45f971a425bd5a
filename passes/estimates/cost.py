"""The cost model: how long one operator takes."""

from __future__ import annotations

import operator

from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from shardpass.passes.ir.aliasing import (
    aliased_input,
    is_kernel,
    named_arguments,
    operands_of,
    written_by,
)
from shardpass.passes.ir.attention import attention_backward
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.region import Program, Region
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.ir.zero_rows import mm_of_rows, mm_over_rows

from .hardware import Hardware

# What it takes Python and the dispatcher to issue one operator.
_SECONDS_PER_OPERATOR = 5e-6


def region_seconds(
    program: Program, numbers: tuple[tuple[int, int], ...], hardware: Hardware
) -> dict[Region, float]:
    if (numbers, hardware) not in program.estimates:
        sizes = Sizes(program.graphs.forward, dict(numbers))
        program.estimates[numbers, hardware] = {
            region: sum(operator_seconds(node, sizes, hardware) for node in region.nodes)
            for cut in filter(None, (program.forward, program.backward))
            for region in cut.regions
        }
    return program.estimates[numbers, hardware]


def model_flops(graphs: GraphPair, numbers: tuple[tuple[int, int], ...]) -> int:
    """The arithmetic of a trace before any pass, as utilization counts it."""
    sizes = Sizes(graphs.forward, dict(numbers))
    nodes = (node for graph in graphs for node in graph.nodes)
    return sum(_flops(node, _inputs(node), sizes) for node in nodes if node.op == "call_function")


def operator_seconds(node: fx.Node, sizes: Sizes, hardware: Hardware) -> float:
    """An operator is bound by its arithmetic or by the memory that it touches."""
    if node.op != "call_function" or node.target is operator.getitem:
        return 0.0
    if "tiles" in node.meta:
        # Each tile reads the weights, and issues the operators, once more.
        more = node.meta["tiles"].count(sizes.of(node.meta["length"])) - 1
        matmuls = (each for each in node.meta["inner"] if "mm" in str(each.target))
        smallest = (min(map(sizes.allocated, _operands(each))) for each in matmuls)
        again = sum(smallest) * more
        issuing = _SECONDS_PER_OPERATOR * len(node.meta["inner"]) * more
        inner = sum(operator_seconds(each, sizes, hardware) for each in node.meta["inner"])
        return inner + issuing + again / hardware.memory_bytes_per_second
    outputs = tensors_of(node)
    if is_kernel(node):  # whose arithmetic is not known
        touched = sum(sizes.numel(t) * t.itemsize for n in operands_of(node) for t in tensors_of(n))
        return _SECONDS_PER_OPERATOR + touched / hardware.memory_bytes_per_second
    if not outputs or (aliased_input(node) and not written_by(node)):
        return _SECONDS_PER_OPERATOR
    inputs = _inputs(node)
    touched = sum(sizes.numel(tensor) * tensor.itemsize for tensor in (*inputs, *outputs))
    speedup = hardware.narrow_speedup if inputs and inputs[0].itemsize <= 2 else 1.0
    return _SECONDS_PER_OPERATOR + max(
        _flops(node, inputs, sizes) / (hardware.flops_per_second * speedup),
        touched / hardware.memory_bytes_per_second,
    )


def _inputs(node: fx.Node) -> list[Tensor]:
    return [tensor for arg in node.args if isinstance(arg, fx.Node) for tensor in tensors_of(arg)]


def _operands(matmul: fx.Node) -> list[Tensor]:
    return [
        tensor for node in (matmul, *matmul.all_input_nodes[-2:]) for tensor in tensors_of(node)
    ]


def _flops(node: fx.Node, inputs: list[Tensor], sizes: Sizes) -> int:
    """By PyTorch's own formulas, which lack grouped matmuls, CPU attention and causal masks."""
    name = str(node.target)
    if node.target in (mm_of_rows, mm_over_rows):  # as if no row were zero
        return 2 * sizes.numel(inputs[0]) * sizes.shape(inputs[1])[-1]
    if "grouped_mm" in name:  # each row meets one expert's matrix; a fused backward does two
        matmuls = 2 if "backward" in name else 1
        return 2 * matmuls * sizes.numel(inputs[0]) * sizes.shape(inputs[1])[-1]
    if "scaled_dot_product" in name or node.target is attention_backward:
        # Forward is two matmuls of queries by keys. Backward, which takes a gradient first, five.
        matmuls, (query, key) = (5, inputs[1:3]) if "backward" in name else (2, inputs[:2])
        if node.target is attention_backward:  # which runs forward again
            matmuls += 2
        flops = 2 * matmuls * sizes.numel(query) * sizes.shape(key)[-2]
        is_causal = named_arguments(node.target, node.args, node.kwargs).get("is_causal")
        return flops // 2 if is_causal else flops
    if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        args, kwargs, result = fx.map_arg((node.args, node.kwargs, node), sizes.example)
        return formula(*args, **kwargs, out_val=result)
    return 0
