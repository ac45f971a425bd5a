"""Tensor-parallel weights in Dynamo's graphs. The trace gets plain parts, and no DTensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh

from shardpass.compat import spec_of
from shardpass.options import Settings
from shardpass.sharding.tensor_parallel import distribute, stand_in_of

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def compile_on_parts(
    backend: Backend, module: fx.GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    """Make each DTensor inside the graph, where tracing turns it into collectives on parts.

    Dynamo guards the layout of meshes and DTensors, so both are constants of its graph.
    """
    if all(stand_in_of(value) is value for value in inputs):
        return backend(module, inputs)
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        if stand_in_of(value) is not value:
            users = list(node.users)
            with graph.inserting_before(body):
                full = graph.call_function(_distributing(spec_of(value)), (node,))
            for user in users:
                user.replace_input_with(node, full)
        elif isinstance(value, DeviceMesh):
            with graph.inserting_before(body):
                node.replace_all_uses_with(graph.call_function(_constant(value)))
    module.recompile()
    compiled = backend(module, [_plain(value) for value in inputs])

    def run(*inputs: Any) -> Any:
        return compiled(*map(_plain, inputs))

    return run


def _plain(value: Any) -> Any:
    # Dynamo passes a value for each placeholder that is left, so a mesh keeps its unread one.
    return 0 if isinstance(value, DeviceMesh) else stand_in_of(value)


def _constant(value: DeviceMesh) -> Callable[[], DeviceMesh]:
    def mesh() -> DeviceMesh:
        return value

    return mesh


def _distributing(spec: Any) -> Callable[[Tensor], Tensor]:
    def as_dtensor(part: Tensor) -> Tensor:
        return distribute(part, spec)

    return as_dtensor
