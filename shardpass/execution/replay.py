"""Run a captured forward again under eager autograd, for what a traced backward cannot give.

That is a gradient that is itself differentiable, one with respect to an output that other outputs
were computed from, or one for only some results of an operator such as `eigh`. All are only asked
for after forward has run.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.capture.checkpointing import run_checkpointed
from shardpass.capture.compat import is_custom_function, view_base
from shardpass.capture.stand_in import StandIn
from shardpass.capture.state import Numerics
from shardpass.capture.trace import Trace
from shardpass.compat import tree_leaves
from shardpass.errors import ShardpassError
from shardpass.passes.ir.rng import get_rng_state, set_rng_state
from shardpass.runtime.compat import versions_of


class Snapshot:
    """What forward started from."""

    def __init__(self, module: fx.GraphModule, trace: Trace, inputs: Sequence[Any]) -> None:
        self.module, self.trace = module, trace
        self.inputs = list(inputs)
        for at in trace.copied:
            self.inputs[at] = inputs[at].clone()
        self.numerics = Numerics.current()
        self._versions = self._versions_now()
        self.rng = get_rng_state(trace.device) if trace.is_random else None
        kind = trace.device.type
        self.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def _versions_now(self) -> list[int]:
        return versions_of([value for value in self.inputs if type(value) is Tensor])

    def check_unchanged(self) -> None:
        if self._versions != self._versions_now():
            raise ShardpassError(
                "This backward has to run forward again, but one of its inputs has been modified "
                "by an inplace operation. Change a clone of it instead."
            )


class Replay(fx.Interpreter):
    def __init__(
        self, snapshot: Snapshot, cuts: Mapping[int, Tensor | None], skipped: frozenset[int]
    ) -> None:
        """Gradients stop at the results in `cuts`, given as the user holds them, if they do.

        The inputs in `skipped` get none.
        """
        super().__init__(snapshot.module)
        self._skipped = skipped
        self.extra_traceback = False
        snapshot.check_unchanged()
        trace = snapshot.trace
        outputs: Any = snapshot.module.graph.output_node().args[0]
        origins = trace.layout.origins
        self._cuts = {outputs[origins[p][0]]: (p, t) for p, t in cuts.items() if not origins[p][1]}
        #: Whether an operator may get its gradient in parts, where eager autograd has their sum.
        self._is_partial = bool(cuts) or torch.is_grad_enabled()
        self._uncut: dict[int, Tensor] = {}
        self._stops: dict[int, Tensor] = {}
        outer_rng = get_rng_state(trace.device)
        try:
            if snapshot.rng is not None:
                set_rng_state(snapshot.rng, trace.device)
            autocast = torch.autocast(*snapshot.autocast, cache_enabled=False)
            with torch.enable_grad(), autocast, snapshot.numerics.restored():
                # Aliases, so that gradients stop at them and still lead back to the originals.
                self._inputs = [
                    v.clone() if i in trace.written else v.view_as(v) if _needs_grad(v) else v
                    for i, v in enumerate(snapshot.inputs)
                ]
                values = self.run(*self._inputs)
        finally:
            set_rng_state(outer_rng, trace.device)
        self._results = {
            position: view_base(values[index]) if is_base else values[index]
            for position, (index, is_base) in origins.items()
        } | self._uncut

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n not in self._cuts:
            return value
        position, held = self._cuts[n]
        self._uncut[position] = value
        stop = value.detach().requires_grad_() if held is None else held.view_as(held)
        self._stops[position] = stop
        return stop.clone()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is run_checkpointed:
            return args[0](*args[1:])
        result = super().call_function(target, args, kwargs)
        if self._is_partial and is_custom_function(target):
            for node in {each.grad_fn for each in tree_leaves(result) if _needs_grad(each)}:
                node.register_hook(partial(_require_linear, weakref.ref(node)))
        return result

    def gradients(self, tangents: Mapping[int, Tensor]) -> tuple[dict[int, Tensor], ...]:
        """The gradients of the inputs, and those of the cut results."""
        inputs = {
            at: v for at, v in enumerate(self._inputs) if _needs_grad(v) and at not in self._skipped
        }
        sources = [*inputs.values(), *self._stops.values()]
        if not sources:
            return {}, {}
        grads = torch.autograd.grad(
            [self._results[position] for position in tangents],
            sources,
            list(tangents.values()),
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )

        def present(keys: Any, values: Sequence[Tensor | None]) -> dict[int, Tensor]:
            return {k: _plain(v) for k, v in zip(keys, values, strict=True) if v is not None}

        return present(inputs, grads[: len(inputs)]), present(self._stops, grads[len(inputs) :])


@torch.no_grad()
def _require_linear(node: Any, results: Any, given: Any) -> None:
    if any(grad is None for grad in given):
        return
    scaled = tree_leaves(node().apply(*(-2 * grad for grad in given)))
    pairs = ((a, b) for a, b in zip(results, scaled, strict=False) if a is not None)
    if not all(torch.allclose(-2 * a, _like(b, a), 1e-3, equal_nan=True) for a, b in pairs):
        raise ShardpassError(
            "The backward of a custom autograd.Function is not linear in its gradient, as when it "
            "clips it or adds its own. With create_graph=True, or a hook on an inner output, that "
            "has to run eagerly: decorate the function that applies it with torch.compiler.disable."
        )


def _like(grad: Tensor, other: Tensor) -> Tensor:
    """As autograd fits what a Function returns to its input."""
    return grad.sum_to_size(other.shape).to(other)


def _plain(grad: Tensor) -> Tensor:
    return grad.clone() if isinstance(grad, StandIn) else grad


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
