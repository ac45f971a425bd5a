"""A loss that combines the model's output with its parameters as they are outside a call.

Such a loss is a DTensor, which takes a plain scalar to be the same on all ranks. Left alone, its
backward would hand DTensors to plain operators, and give a parameter this rank's gradient instead
of the average. Hooks mend both, on the edges where the two kinds of value meet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from shardpass import compat
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.compat import local_of
from shardpass.runtime.engine import Engine
from shardpass.runtime.shards import Shard

from .compat import (
    around_backward,
)
from .owners import OWNERS, session_on

_MAKE_DTENSORS = ("_DistributeBackward", "_FromTorchTensorBackward")
_MAKE_PLAIN_TENSORS = ("_DeliverBackward", "_GraphBackward", "_ToTorchTensorBackward")

_Mend = Callable[[DTensor], Tensor]


class _Kind(Enum):
    """What an autograd node's results are made of."""

    PLAIN = auto()
    SHARDED = auto()
    MIXED = auto()


@cache
def watch_losses() -> None:
    around_backward(_mended)


@contextmanager
def _mended(roots: Sequence[Any]) -> Iterator[None]:
    losses = [root for root in roots if isinstance(root, DTensor) and session_on(root.device_mesh)]
    kinds = _kinds(loss.grad_fn for loss in losses if loss.grad_fn)
    # A sum hands one gradient to all its terms, and they share its collective.
    average = cache(_average)
    with ExitStack() as hooks:
        for node, kind in kinds.items():
            if kind is not _Kind.PLAIN and not _is_source(node):
                mends = [_mend_for(edge, kind, kinds, average) for edge in node.next_functions]
                if any(mends):
                    hooks.enter_context(node.register_hook(partial(_apply, mends)))
        leaves = {id(node.variable): node for node in kinds if hasattr(node, "variable")}
        for engine in {engine for owner in OWNERS.values() for engine in owner.engines()}:
            for shard in engine.shards.values():
                if node := leaves.get(id(shard.param)):
                    hooks.enter_context(node.register_prehook(partial(_arrive, engine, shard)))
        yield


def _arrive(engine: Engine, shard: Shard, grads: tuple[Any]) -> tuple[Tensor | None]:
    """Lay a parameter's gradient out as the parameter is. Under `no_sync` it may have to wait."""
    if grads[0] is None:
        return grads
    grad = grads[0].redistribute(placements=compat.spec_of(shard.param).placements)
    return (None if engine.add_to_held(shard, local_of(grad).detach()) else grad,)


def _kinds(roots: Iterable[Any]) -> dict[Any, _Kind]:
    kinds: dict[Any, _Kind] = {}
    stack = list(roots)
    while stack:
        node = stack[-1]
        inputs = [each for each, _ in node.next_functions if each is not None]
        if _is_source(node):
            kinds[node] = _Kind.SHARDED
        elif not inputs or node.name() in _MAKE_PLAIN_TENSORS:
            kinds[node] = _Kind.PLAIN
        elif unknown := [each for each in inputs if each not in kinds]:
            stack += unknown
            continue
        else:
            found = {kinds[each] for each in inputs}
            kinds[node] = found.pop() if len(found) == 1 else _Kind.MIXED
        stack.pop()
    return kinds


def _is_source(node: Any) -> bool:
    return isinstance(getattr(node, "variable", None), DTensor) or node.name() in _MAKE_DTENSORS


def _is_scalar(edge: tuple[Any, int]) -> bool:
    return edge[0] is None or math.prod(compat.result_shape(*edge)) == 1


def _mend_for(
    edge: tuple[Any, int], consumer: _Kind, kinds: dict[Any, _Kind], average: _Mend
) -> _Mend | None:
    node = edge[0]
    if node is None or kinds[node] is _Kind.MIXED:
        return None
    if kinds[node] is _Kind.PLAIN:
        return DTensor.full_tensor
    if not _is_scalar(edge):
        return partial(_average_if_whole, average) if consumer is _Kind.MIXED else None
    # Only the last scalar on the way is averaged: a constant before it may differ by rank too.
    is_last = _is_source(node) or not all(map(_is_scalar, node.next_functions))
    return average if is_last else None


def _apply(mends: list[_Mend | None], grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(
        mend(grad) if mend and isinstance(grad, DTensor) else grad
        for mend, grad in zip(mends, grads, strict=True)
    )


def _average(grad: DTensor) -> Tensor:
    mesh = grad.device_mesh
    terms = DTensor.from_local(grad.full_tensor() / mesh.size(), mesh, [Partial()] * mesh.ndim)
    return terms.redistribute(placements=[Replicate()] * mesh.ndim)


def _average_if_whole(average: _Mend, grad: DTensor) -> Tensor:
    if not all(placement.is_replicate() for placement in grad.placements):
        raise ShardpassError(
            f"The loss combines the model's output with a parameter of shape {tuple(grad.shape)} "
            "outside the model, where each rank has only its rows. Use shardpass.unshard(param) "
            "there."
        )
    return average(grad)
