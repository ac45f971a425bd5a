"""Make a unit's activations again in backward, instead of saving them.

This runs before the gathers are inserted, so one gather serves the recompute and the backward.
Only memory that a unit allocates and that nothing outside it reads is made again. Whatever cannot
be repeated exactly stays saved, so the pass never changes a number.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from shardpass.passes.compat import schema_of
from shardpass.passes.ir.aliasing import (
    aliased_input,
    is_random,
    remove_dead_nodes,
    running_statistics,
    written_by,
)
from shardpass.passes.ir.modules import is_within, units_around
from shardpass.passes.ir.partition import Halves, weights_and_their_copies
from shardpass.passes.ir.region import RandomState, RegionContext
from shardpass.passes.ir.sizes import is_number, tensors_of


class UnitCall(NamedTuple):
    """One call of a unit."""

    unit: str
    number: int


def recompute(halves: Halves, context: RegionContext) -> None:
    """Let the units with the option `recompute` save only their inputs."""
    if halves.backward is not None and context.recompute:
        _Rewrite(halves, Repeatable(halves, dict(context.recompute)), context.random).run()


class Repeatable:
    """The nodes of a forward graph that backward can run again, with the same result."""

    def __init__(self, halves: Halves, options: Mapping[str, bool | None]) -> None:
        forward = halves.forward
        self.position = {node: index for index, node in enumerate(forward.nodes)}
        self.from_weights = weights_and_their_copies(forward, dict.fromkeys(forward.nodes))
        #: The node that allocated each node's memory. An operator's results count as one.
        self.origin: dict[fx.Node, fx.Node] = {}
        self.writers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in forward.nodes:
            is_part = node.target is operator.getitem
            source = node.all_input_nodes[0] if is_part else aliased_input(node)
            self.origin[node] = self.origin[source] if source else node
            for written in written_by(node):
                self.writers[self.origin[written]].append(node)
        self._calls = _unit_calls(forward, options)
        self._origins = self._private_allocations(forward)
        self._origins -= {self.origin[v] for v in halves.results if isinstance(v, fx.Node)}
        self._drop_what_reads_changed_memory()

    def call_of(self, node: fx.Node) -> UnitCall | None:
        """The call that makes this node's value again, if any."""
        origin = self.origin[node]
        return self._calls[origin] if origin in self._origins else None

    def _private_allocations(self, forward: fx.Graph) -> set[fx.Node]:
        origins = {self.origin[node] for node in self._calls} & self._calls.keys()
        origins -= self.from_weights
        for node in forward.nodes:
            if node.op == "output" or is_number(node):
                continue
            if not _can_repeat(node):
                origins -= {self.origin[n] for n in (node, *written_by(node))}
            for source in map(self.origin.__getitem__, node.all_input_nodes):
                if self._calls.get(source) != self._calls.get(node):
                    origins.discard(source)
        return origins

    def _drop_what_reads_changed_memory(self) -> None:
        """Backward sees a saved tensor as forward left it, which a reader may not have seen."""
        while stale := {
            self.origin[node]
            for node in self._calls
            if self.origin[node] in self._origins
            and any(self._changes_after(source, node) for source in inputs_when_repeated(node))
        }:
            self._origins -= stale

    def _changes_after(self, source: fx.Node, reader: fx.Node) -> bool:
        origin = self.origin[source]
        writers = self.writers.get(origin)
        if not writers or origin in self._origins:
            return False
        # State that this forward updates, a later one may update again before our backward.
        return origin.op != "call_function" or self.position[writers[-1]] >= self.position[reader]


def inputs_when_repeated(node: fx.Node) -> list[fx.Node]:
    statistics = running_statistics(node)
    return [source for source in node.all_input_nodes if source not in statistics]


