"""Decides which share of each value a rank has, and how each node runs.

Operators that apply a weight to each position start a split. It is pushed on to later nodes, and
pulled back to earlier ones that only feed it. Any other node runs whole, on every rank. So each
choice here is right, and a bad one only costs time and memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import has_hint, is_same_size, plain_size, schema_of
from shardpass.passes.ir.aliasing import (
    aliased_input,
    has_effect,
    is_kernel,
    is_understood,
    memory_roots,
    writers_of,
    written_by,
)
from shardpass.passes.ir.axes import RESHAPES, Application
from shardpass.passes.ir.graphs import returned_by
from shardpass.passes.ir.sizes import as_traced, example, tensors_of, traced_bytes
from shardpass.passes.transforms.tiling import SIZES
from shardpass.runtime.positions import SUM, WHOLE, Share

from .builder import has_several_results
from .rules import Rules, Step, is_partition

aten = torch.ops.aten
_SIZES = (*SIZES, aten.sym_storage_offset.default)
#: Of a sum of terms, these give the sum of what they give for each.
_ADDITIVE = {*RESHAPES, "t", "transpose", "permute", "alias", "clone", "_to_copy", "add", "sum"}
_ADDITIVE |= {"cat", "stack", "slice", "select", "slice_backward", "select_backward"}
_BY_STRIDES = ("as_strided", "_reshape_alias", "set", "resize")
_LOOKUPS = ("embedding", "index")


def is_size(node: fx.Node) -> bool:
    """Whether it asks a tensor for a number that the inputs' sizes give too."""
    return node.target in _SIZES and has_hint(example(node))


def reads_only_shape(call: Application) -> bool:
    return call.name.endswith("_like") or call.name.startswith("new_")


def values_of(node: fx.Node) -> list[tuple[int, fx.Node]]:
    """The nodes that stand for a node's results, each after the result's place."""
    if not has_several_results(node):
        return [(0, node)]
    return [(user.args[1], user) for user in node.users if user.target is operator.getitem]  # type: ignore[misc]


