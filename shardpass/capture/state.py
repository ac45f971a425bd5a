"""What a graph reads beside activations and weights, and what may change before it reads it again.

Autograd makes users leave alone what it has saved, and nothing else. Recompute reads more than
that, so it has to keep the values that forward saw.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardpass.passes.ir.aliasing import memory_roots
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.sizes import tensors_of, traced_bytes

from . import compat

# Each block gets the same arguments, such as a mask, so only those are copied that are this many
# times smaller than its input, or have at most these bytes. Autograd's check guards the others.
_SMALLER, _FEW_BYTES = 16, 2**12
_SMALL_STATE = 2**16


def mark_what_may_change(
    graphs: GraphPair, inputs: Sequence[Any], differentiable: Collection[int]
) -> None:
    """Set `meta["may_change"]` on the tensors that other code can reach, and may write to."""
    roots = memory_roots(graphs.forward)
    saved = {roots[node] for node in graphs.saved}
    nodes = zip(graphs.forward.find_nodes(op="placeholder"), inputs, strict=True)
    tensors = {node: value for node, value in nodes if isinstance(value, Tensor)}
    activations = [
        n for n, value in tensors.items() if value.requires_grad and "weight" not in n.meta
    ]
    # A graph that takes no activation is the first of its call, and so copies for itself alone.
    limit = max(map(traced_bytes, activations), default=float("inf")) / _SMALLER
    for node, value in tensors.items():
        if value.requires_grad:
            continue
        if "weight" in node.meta:  # a frozen vector may be a statistic, as a router's bias is
            may_change = value.ndim <= 1
        elif compat.is_argument(value):
            may_change = node not in saved and traced_bytes(node) <= max(limit, _FEW_BYTES)
        else:
            may_change = True
        if may_change:
            node.meta["may_change"] = True
    results = {at: roots[n] for at, n in enumerate(graphs.results) if isinstance(n, fx.Node)}
    relied_on = saved & {results[at] for at in differentiable}
    for root in filter(tensors_of, {*results.values()} - relied_on - {*tensors}):
        root.meta["may_change"] = True


def small_state(forward: fx.Graph) -> set[int]:
    """The inputs that may change, and that cost next to nothing to copy in every call."""
    return {
        node.meta["input"]
        for node in forward.find_nodes(op="placeholder")
        if "may_change" in node.meta and "weight" not in node.meta
        if traced_bytes(node) <= _SMALL_STATE
    }


class Numerics(NamedTuple):
    """The process-wide settings that decide what an operator computes."""

    default_dtype: torch.dtype
    #: Of float32 matmuls and convolutions, for each backend.
    precisions: tuple[str, ...]

    @staticmethod
    def current() -> Numerics:
        return Numerics(torch.get_default_dtype(), compat.float32_precisions())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """For work that belongs to a forward, and runs after it."""
        outer = Numerics.current()
        self._set()
        try:
            yield
        finally:
            outer._set()

    def _set(self) -> None:
        current = Numerics.current()
        if self.default_dtype != current.default_dtype:
            torch.set_default_dtype(self.default_dtype)
        if self.precisions != current.precisions:
            compat.set_float32_precisions(self.precisions)
