"""Activation checkpointing inside a graph: the recompute is traced into backward."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from shardpass.compat import tree_leaves, tree_map_only
from shardpass.passes.compat import schema_of
from shardpass.passes.ir.aliasing import draws_numbers, is_random
from shardpass.passes.ir.graphs import nodes_from
from shardpass.passes.ir.rng import rng_state, swap_rng_state
from shardpass.runtime.compat import version_of

from . import compat
from .dynamo_graphs import graph_modules


def run_checkpointed(body: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False, context_fn=compat.context_fn_of(body))


def rewrite_checkpoints(module: fx.GraphModule, inputs: Sequence[Any] = ()) -> None:
    """Dynamo's node only tags ops for AOTAutograd's partitioner. Make it checkpoint for real."""
    target = compat.tag_activation_checkpoint
    for inner in graph_modules(module):
        for node in inner.graph.find_nodes(op="call_function", target=target):
            node.target, node.kwargs = run_checkpointed, {}
            inner.recompile()


def trace_checkpointed(
    body: Callable[..., Any], args: tuple[Any, ...], device: torch.device, context_fn: Any
) -> Any:
    """Like `run_checkpointed`, with the handling of random numbers visible to the tracer."""
    state = rng_state(device)
    state_node = compat.newest_node()
    is_seeded = False  # until forward has run

    def run(*args: Any) -> Any:
        if not is_seeded:
            return body(*args)
        outer = swap_rng_state(state, device)
        try:
            return body(*args)
        finally:  # checkpointing stops a recompute early, with an exception
            swap_rng_state(outer, device)

    contexts = context_fn if context_fn is noop_context_fn else partial(_for_tracing, context_fn)
    result = checkpoint(
        run, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts
    )
    is_seeded = any(map(is_random, nodes_from(state_node.next)))
    if not is_seeded:
        state_node.graph.erase_node(state_node)
    return result


def _for_tracing(context_fn: Any) -> tuple[Any, Any]:
    """While it is traced, PyTorch's selective checkpoint keeps all, and leaves the rest to AOT."""
    contexts = context_fn()
    if (policy := getattr(contexts[0], "policy_fn", None)) is None:
        return contexts
    kept: dict[Any, deque[Any]] = defaultdict(deque)
    return _Selecting(kept, policy), _Selecting(kept, None)


class _Selecting(compat.TorchDispatchMode):
    """With a policy, keeps the results that it picks. Without, hands them out in the same order."""

    def __init__(self, kept: dict[Any, deque[Any]], policy: Any) -> None:
        super().__init__()
        self._kept, self._policy = kept, policy

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "shardpass") or op.is_view or schema_of(op).is_mutable:
            return op(*args, **kwargs)
        if self._policy is None:
            results = self._kept[op].popleft() if self._kept[op] else None
            draws = draws_numbers(op, args, kwargs)  # to skip it would change the later ones
            if results is None or draws or any(version_of(t) != v for t, v in results[1]):
                return op(*args, **kwargs)
            return tree_map_only(Tensor, Tensor.detach, results[0])
        result = op(*args, **kwargs)
        choice = self._policy(compat.selective_context(result), op, *args, **kwargs)
        is_kept = choice is True or getattr(choice, "name", "").endswith("_SAVE")
        tensors = (each for each in tree_leaves(result) if isinstance(each, Tensor))
        self._kept[op].append((result, [(t, version_of(t)) for t in tensors]) if is_kept else None)
        return result
