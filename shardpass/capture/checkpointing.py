"""Activation checkpointing inside a graph: the recompute is traced into backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from shardpass.passes.ir.aliasing import is_random
from shardpass.passes.ir.region import RandomState

from . import compat


def get_rng_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_rng_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@torch.library.custom_op("shardpass::rng_state", mutates_args=())
def rng_state(device: torch.device) -> Tensor:
    return get_rng_state(device)


@torch.library.custom_op("shardpass::swap_rng_state", mutates_args=())
def swap_rng_state(state: Tensor, device: torch.device) -> Tensor:
    """Set the generator's state, and return the one that it had."""
    previous = get_rng_state(device)
    set_rng_state(state, device)
    return previous


@rng_state.register_fake
@swap_rng_state.register_fake
def _fake_state(*args: Any) -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


RANDOM_STATE = RandomState(
    torch.ops.shardpass.rng_state.default,
    torch.ops.shardpass.swap_rng_state.default,
    torch.get_rng_state().nbytes,
)


def run_checkpointed(body: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)


def rewrite_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo's node only tags ops for AOTAutograd's partitioner. Make it checkpoint for real."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            target = compat.tag_activation_checkpoint
            for node in inner.graph.find_nodes(op="call_function", target=target):
                node.target, node.kwargs = run_checkpointed, {}
                inner.recompile()


def trace_checkpointed(
    body: Callable[..., Any], args: tuple[Any, ...], device: torch.device
) -> Any:
    """Like `run_checkpointed`, with the handling of random numbers visible to the tracer."""
    graph = compat.graph_being_traced()
    state = rng_state(device)
    state_node = next(iter(reversed(graph.nodes)))
    is_seeded: bool | None = None

    def run(*args: Any) -> Any:
        if not is_seeded:
            return body(*args)
        outer = swap_rng_state(state, device)
        try:
            return body(*args)
        finally:  # checkpointing stops a recompute early, with an exception
            swap_rng_state(outer, device)

    result = checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
    node, is_seeded = state_node, False
    while (node := node.next).op != "root":
        is_seeded |= is_random(node)
    if not is_seeded:
        graph.erase_node(state_node)
    return result