class Layout:
    def __init__(self, joint: fx.Graph, phases: Sequence[Sequence[fx.Node]], rules: Rules) -> None:
        self._rules, self.call = rules, cache(Application.of)
        self.roots = memory_roots(joint)
        self.written = writers_of(joint.nodes, self.roots)
        #: The memory that each rank has all of, with the strides that it has in the unsplit call.
        self.pinned = {self.roots[each] for n in joint.nodes for each in self._needs_as_it_is(n)}
        self._of_weights = _of_weights(joint)
        self._toward_weights = self._sums_of_gradients(joint, phases[1])
        self._rows = _merged_rows(joint)
        self.steps: dict[fx.Node, Step] = {}
        self._shares: dict[fx.Node, Share] = {}
        pinned = None
        while pinned != len(self.pinned):
            pinned, self.steps, self._shares = len(self.pinned), {}, {}
            for nodes in phases:
                operators = [node for node in nodes if schema_of(node.target) and not is_size(node)]
                for node in operators:
                    self._push(node)
                inside = {*nodes, joint.output_node()}
                for node in reversed(operators):
                    self._pull(node, inside)

    def share(self, value: fx.Node) -> Share:
        return self._shares.get(value, WHOLE)

    def wanted(self, reader: fx.Node, value: fx.Node) -> set[Share]:
        if reader not in self.steps:
            return {WHOLE}
        pairs = zip(self.call(reader).operands, self.steps[reader].operands, strict=True)
        return {share for (_, operand), share in pairs if operand is value}

    def _needs_as_it_is(self, node: fx.Node) -> list[fx.Node]:
        """The operands whose strides matter, or with which others may share memory unseen."""
        if node.op == "output":
            results = {each for each in returned_by(node.graph)[0] if isinstance(each, fx.Node)}
            roots = [self.roots[each] for each in results]
            return [root for root in roots if roots.count(root) > 1]
        call = self.call(node)
        if is_kernel(node) or not is_understood(node) or call.name.startswith(_BY_STRIDES):
            return node.all_input_nodes
        return [each for name, each in call.operands if name == "attn_bias"]  # which is aligned

    def _push(self, node: fx.Node) -> None:
        step = self._step_for(node, self.call(node))
        # A write has to reach all views of its memory, so none of those may be made of a copy.
        sources = filter(None, (aliased_input(node), *written_by(node)))
        shared = [each for each in sources if self._is_fixed(each)]
        if step:
            self.steps[node] = step
            is_pinned = self.roots[node] in self.pinned and reads_only_shape(self.call(node))
            if is_pinned or any(self.wanted(node, each) != {self.share(each)} for each in shared):
                del self.steps[node]
        if not (step and node in self.steps):
            self.pinned |= {self.roots[each] for each in shared if self.share(each) != WHOLE}
            return
        for at, value in values_of(node):
            share, root = (step.passed_on or step.made)[at], self.roots[value]
            is_whole = root in self.pinned or (share.is_sum and root in self.written)
            self._shares[value] = WHOLE if is_whole else share

    def _step_for(self, node: fx.Node, call: Application) -> Step | None:
        operands = [each for _, each in call.operands]
        shares = list(map(self.share, operands))
        if node in self._toward_weights and SUM in shares:
            return Step([SUM] * len(shares), [SUM], partial(self._rules.run, call, SUM))
        if step := self._rules.mixing(call, shares):
            return step
        split = [at for at, share in enumerate(shares) if share.ranges]
        split.sort(
            key=lambda at: (operands[at] not in written_by(node), -traced_bytes(operands[at]))
        )
        steps = (self._rules.along(call, at, shares[at]) for at in split)
        return next(filter(None, steps), None) if split else self._start(node, call)

    def _start(self, node: fx.Node, call: Application) -> Step | None:
        """Along the longest axis for all of whose indices the operator uses the same weight."""
        weights = [at for at, (_, each) in enumerate(call.operands) if each in self._of_weights]
        if not weights or node in self._of_weights or call.name in _LOOKUPS:
            return None
        is_matmul, choices = call.name.endswith("mm"), []
        for axis in call.axes():
            dim, shape = axis.results[0], call.results[0].shape
            if dim is None or any(axis.operands[at] is not None for at in weights):
                continue
            if has_hint(shape[dim]) and (is_matmul or len(shape) > 2):
                size = plain_size(shape[dim])
                factors = self._rows.get(size) if len(shape) == 2 else None
                outer, length, inner = factors or (1, shape[dim], 1)
                choices.append((as_traced(length), dim, *map(plain_size, (length, outer, inner))))
        share = self._rules.even(*max(choices, key=lambda c: c[:2])[1:]) if choices else WHOLE
        return self._rules.along(call, len(call.operands), share) if share.ranges else None

    def _pull(self, node: fx.Node, inside: set[fx.Node]) -> None:
        if node in self.steps or node in self._of_weights or not isinstance(example(node), Tensor):
            return
        readers = [each for each in node.users if each in inside and not is_size(each)]
        readers = [n for n in readers if n in self.steps or not reads_only_shape(self.call(n))]
        wanted = {share for reader in readers for share in self.wanted(reader, node)}
        if len(wanted) != 1 or self._is_fixed(node) or has_effect(node):
            return
        call, share = self.call(node), wanted.pop()
        if is_partition(share) and (step := self._rules.along(call, len(call.operands), share)):
            pairs = zip(call.operands, step.operands, strict=True)
            if not any(each in self._of_weights and own.ranges for (_, each), own in pairs):
                self.steps[node], self._shares[node] = step, share

    def _is_fixed(self, value: fx.Node) -> bool:
        return self.roots[value] in self.written or self.roots[value] in self.pinned

    def _sums_of_gradients(self, joint: fx.Graph, backward: Sequence[fx.Node]) -> set[fx.Node]:
        """The nodes that may run on each rank's term, since the weights' reduce adds those up."""
        gradients = weight_gradients(joint)
        found: set[fx.Node] = set()
        for node in reversed(backward):
            call = self.call(node)
            is_additive = call.name in _ADDITIVE and call.results[0].is_floating_point()
            is_additive &= node.target is not aten.view.dtype
            if is_additive and (call.name != "add" or len(call.operands) == 2):
                readers = (each for each in node.users if not is_size(each))
                if all(n in found or (n.op == "output" and node in gradients) for n in readers):
                    found.add(node)
        return found


def weight_gradients(joint: fx.Graph) -> set[fx.Node]:
    _, gradients = returned_by(joint)
    weights = (node for node in joint.find_nodes(op="placeholder") if "weight" in node.meta)
    return set(filter(None, (gradients[node.meta["input"]] for node in weights)))


def _of_weights(joint: fx.Graph) -> set[fx.Node]:
    """The weights, and what is computed from nothing else."""
    found: set[fx.Node] = set()
    for node in joint.nodes:
        tensors = list(filter(tensors_of, node.all_input_nodes))
        if "weight" in node.meta or (tensors and found.issuperset(tensors)):
            found.add(node)
    return found


def _merged_rows(joint: fx.Graph) -> dict[Any, tuple[Any, Any, Any]]:
    """For each number of rows that a reshape makes: its factors, with the longest between."""
    found: dict[Any, tuple[Any, Any, Any]] = {}
    for node in joint.nodes:
        is_view = node.target in (aten.view.default, aten._unsafe_view.default)
        if is_view and example(node).ndim == 2:
            shape, (rows, width) = example(node.args[0]).shape, example(node).shape
            if len(shape) > 2 and is_same_size(shape[-1], width):
                dim = max(range(len(shape) - 1), key=lambda dim: (as_traced(shape[dim]), dim))
                factors = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 : -1])
                found.setdefault(plain_size(rows), factors)
    return found
