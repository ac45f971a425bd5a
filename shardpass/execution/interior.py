"""Results of a graph from which it computed other results, such as logits beside a loss.

A traced backward goes straight past them. If the user watches one, with a hook or by asking for its
gradient, backward takes the way through it, on a replay of forward.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.runtime.compat import version_of

from .attachment import own_backward
from .replay import Replay

Cuts = dict[int, Tensor | None]


class InteriorResults:
    def __init__(self, upstream: Mapping[int, tuple[int, ...]]) -> None:
        self._upstream = upstream
        self._exposed: dict[int, tuple[weakref.ref[Tensor], int, dict[int, Any]]] = {}
        #: The backward pass that is running, and its replay if it needs one.
        self._task = -1
        self._replay: Replay | None = None
        self._of_inputs: dict[int, Tensor] = {}

    def expose(self, results: list[Any], replay: Callable[[Cuts], Replay]) -> None:
        """Give each result edges to those that it came from."""
        interior = {position for positions in self._upstream.values() for position in positions}
        for position, before in self._upstream.items():
            route = partial(self._route, replay, position)
            exposed = _Exposed.apply(route, results[position], *(results[p] for p in before))
            results[position] = exposed
            if position in interior:
                # This creates the table of hooks, which outlives the tensor if the user drops it.
                exposed.register_hook(_unchanged).remove()
                hooks = compat.tensor_hooks(exposed)
                self._exposed[position] = (weakref.ref(exposed), version_of(exposed), hooks)

    def take_gradients(self) -> dict[int, Tensor]:
        """Those of the graph's inputs that this backward has got from the replay."""
        grads, self._of_inputs, self._task, self._replay = self._of_inputs, {}, -1, None
        return grads

    def _route(
        self, replay: Callable[[Cuts], Replay], position: int, grad: Tensor | None
    ) -> list[Tensor | None]:
        """The gradients for the graph's own result, and for the results upstream of it."""
        upstream = self._upstream[position]
        if grad is not None and self._task != compat.graph_task_id():
            cuts, self._of_inputs = self._watched(), {}
            self._replay, self._task = replay(cuts) if cuts else None, compat.graph_task_id()
        if grad is None or self._replay is None:
            return [grad, *(None for _ in upstream)]
        of_inputs, of_cuts = self._replay.gradients({position: grad})
        for at, part in of_inputs.items():
            self._of_inputs[at] = self._of_inputs[at] + part if at in self._of_inputs else part
        return [None, *map(of_cuts.get, upstream)]

    def _watched(self) -> Cuts:
        # `autograd.grad` does not tell which tensors it was asked about: any that are alive may be.
        may_be_asked = not compat.is_plain_backward()
        watched = {}
        for position, (reference, version, hooks) in self._exposed.items():
            tensor = reference()
            if hooks or (tensor is not None and (may_be_asked or tensor.retains_grad)):
                is_intact = tensor is not None and version_of(tensor) == version
                watched[position] = tensor if is_intact else None
        return watched


def _unchanged(grad: Tensor) -> None:
    """A hook that does nothing."""


class _Exposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Callable[..., Any], result: Tensor, *upstream: Tensor) -> Tensor:
        ctx.route = route
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    @own_backward
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.route(grad)
