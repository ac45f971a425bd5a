"""Which results' gradients reach each place of a traced backward.

Eager autograd never runs a node that only unused results lead to. To feed it zeros is not the same:
zero times an infinite derivative is NaN, and a custom Function may add a gradient of its own. So
where branches meet, the trace notes whose gradient each one carries, for `prune_backward`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from shardpass.passes.ir.graphs import reachable
from shardpass.passes.ir.partition import if_used

from .compat import newest_node

Results = frozenset[int]
# Nodes with several results for which a missing gradient is exactly zeros. Others, such as that of
# `eigh`, then skip a part of their formula.
_TAKES_ZEROS = re.compile(r"Split|UnsafeSplit|Unbind|.*(Rnn|RNN|FusedLstm|FusedGru)")


class Reach:
    def __init__(self, targets: Mapping[int, Tensor], undo: ExitStack) -> None:
        """`targets` are the differentiable results by position. Call this before their backward."""
        self._all = frozenset(targets)
        self._of_node: dict[Any, Results] = defaultdict(frozenset)
        #: For each result of an autograd node: whose gradients have arrived for it.
        self._arrived: dict[Any, dict[int, Results]] = defaultdict(dict)
        self._unmarked: set[tuple[Results, Results]] = set()
        if len(targets) == 1:
            return
        for position, target in targets.items():
            self._arrive(target.grad_fn, target.output_nr, frozenset([position]))
            for node in reachable([target.grad_fn], _following):
                self._of_node[node] |= {position}
        edges = [(node, to) for node in self._of_node for to in _following(node)]
        self._meetings = {to for node, to in edges if self._of_node[node] != self._of_node[to]}
        self._meetings |= {target.grad_fn for target in targets.values()}
        for node in {node for node, to in edges if to in self._meetings}:
            hook = partial(self._pass_on, node.next_functions, self._of_node[node])
            undo.enter_context(node.register_hook(hook))

    def of_input(self, source: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or len(self._all) == 1:
            return gradient
        node = get_gradient_edge(source).node
        return self._marked(gradient, self._arrived[node].get(0, self._of_node[node]))

    def inexact(self) -> set[tuple[Results, Results]]:
        """Pairs for which zeros will not do, if the first are unused and the second not all."""
        return self._unmarked | {
            (results, self._of_node[node])
            for node, slots in self._arrived.items()
            for results in slots.values()
            if results != self._of_node[node] and node.next_functions
            if not (isinstance(node, BackwardCFunction) or _TAKES_ZEROS.match(node.name()))
        }

    def _pass_on(self, edges: Any, results: Results, gradients: Any, _: Any) -> tuple[Any, ...]:
        passed = list(gradients)
        for index, (node, slot) in enumerate(edges):
            if node in self._meetings and passed[index] is not None:
                self._arrive(node, slot, results)
                passed[index] = self._marked(passed[index], results)
        return tuple(passed)

    def _arrive(self, node: Any, slot: int, results: Results) -> None:
        self._arrived[node][slot] = self._arrived[node].get(slot, frozenset()) | results

    def _marked(self, gradient: Tensor, results: Results) -> Tensor:
        if results == self._all:
            return gradient
        if hasattr(gradient, "__tensor_flatten__") or gradient.layout != torch.strided:
            self._unmarked.add((results, self._all))
            return gradient
        shape, strides = gradient.shape, gradient.stride()
        torch.empty_strided(shape, strides, dtype=gradient.dtype, device=gradient.device)
        blank = newest_node()
        marked = torch.ops.aten.alias.default(gradient)
        node = newest_node()
        node.target, node.args = if_used, (node.args[0], blank, tuple(sorted(results)))
        node.meta["writes"] = ()
        return marked


def _following(node: Any) -> list[Any]:
    return [to for to, _ in node.next_functions if to is not None]
