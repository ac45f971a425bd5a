"""A forward and backward that leaves no trace, under any set of rewrites."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.capture.rewrites import BEFORE_THE_TRACE
from shardpass.execution.model import ShardedModel
from shardpass.passes.ir.plan import Plan
from shardpass.passes.planning.planner import Planner
from shardpass.runtime.compat import accumulation_hooks, grad_of, local_of, set_grad, tensor_hooks

from .restoring import restoring

#: Runs a forward, and returns the tensors to compare, by name.
Forward = Callable[[], dict[str, Tensor]]


@dataclass
class Trial:
    #: On the host. Of a sharded gradient, only this rank's rows.
    results: dict[str, Tensor]
    gradients: dict[str, Tensor]
    #: Those of the values that autograd saw. Of a captured graph, it sees only the results.
    dtypes: set[torch.dtype]


class Trials:
    def __init__(self, root: nn.Module, models: Sequence[ShardedModel], forward: Forward) -> None:
        self._root, self._models, self._forward = root, models, forward
        # A forward may write to any of these, as batch norm and `Embedding(max_norm=...)` do.
        attributes = (value for module in root.modules() for value in vars(module).values())
        plain = (each for each in attributes if type(each) is Tensor and not each.is_meta)
        dense = (each for each in plain if each.layout == torch.strided)
        state = map(_local, chain(root.parameters(), root.buffers(), dense))
        self._values = [(tensor, _on_the_host(tensor)) for tensor in state]

    def run(self, inputs: Any = None) -> Trial:
        """`inputs` has containers that the forward may change, such as a cache."""
        params, device = dict(self._root.named_parameters()), self._models[0].device
        with ExitStack() as undo, torch.enable_grad():
            undo.enter_context(restoring(list(self._root.modules()), inputs, device))
            undo.callback(self._restore_values)
            for model in self._models:
                undo.enter_context(_as_in_a_steady_step(model))
            _set_aside(params.values(), undo)
            results = self._forward()
            nodes = _nodes_behind(results.values())
            _set_aside((node.variable for node in nodes if hasattr(node, "variable")), undo)
            dtypes = {dtype for node in nodes for dtype in compat.dtypes_of(node)}
            values = {name: _on_the_host(value) for name, value in results.items()}
            roots = [value for value in results.values() if value.requires_grad]
            with compat.without_autocast():
                torch.autograd.backward(roots, list(map(_fixed_gradient, roots)))
            grads = {name: grad_of(param) for name, param in params.items()}
            return Trial(
                values, {n: _on_the_host(g) for n, g in grads.items() if g is not None}, dtypes
            )

    @torch.no_grad()
    def _restore_values(self) -> None:
        for tensor, value in self._values:
            if tensor.shape == value.shape and not torch.equal(tensor.cpu(), value):
                tensor.data.copy_(value)


@contextmanager
def without(model: ShardedModel, plan: Plan, names: Collection[str]) -> Iterator[None]:
    """Calls follow `plan` without these rewrites, whatever the budget. Nothing of them is kept."""
    runner = model.runner
    before = runner.planner, runner.settings, model.compiler
    plan = replace(plan, disabled=plan.disabled.union(names), may_regroup=False)
    runner.planner = Planner(plan, None, runner.planner.hardware, runner.lowering.schedule, False)
    runner.settings = replace(runner.settings, fullgraph=False)
    if set(names) & set(BEFORE_THE_TRACE):
        model.compiler = model.new_compiler()
    try:
        yield
    finally:
        runner.planner, runner.settings, model.compiler = before


@contextmanager
def _as_in_a_steady_step(model: ShardedModel) -> Iterator[None]:
    """Gradients reach `.grad`, and even a call of a new shape is traced."""
    engine, payoff = model.engine, model.payoff
    before = engine.no_sync_depth, engine.is_sync_off, payoff.is_always_needed
    engine.no_sync_depth, engine.is_sync_off, payoff.is_always_needed = 0, False, True
    try:
        yield
    finally:
        engine.no_sync_depth, engine.is_sync_off, payoff.is_always_needed = before


def _set_aside(leaves: Iterable[Tensor], undo: ExitStack) -> None:
    """Their gradients, and their hooks, from which an optimizer might step."""
    for leaf in leaves:
        undo.callback(set_grad, leaf, leaf.grad)
        set_grad(leaf, None)
        for hooks in filter(None, (tensor_hooks(leaf), accumulation_hooks(leaf))):
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()


def _nodes_behind(tensors: Iterable[Tensor]) -> set[Any]:
    nodes, left = set(), [tensor.grad_fn for tensor in tensors]
    while left:
        if (node := left.pop()) is not None and node not in nodes:
            nodes.add(node)
            left += [source for source, _ in node.next_functions]
    return nodes


def _fixed_gradient(result: Tensor) -> Tensor:
    """Not all ones, which a softmax or a norm would turn into zeros."""
    if result.numel() == 1:
        return torch.ones_like(result)
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(result.shape, generator=generator, device="cpu")
    return (values / max(result.numel(), 1) ** 0.5).to(result.device, result.dtype)


def _local(tensor: Tensor) -> Tensor:
    return local_of(tensor) if isinstance(tensor, DTensor) else tensor


def _on_the_host(tensor: Tensor) -> Tensor:
    return _local(tensor).detach().to_dense().to("cpu", copy=True)
