"""Rewrites a trace of forward and backward, so that one rank of a group computes its share.

The graph's inputs, its results and their gradients stay whole, and the same on all ranks of the
group. So the code around it never sees a part. Only the weights' gradients differ: each rank's is
such that the average over the ranks is the unsplit one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size, is_same_stride, schema_of, storage_id
from shardpass.passes.ir.aliasing import aliased_input, remove_dead_nodes, written_by
from shardpass.passes.ir.graphs import copy_of, returned_by
from shardpass.passes.ir.partition import if_used
from shardpass.passes.ir.region import Operators
from shardpass.passes.ir.sizes import example, is_contiguous, is_number, order_of
from shardpass.passes.transforms.following import NotSeparable
from shardpass.passes.transforms.loss import count_labels_first, defer_wide_results
from shardpass.runtime.positions import SUM, WHOLE, Move, Share

from .builder import Builder, shape_of
from .layout import Layout, is_size, reads_only_shape, values_of, weight_gradients
from .rules import Rules

aten = torch.ops.aten
_LABELS = ("module", "is_custom", "is_compiled")
_LOSS = aten.nll_loss_forward.default
Wish = tuple[fx.Node, Share]


def share_positions(
    joint: fx.Graph, rank: int, ranks: int, unused: Collection[int], operators: Operators
) -> fx.Graph | None:
    """`None` if there is nothing to share. `unused` has the results that no loss is likely to use.

    It runs operators on fake tensors, and may add guards, so it belongs within Dynamo's backend.
    """
    joint = _prepared(joint)
    defer_wide_results(joint, unused, operators)
    nodes = [node for node in joint.nodes if node.op != "output"]
    first = next((at for at, node in enumerate(nodes) if "tangent" in node.meta), len(nodes))
    builder = Builder([node for node in nodes if "input" in node.meta], rank, ranks)
    rules = Rules(builder)
    phases = nodes[:first], nodes[first:]
    layout = Layout(joint, phases, rules)
    return _Rewrite(joint, layout, builder, rules).run(*phases) if layout.steps else None


def _prepared(joint: fx.Graph) -> fx.Graph:
    joint = copy_of(joint)
    for node in list(joint.nodes):
        if "tangent" in node.meta:
            made = joint.placeholder(node.name)
            node.prepend(made)
            node.replace_all_uses_with(made, propagate_meta=True)
            joint.erase_node(node)
            made.meta["used_by"] = (made.meta["tangent"],)
        elif node.target is if_used:  # which is made again around the gradient's share
            node.meta["used_by"] = node.args[2]
            node.target, node.args = aten.alias.default, node.args[:1]
        elif node.target is _LOSS and example(node.args[0]).dtype != torch.float16:
            count_labels_first(node)  # which leaves a sum, and that would overflow in float16
    remove_dead_nodes(joint)
    return joint


class _Rewrite:
    def __init__(self, joint: fx.Graph, layout: Layout, builder: Builder, rules: Rules) -> None:
        self._joint, self._layout, self._builder, self._rules = joint, layout, builder, rules
        #: For each value of the trace: the nodes that have it, by their share.
        self._forms: dict[fx.Node, dict[Share, fx.Node]] = defaultdict(dict)
        for source, node in builder.inputs.items():
            self._forms[source][WHOLE] = node
        self._returned = returned_by(joint)

    def run(self, forward: Sequence[fx.Node], backward: Sequence[fx.Node]) -> fx.Graph:
        layout, (results, gradients) = self._layout, self._returned
        for node in forward:
            self._add(node)
        results = fx.map_arg(results, lambda value: self._get([(value, WHOLE)])[0])
        for value, forms in self._forms.items():  # backward gathers again, and only parts are saved
            if layout.share(value).ranges:
                forms.pop(WHOLE, None)
        of_weights, finished = weight_gradients(self._joint), {}
        for node in backward:
            self._add(node)
            # At once, so that its unit's reduce need not wait.
            for _, value in values_of(node):
                if value in of_weights and layout.roots[value] not in layout.written:
                    finished[value] = self._gradient(value, is_weights=True)
        returned = []
        for source, value in zip(self._builder.inputs, gradients, strict=True):
            is_done = value is None or (value in finished and "weight" in source.meta)
            returned.append(
                finished.get(value) if is_done else self._gradient(value, "weight" in source.meta)
            )
        self._builder.graph.output((list(results), returned))
        return self._builder.graph

    def _gradient(self, value: fx.Node, is_weights: bool) -> fx.Node:
        if "used_by" in value.meta and value.op != "placeholder":
            return self._if_used(self._gradient(value.all_input_nodes[0], is_weights), value)
        if is_weights and self._layout.share(value) == SUM:
            return self._builder.emit(aten.mul.Tensor, self._forms[value][SUM], self._builder.ranks)
        return self._get([(value, WHOLE)])[0]

    def _if_used(self, gradient: fx.Node, mark: fx.Node) -> fx.Node:
        args = gradient, self._builder.blank(gradient), mark.meta["used_by"]
        node = self._builder.graph.call_function(if_used, args)
        node.meta.update(self._builder.meta, val=example(gradient), writes=())
        return node

    def _add(self, node: fx.Node) -> None:
        builder, layout = self._builder, self._layout
        if self._forms[node]:  # an input, or a result that was picked beside its operator
            return
        builder.meta = {key: node.meta[key] for key in _LABELS if key in node.meta}
        for root in map(layout.roots.__getitem__, node.all_input_nodes):
            builder.weight = root.meta.get("weight", builder.weight)
        if is_size(node):
            self._forms[node][WHOLE] = builder.number(example(node))
            return
        step = layout.steps.get(node)
        made = self._on_shares(node) if step else self._whole(node)
        self._forget_copies(node)
        values = values_of(node)
        for at, value in values:
            self._forms[value][step.made[at] if step else WHOLE] = made[at]
        tensors = [value for _, value in values if isinstance(example(value), Tensor)]
        forms = self._get([(value, layout.share(value)) for value in tensors])
        for value, form in zip(tensors, forms, strict=True):
            self._check(node, value, form)

    def _on_shares(self, node: fx.Node) -> Sequence[fx.Node]:
        call, step = self._layout.call(node), self._layout.steps[node]
        operands = [each for _, each in call.operands]
        parts = iter(self._get(list(zip(operands, step.operands, strict=True))))
        given: Any = fx.map_arg(
            call.given, lambda n: next(parts) if n in operands else self._forms[n][WHOLE]
        )
        if "used_by" in node.meta:
            return [self._if_used(given["self"], node)]
        return step.run(dict(given))

    def _whole(self, node: fx.Node) -> Sequence[fx.Node]:
        builder, call, sources = self._builder, self._layout.call(node), node.all_input_nodes
        forms = {}
        if reads_only_shape(call) and WHOLE not in self._forms[sources[0]]:
            forms[sources[0]] = builder.blank(sources[0])
        rest = [each for each in sources if each not in forms]
        forms.update(zip(rest, self._get([(each, WHOLE) for each in rest], call.name), strict=True))
        if "used_by" in node.meta and sources:
            return [self._if_used(forms[sources[0]], node)]
        is_as_traced = all(is_number(n) or example(forms[n]) is example(n) for n in sources)
        if is_as_traced or not schema_of(node.target):
            return builder.results(builder.graph.node_copy(node, forms.__getitem__))
        return self._rules.run(call, WHOLE, dict(fx.map_arg(call.given, forms.__getitem__)))

    def _check(self, node: fx.Node, value: fx.Node, form: fx.Node) -> None:
        layout, ours, theirs = self._layout, example(form), example(value)
        root, base = layout.roots[value], aliased_input(node)
        if root in layout.pinned and ours is not theirs:
            pairs = zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
            if not all(is_same_size(size, 1) or is_same_stride(a, b) for size, a, b in pairs):
                raise NotSeparable(f"{node} would get other strides, on which later code relies")
        if base and root in layout.written:
            viewed = example(self._forms[base][layout.share(base)])
            if storage_id(ours) != storage_id(viewed):
                raise NotSeparable(f"{node} is written to, and would be a copy instead of a view")

    def _forget_copies(self, node: fx.Node) -> None:
        layout = self._layout
        if roots := {layout.roots[each] for each in written_by(node)}:
            for value, forms in self._forms.items():
                if forms and layout.roots[value] in roots:
                    self._forms[value] = {layout.share(value): forms[layout.share(value)]}

    def _get(self, wishes: Sequence[Wish], cause: str = "") -> list[fx.Node]:
        """The values in these shares. All that have to travel do so in one exchange."""
        missing = [wish for wish in dict.fromkeys(wishes) if wish[1] not in self._forms[wish[0]]]
        moves: dict[Wish, Move] = {}
        for value, share in missing:
            if WHOLE not in self._forms[value]:
                own = self._layout.share(value)
                have = own if own in self._forms[value] else next(iter(self._forms[value]))
                is_direct = share != SUM and not (
                    have.ranges and have.dim == share.dim and have[2:5] != share[2:5]
                )
                want = share if is_direct else WHOLE
                moves[value, want] = Move(have, want, tuple(shape_of(value)), order_of(value))
        if moves:
            tensors = [self._forms[value][move.have] for (value, _), move in moves.items()]
            is_gather = any(move.have.ranges for move in moves.values())
            made = self._builder.trade(list(moves.values()), tensors, cause if is_gather else "")
            for (value, share), node in zip(moves, made, strict=True):
                self._forms[value][share] = node
        for value, share in missing:
            if share not in self._forms[value]:
                self._forms[value][share] = self._from_whole(value, share)
            if "used_by" in value.meta:  # or an unused result's zeros would be made and sent
                self._forms[value][share] = self._if_used(self._forms[value][share], value)
        return [self._forms[value][share] for value, share in wishes]

    def _from_whole(self, value: fx.Node, share: Share) -> fx.Node:
        builder, whole, root = self._builder, self._forms[value][WHOLE], self._layout.roots[value]
        if share == SUM:
            return builder.emit(aten.div.Tensor, whole, builder.ranks)
        is_activation = "input" in root.meta and "weight" not in root.meta
        is_activation = is_activation and self._returned[1][root.meta["input"]] is not None
        # Others hold any other input anyway, and a copy of an expanded tensor would be larger.
        copies = root.op != "placeholder" or is_activation
        part = builder.take(whole, share, copies and is_contiguous(example(whole), order_of(whole)))
        for node in (part, *part.all_input_nodes):
            if not is_activation:  # recompute may make it again
                node.meta.pop("is_share", None)
        return part