def _can_repeat(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return True
    schema = schema_of(node.target)
    if schema is None or not schema.name.startswith(("aten::", "prims::")):
        return False
    if not tensors_of(node) or node.kwargs.get("generator") is not None:
        return False
    # Only a write to the operator's own result can be repeated, on a new copy of that memory.
    writes = set(written_by(node)) - set(running_statistics(node))
    return writes <= {aliased_input(node)}


def _unit_calls(forward: fx.Graph, options: Mapping[str, bool | None]) -> dict[fx.Node, UnitCall]:
    calls: dict[fx.Node, UnitCall] = {}
    current, numbers = None, itertools.count()
    # A unit may call a module that lives elsewhere, such as a shared activation or a global kernel.
    visiting: list[fx.Node] = []
    for node in forward.nodes:
        if node.op != "call_function" or is_number(node):
            continue
        module = node.meta.get("module", "")
        unit = recomputing_unit(module, options)
        is_apart = current and not (
            is_within(module, current.unit) or is_within(current.unit, module)
        )
        if is_apart and not any(units_around(module, options)):
            visiting.append(node)
            continue
        if current and unit == current.unit:
            calls.update(dict.fromkeys(visiting, current))
        else:
            current = None if unit is None else UnitCall(unit, next(numbers))
        visiting.clear()
        if current:
            calls[node] = current
    return calls


def recomputing_unit(module: str, options: Mapping[str, bool | None]) -> str | None:
    """The outermost unit around a module that recomputes, unless one within it declines."""
    found = None
    for unit in units_around(module, options):
        if options[unit] is False:
            break
        if options[unit]:
            found = unit
    return found


class _Rewrite:
    def __init__(self, halves: Halves, repeatable: Repeatable, random: RandomState) -> None:
        assert halves.backward is not None
        self._forward, self._backward = halves.forward, halves.backward
        self._repeatable, self._random = repeatable, random
        self._results, saved = halves.results, halves.saved
        inputs = halves.backward.find_nodes(op="placeholder")
        #: Backward's placeholder for each forward value that is saved.
        self._saved = {saved[n.meta["saved"]]: n for n in inputs if "saved" in n.meta}
        self._weights = {n.meta["input"]: n for n in inputs if "weight" in n.meta}

    def run(self) -> None:
        wanted: dict[UnitCall, list[fx.Node]] = defaultdict(list)
        for value in self._saved:
            if call := self._repeatable.call_of(value):
                wanted[call].append(value)
        position = {node: index for index, node in enumerate(self._backward.nodes)}
        for values in wanted.values():
            placeholders = [self._saved.pop(value) for value in values]
            uses = (user for placeholder in placeholders for user in placeholder.users)
            with self._backward.inserting_before(min(uses, key=position.__getitem__)):
                copies: dict[fx.Node, fx.Node] = {}
                for node in self._needed_for(values):
                    copies[node] = self._repeat(node, copies)
            for value, placeholder in zip(values, placeholders, strict=True):
                placeholder.replace_all_uses_with(copies[value])
                self._backward.erase_node(placeholder)
        for index, placeholder in enumerate(self._saved.values()):
            placeholder.meta["saved"] = index
        self._forward.output_node().args = ((*self._results, *self._saved),)
        remove_dead_nodes(self._forward)

    def _needed_for(self, values: list[fx.Node]) -> list[fx.Node]:
        """The nodes to run again, with every write to their memory, in forward's order."""
        known = self._repeatable
        needed, pending = set(), list(values)
        while pending:
            node = pending.pop()
            is_copied = node in known.from_weights and node.op != "placeholder"
            if node not in needed and (is_copied or node.op == "get_attr" or known.call_of(node)):
                needed.add(node)
                pending += [*inputs_when_repeated(node), *known.writers.get(known.origin[node], ())]
        return sorted(needed, key=known.position.__getitem__)

    def _repeat(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        statistics = running_statistics(node)  # forward has updated them, and they are not read

        def lookup(source: fx.Node) -> Any:
            return None if source in statistics else copies.get(source) or self._input(source)

        if not is_random(node):
            return self._backward.node_copy(node, lookup)
        device = tensors_of(node)[0].device
        with self._forward.inserting_before(node):
            state = self._call(self._forward, self._random.get, node, device)
        outer = self._call(self._backward, self._random.swap, node, self._input(state), device)
        copied = self._backward.node_copy(node, lookup)
        self._call(self._backward, self._random.swap, node, outer, device)
        return copied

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
        node.meta["val"] = torch.empty(self._random.nbytes, dtype=torch.uint8, device="meta")
        return node
