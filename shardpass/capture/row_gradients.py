"""The short way from a loss on lazy logits back to the head.

Autograd records every operator on lazy logits as usual, and that graph is always right. A hook on
a narrow result computes the head's gradients in tiles instead, leaves them with the head, and lets
`None` run down the graph. It stands back whenever someone may look at a gradient on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardpass import compat

from .rows import Gradients, Head, Reduction


class Shortcut:
    """The hook. A scalar's gradients are made with its value, so that the head runs only once."""

    def __init__(self, reduction: Reduction, is_scalar: bool) -> None:
        self._reduction: Reduction | None = reduction
        # In float16, gradients for a loss scale of one would underflow.
        is_half = any(h.operands[0].dtype == torch.float16 for h in reduction.operation.heads)
        self._one = torch.ones((), device=reduction.device) if is_scalar and not is_half else None
        self._for_one: Mapping[Head, Gradients] = {}
        #: If the result is a sum that is then divided.
        self.divisor: Tensor | None = None

    def forward(self) -> list[Tensor]:
        assert self._reduction is not None
        results, self._for_one = self._reduction.run(self._one)
        return results

    @torch.compiler.disable
    def __call__(self, grads: tuple[Tensor | None, ...]) -> tuple[None, ...] | None:
        reduction, for_one, grad = self._reduction, self._for_one, grads[0]
        self._for_one = {}
        if not compat.retains_graph():
            self._reduction = None  # which holds a copy of the weight
        if reduction is None or grad is None or not _is_ordinary_backward():
            return None
        if any(head.is_watched for head in reduction.operation.heads):
            return None
        grad = grad if self.divisor is None else grad / self.divisor
        for gradients in for_one.values():
            for gradient in (each for each in gradients if each is not None):
                # A batch without labels has none, even for 1 / 0.
                gradient.mul_(grad.reshape(()).masked_fill(~gradient.any(), 0))
        for head, gradients in (for_one or reduction.run(grad)[1]).items():
            earlier = head.found.get(compat.graph_task_id())
            head.found = {compat.graph_task_id(): _added(earlier, gradients)}
        return (None,) * len(grads)


def _is_ordinary_backward() -> bool:
    is_special = torch.is_grad_enabled() or compat.is_autograd_compiled()
    return compat.is_plain_backward() and not is_special


def _added(earlier: Gradients | None, more: Gradients) -> Gradients:
    pairs = zip(earlier or more, more, strict=True)
    return [a if a is b or a is None or b is None else a.add_(b) for a, b in pairs]


class FromHead(torch.autograd.Function):
    """`linear`, whose result `wrap` makes lazy."""

    @staticmethod
    def forward(
        ctx: Any, wrap: Callable[[Head], Tensor], hidden: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.head = Head(hidden.detach(), weight.detach(), None if bias is None else bias.detach())
        ctx.head.wanted = ctx.needs_input_grad[1:]
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return wrap(ctx.head)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight), head = ctx.saved_tensors, ctx.head
        found = head.found.pop(compat.graph_task_id(), [None] * 3)
        if not compat.retains_graph():
            del ctx.head
        results = [None if each is None else each.to(weight.dtype) for each in found]
        if grad is not None:
            matrix = grad.reshape(-1, len(weight))
            terms = lambda: matrix @ weight, lambda: matrix.t() @ hidden, lambda: matrix.sum(0)
            for at, (term, earlier) in enumerate(zip(terms, results, strict=True)):
                if head.wanted[at]:
                    results[at] = term() if earlier is None else earlier + term()
        return None, *results
