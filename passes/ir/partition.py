"""Cut a trace of forward and backward in two, so that no unsharded weight is saved between them.

What the nodes of the trace carry in `meta`:

- `input`, on placeholders: the position among the captured function's arguments;
- `weight`, on those that are parameters: its name, or just its position until it is bound;
- `tangent`, on the nodes that stand for an output's gradient: that output's position. The first
  of them is where backward begins.

The trace returns `(results, gradients)`, with one gradient or `None` for each input.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .aliasing import aliased_input, memory_roots, remove_dead_nodes, writers_of
from .graphs import copy_of, returned_by, subgraph
from .sizes import is_number

aten = torch.ops.aten
# A copy of a weight is as large as the weight, and cheap to make again.
_COPIES = (aten._to_copy.default, aten.clone.default)


@dataclass
class GraphPair:
    """Forward returns its results, then what it saves. Backward takes weights, saved, tangents."""

    forward: fx.Graph
    backward: fx.Graph | None

    def __iter__(self) -> Iterator[fx.Graph]:
        return filter(None, (self.forward, self.backward))

    @property
    def results(self) -> tuple[Any, ...]:
        outputs = returned_by(self.forward)
        return outputs[: len(outputs) - len(self.saved)]

    @property
    def saved(self) -> tuple[fx.Node, ...]:
        outputs = returned_by(self.forward)
        inputs = self.backward.find_nodes(op="placeholder") if self.backward else ()
        return outputs[len(outputs) - sum("saved" in node.meta for node in inputs) :]

    def copy(self) -> GraphPair:
        return GraphPair(copy_of(self.forward), self.backward and copy_of(self.backward))


def if_used(gradient: Any, blank: Any, results: tuple[int, ...]) -> None:
    """In a backward: `gradient` if any of these results has one, or else zeros laid out as `blank`.

    It never runs. `prune_backward` replaces it, once it is known what the loss used.
    """


def partition(joint: fx.Graph) -> GraphPair:
    _remove_detaches(joint)
    *nodes, output = joint.nodes
    results, gradients = output.args[0]
    boundary = next((i for i, node in enumerate(nodes) if "tangent" in node.meta), len(nodes))
    early, late = dict.fromkeys(nodes[:boundary]), []
    for node in nodes[boundary:]:
        # A size that backward asks of a forward tensor must not keep that tensor alive.
        is_size = is_number(node) and node.target is not operator.getitem
        if is_size and all(source in early for source in node.all_input_nodes):
            early[node] = None
        else:
            late.append(node)

    backward, saved = _backward(joint, early, late, gradients) if late else (None, [])
    forward = subgraph(early, (*results, *saved))
    remove_dead_nodes(forward)
    return GraphPair(forward, backward)


def _backward(
    joint: fx.Graph, early: dict[fx.Node, None], late: list[fx.Node], gradients: Any
) -> tuple[fx.Graph, list[fx.Node]]:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    from_weights = weights_and_their_copies(early, memory_roots(joint))
    saved_by_placeholder: dict[fx.Node, fx.Node] = {}
    first_op = graph.output(None)  # holds the place between placeholders and ops

    def placeholder(node: fx.Node) -> fx.Node:
        with graph.inserting_before(first_op):
            created = graph.placeholder(node.name)
        created.meta = dict(node.meta)
        return created

    def lookup(node: fx.Node) -> fx.Node:
        if node not in copies:
            if "weight" in node.meta:
                copies[node] = placeholder(node)
            elif node in from_weights or node.op == "get_attr":
                copies[node] = graph.node_copy(node, lookup)
                copies[node].meta["module"] = current.meta.get("module", "")
            else:
                copies[node] = placeholder(node)
                saved_by_placeholder[copies[node]] = node
        return copies[node]

    for current in late:
        if "tangent" in current.meta:
            copies[current] = placeholder(current)
            copies[current].name = copies[current].target = f"tangent_{current.meta['tangent']}"
        else:
            copies[current] = graph.node_copy(current, lookup)
    graph.output(fx.map_arg(tuple(gradients), lookup))
    graph.erase_node(first_op)
    remove_dead_nodes(graph)

    saved: list[fx.Node] = []
    for created, node in saved_by_placeholder.items():
        if created.users:
            created.meta["saved"] = len(saved)
            saved.append(node)
        else:
            graph.erase_node(created)
    return graph, saved


def weights_and_their_copies(
    forward: Collection[fx.Node], roots: Mapping[fx.Node, fx.Node]
) -> set[fx.Node]:
    """Forward values that backward makes again from gathered weights, instead of saving them."""
    changed, found = writers_of(forward, roots), set[fx.Node]()
    for node in forward:
        source = node.all_input_nodes[0] if node.target in _COPIES else aliased_input(node)
        if "weight" in node.meta or (source in found and roots[node] not in changed):
            found.add(node)
    return found


def _remove_detaches(graph: fx.Graph) -> None:
    """Autograd detaches all that it saves. The graphs run without autograd, so that is noise."""
    reshaped_in_place = {
        node.args[0]
        for node in graph.nodes
        if torch.Tag.inplace_view in getattr(node.target, "tags", ())
    }
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        if reshaped_in_place.isdisjoint((node, node.args[0])):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
