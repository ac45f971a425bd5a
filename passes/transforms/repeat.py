"""Rewrites a backward graph to run some nodes of its forward again."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import networkx as nx
import torch
from torch import fx

from shardpass.passes.compat import schema_of
from shardpass.passes.ir.aliasing import (
    aliased_input,
    is_builtin,
    is_kernel,
    is_random,
    memory_roots,
    remove_dead_nodes,
    running_statistics,
    writers_of,
    written_by,
)
from shardpass.passes.ir.experts import is_grouped
from shardpass.passes.ir.graphs import maker_of, reachable
from shardpass.passes.ir.partition import GraphPair, weights_and_their_copies
from shardpass.passes.ir.rng import HOST_BYTES, rng_state, swap_rng_state
from shardpass.passes.ir.sizes import tensors_of, traced_bytes

from .editing import clone_before

#: For a node that is to run again: something that all have in common which may share their copies.
GroupOf = Callable[[fx.Node], Hashable | None]


class Lineage:
    """Where the memory of each value in a forward graph comes from, and what writes to it."""

    def __init__(self, forward: fx.Graph) -> None:
        roots = memory_roots(forward)
        self.from_weights = weights_and_their_copies(roots.keys(), roots)
        #: The node that allocated each node's memory. An operator's results count as one, and so do
        #: a kernel and all that it writes, since one of them cannot be made again without the rest.
        self.origin: dict[fx.Node, fx.Node] = {}
        for node, root in roots.items():
            is_part = root.target is operator.getitem
            self.origin[node] = self.origin[maker_of(root)] if is_part else root
        self._allocation = dict(self.origin)
        together = nx.utils.UnionFind()
        for node in filter(is_kernel, forward.nodes):
            together.union(node, *map(self.origin.__getitem__, written_by(node)))
        self._members = {min(members): members for members in together.to_sets()}
        for first, members in self._members.items():
            self.origin.update(dict.fromkeys(members, first))
        for node in forward.nodes:
            self.origin[node] = self.origin[self.origin[node]]
        self.writers = writers_of(forward.nodes, self.origin)

    def bytes_of(self, origin: fx.Node) -> int:
        return sum(map(traced_bytes, self._members.get(origin, [origin])))

    def may_change(self, value: fx.Node) -> bool:
        """Whether other code may write to it before backward; see `capture/state.py`."""
        return "may_change" in self._allocation[value].meta and bool(tensors_of(value))


def can_repeat(node: fx.Node) -> bool:
    if node.target is operator.getitem or is_kernel(node):
        return True
    if schema_of(node.target) is None or not (is_grouped(node) or is_builtin(node)):
        return False
    if "is_share" in node.meta:  # backward would need all positions of an input
        return False
    if not tensors_of(node) or node.kwargs.get("generator") is not None:
        return False
    # Only a write to the operator's own result can be repeated, on a new copy of that memory.
    writes = set(written_by(node)) - set(running_statistics(node))
    return writes <= {aliased_input(node)}


def inputs_when_repeated(node: fx.Node) -> list[fx.Node]:
    statistics = running_statistics(node)
    return [source for source in node.all_input_nodes if source not in statistics]


def repeat_in_backward(graphs: GraphPair, lineage: Lineage, group_of: GroupOf) -> list[fx.Node]:
    """Forward then saves what those nodes read, and not their values. Returns the copies."""
    return _Rewrite(graphs, lineage, group_of).run()


class _Rewrite:
    def __init__(self, graphs: GraphPair, lineage: Lineage, group_of: GroupOf) -> None:
        assert graphs.backward is not None
        self._forward, self._backward = graphs.forward, graphs.backward
        self._lineage, self._group_of = lineage, group_of
        self._results, saved = graphs.results, graphs.saved
        inputs = graphs.backward.find_nodes(op="placeholder")
        #: Backward's placeholder for each forward value that is saved.
        self._saved = {saved[n.meta["saved"]]: n for n in inputs if "saved" in n.meta}
        self._weights = {n.meta["input"]: n for n in inputs if "weight" in n.meta}
        self._kept: dict[fx.Node, fx.Node] = {}

    def run(self) -> list[fx.Node]:
        wanted: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for value in self._saved:
            if (group := self._group_of(value)) is not None:
                wanted[group].append(value)
        overwriters = self._overwriters()
        made = [copy for values in wanted.values() for copy in self._remake(values, overwriters)]
        for copy in made:
            copy.meta["is_repeated"] = True
        for index, placeholder in enumerate(self._saved.values()):
            placeholder.meta["saved"] = index
        self._forward.output_node().args = ((*self._results, *self._saved),)
        remove_dead_nodes(self._forward)
        return made

    def _remake(self, values: list[fx.Node], overwriters: dict[fx.Node, fx.Node]) -> list[fx.Node]:
        """Each value is made just before its first use, unless writes fix the order of all."""
        placeholders = {value: self._saved.pop(value) for value in values}
        end = self._backward.output_node()
        first_use = {value: min(each.users, default=end) for value, each in placeholders.items()}
        values = sorted(values, key=first_use.__getitem__)
        needed = self._needed_for(values)
        read = {self._lineage.origin[each] for n in needed for each in (n, *n.all_input_nodes)}
        limits = [overwriters[origin] for origin in read & overwriters.keys()]
        has_writes = limits or any(map(written_by, needed))
        copies: dict[fx.Node, fx.Node] = {}
        for batch in [values] if has_writes else [[value] for value in values]:
            with self._backward.inserting_before(min([first_use[batch[0]], *limits])):
                for node in self._needed_for(batch):
                    copies[node] = copies.get(node) or self._repeat(node, copies)
        for value, placeholder in placeholders.items():
            placeholder.replace_all_uses_with(copies[value])
            self._backward.erase_node(placeholder)
        return list(copies.values())

    def _overwriters(self) -> dict[fx.Node, fx.Node]:
        """For memory from forward that backward reuses, as fused kernels do: its first write."""
        roots, found = memory_roots(self._backward), dict[fx.Node, fx.Node]()
        values = {placeholder: value for value, placeholder in self._saved.items()}
        for node in self._backward.nodes:
            for root in values.keys() & map(roots.get, written_by(node)):
                found.setdefault(self._lineage.origin[values[root]], node)
        return found

    def _needed_for(self, values: list[fx.Node]) -> list[fx.Node]:
        """The nodes to run again, with every write to their memory, in forward's order."""

        def needs(node: fx.Node) -> Iterable[fx.Node]:
            writers = self._lineage.writers.get(self._lineage.origin[node], ())
            return filter(self._is_repeated, (*inputs_when_repeated(node), *writers))

        return sorted(reachable(filter(self._is_repeated, values), needs))

    def _is_repeated(self, node: fx.Node) -> bool:
        is_copied = node in self._lineage.from_weights and node.op != "placeholder"
        if is_copied or node.op == "get_attr" or self._group_of(node) is not None:
            return True
        base = aliased_input(node) if self._lineage.may_change(node) else None
        # Its base is less to keep a copy of, as after `expand`.
        return base is not None and not written_by(node) and traced_bytes(base) < traced_bytes(node)

    def _repeat(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        statistics = running_statistics(node)  # forward has updated them, and they are not read

        def lookup(source: fx.Node) -> Any:
            if source in statistics:
                return None
            return copies.get(source) or self._input(self._as_read(source, node))

        if node.target is operator.getitem:  # beside its operator, so no region ends between them
            with self._backward.inserting_after(lookup(node.all_input_nodes[0])):
                return self._backward.node_copy(node, lookup)
        if not is_random(node):
            return self._backward.node_copy(node, lookup)
        device = tensors_of(node)[0].device
        with self._forward.inserting_before(node):
            state = self._call(self._forward, rng_state, node, device)
        outer = self._call(self._backward, swap_rng_state, node, self._input(state), device)
        copied = self._backward.node_copy(node, lookup)
        self._call(self._backward, swap_rng_state, node, outer, device)
        return copied

    def _as_read(self, value: fx.Node, reader: fx.Node) -> fx.Node:
        """A value of forward that stays as `reader` found it: itself, or else a copy."""
        if not self._lineage.may_change(value):
            return value
        if value not in self._kept:
            self._kept[value] = clone_before(reader, value)
        return self._kept[value]

    def _input(self, value: fx.Node) -> fx.Node:
        """Backward's placeholder for a weight, or for a value that forward is to save."""
        is_weight = "weight" in value.meta
        table: dict[Any, fx.Node] = self._weights if is_weight else self._saved
        key = value.meta["input"] if is_weight else value
        if key not in table:
            with self._backward.inserting_before():
                table[key] = created = self._backward.placeholder(value.name)
            created.target, created.meta = created.name, dict(value.meta)
        return table[key]

    def _call(self, graph: fx.Graph, target: Any, beside: fx.Node, *args: Any) -> fx.Node:
        """A node that returns a state of the generator."""
        node = graph.call_function(target, args)
        node.meta["module"] = beside.meta.get("module", "")
        node.meta["val"] = torch.empty(HOST_BYTES, dtype=torch.uint8, device="meta")
        return node
