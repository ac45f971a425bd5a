"""The rewrites of Dynamo's graph, in order, and the names by which any rewrite is turned off."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.errors import ShardpassError
from shardpass.options import Settings
from shardpass.passes.pipeline import OPTIONAL, name_of
from shardpass.passes.transforms.rounds import route_in_rounds

from . import compat
from .causal_masks import drop_causal_masks
from .checkpointing import rewrite_checkpoints
from .experts import send_tokens
from .heads import defer_logits
from .split_weights import Backend, compile_on_parts
from .stand_in import StandIn


def _in_place(edit: Callable[[fx.GraphModule, Sequence[Any]], None]) -> Callable[..., Any]:
    @wraps(edit)
    def rewrite(rest: Backend, module: fx.GraphModule, inputs: Any, settings: Settings) -> Any:
        edit(module, inputs)
        return rest(module, inputs)

    return rewrite


def inherit_grad_mode(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Dynamo wraps a custom Function's backward in `no_grad`, which loses its second derivative."""
    for name, inner in module.named_modules():
        if name.rpartition(".")[2].startswith("bwd_body"):
            switches = inner.graph.find_nodes(op="call_function", target=compat.set_grad_enabled)
            for node in (*switches[:1], *switches[1:][-1:]):
                inner.graph.erase_node(node)
            inner.recompile()


def expose_data_assignments(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """2.14 makes `weight.data = ...` an operator of its own, which a stand-in would miss."""
    if (target := getattr(torch.ops.aten, "shallow_copy_data_", None)) is None:
        return
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in module.graph.find_nodes(op="call_function", target=target):
        holder = node.args[0]
        while holder.target is _assign_data:  # Dynamo goes on with the last assignment's result
            holder = holder.args[0]
        if isinstance(values.get(holder), StandIn):
            node.target = _assign_data
            module.recompile()


def _assign_data(weight: Any, value: Tensor) -> Tensor:
    weight.data.set_(value.detach())
    return weight


#: Each is given a backend that applies the later ones, and may call it for more than one graph.
GRAPH_REWRITES: list[Callable[..., Any]] = [
    compile_on_parts,
    _in_place(rewrite_checkpoints),
    _in_place(inherit_grad_mode),
    _in_place(expose_data_assignments),
    defer_logits,
    drop_causal_masks,
]
#: This one comes last, with the trace, which is made again without it if it fails.
SEND_TOKENS = name_of(send_tokens)
ROUNDS = name_of(route_in_rounds)
#: Without it the model runs eagerly, and only the passes on the graphs of its gathers are left.
CAPTURE = "capture"
#: To turn one of these off takes another trace.
BEFORE_THE_TRACE = (name_of(defer_logits), name_of(drop_causal_masks), SEND_TOKENS, ROUNDS)


def with_rewrites(backend: Backend, settings: Settings, disabled: Collection[str]) -> Backend:
    for rewrite in reversed(GRAPH_REWRITES):
        if name_of(rewrite) not in disabled:
            backend = partial(rewrite, backend, settings=settings)
    return backend


def switches(settings: Settings) -> list[str]:
    """All that `disable` takes. A captured graph would be wrong without the other rewrites."""
    return [*map(name_of, (*settings.passes, *OPTIONAL)), *BEFORE_THE_TRACE, CAPTURE]


def checked_switches(names: str | Collection[str] | None, settings: Settings) -> frozenset[str]:
    disabled = frozenset([names] if isinstance(names, str) else names or ())
    if unknown := sorted(disabled - set(switches(settings))):
        raise ShardpassError(
            f"disable has {unknown[0]!r}, which is no rewrite that can be turned off. Use any of "
            f"{', '.join(switches(settings))}."
        )
    if CAPTURE in disabled and settings.fullgraph:
        raise ShardpassError(f"fullgraph=True needs {CAPTURE!r}. Leave it out of disable.")
    return disabled
