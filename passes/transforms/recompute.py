"""Choose the activations that backward makes again, instead of having them saved.

This runs before the gathers are inserted, so one gather serves the recompute and the backward.
Only memory that a unit allocates and that nothing outside it reads is made again. Whatever cannot
be repeated exactly stays saved, so the pass never changes a number.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import networkx as nx
from torch import fx
from torch.utils.flop_counter import flop_registry

from shardpass.passes.ir.aliasing import aliased_input, is_kernel, is_random, written_by
from shardpass.passes.ir.experts import combine, dispatch
from shardpass.passes.ir.modules import is_within, units_around
from shardpass.passes.ir.partition import GraphPair
from shardpass.passes.ir.plan import CHEAP, Recompute
from shardpass.passes.ir.positions import trade
from shardpass.passes.ir.region import RegionContext
from shardpass.passes.ir.sizes import is_contiguous, is_number, traced_bytes

from .repeat import Lineage, can_repeat, inputs_when_repeated, repeat_in_backward

# A result this much smaller than its input, such as a norm's, costs next to nothing to keep.
_NEGLIGIBLE = 16
# Beside the operators that PyTorch counts arithmetic for.
_DEAR = re.compile(r"attention|grouped_mm|rnn|linear|linalg_(?!vector_norm)|fft|sort|topk|dist")


class UnitCall(NamedTuple):
    """One call of a unit."""

    unit: str
    number: int


def recompute(graphs: GraphPair, context: RegionContext) -> None:
    """A unit with `recompute=True` saves only its inputs, and with "cheap" also what is dear."""
    if graphs.backward is not None and context.recompute:
        repeatable = Repeatable(graphs, dict(context.recompute), context.resending)
        repeat_in_backward(graphs, repeatable, repeatable.call_of)


class Repeatable(Lineage):
    """The nodes of a forward graph that backward is to run again, with the same result."""

    def __init__(
        self, graphs: GraphPair, options: Mapping[str, Recompute], resending: Collection[str] = ()
    ) -> None:
        forward = graphs.forward
        super().__init__(forward)
        self._position = {node: index for index, node in enumerate(forward.nodes)}
        self._calls = _unit_calls(forward, options)
        self._resent = {
            node
            for node, call in self._calls.items()
            if node.target in (dispatch, combine, trade) and call.unit in resending
        }
        self._origins = self._private_allocations(forward)
        self._origins -= {self.origin[v] for v in graphs.results if isinstance(v, fx.Node)}
        self._drop_what_reads_changed_memory()
        cheap: dict[UnitCall, list[fx.Node]] = defaultdict(list)
        for node, call in self._calls.items():
            if options[call.unit] == CHEAP and self.origin[node] in self._origins:
                cheap[call].append(node)
        saved = {self.origin[value] for value in graphs.saved}
        self._kept = {o for nodes in cheap.values() for o in self._worth_keeping(nodes, saved)}
        self._origins -= self._kept
        self._drop_what_reads_changed_memory()

    def call_of(self, node: fx.Node) -> UnitCall | None:
        """The call that makes this node's value again, if any."""
        origin = self.origin[node]
        return self._calls[origin] if origin in self._origins else None

    def is_kept(self, node: fx.Node) -> bool:
        """Whether "cheap" leaves a value alone that could have been made again."""
        return self.origin[node] in self._kept

    def _worth_keeping(self, nodes: list[fx.Node], saved: set[fx.Node]) -> set[fx.Node]:
        """All before a minimum cut between what is dear to compute and what backward reads."""
        made = {self.origin[node] for node in nodes}
        dear = {self.origin[node] for node in nodes if _is_dear(node)}
        flow: nx.DiGraph = nx.DiGraph()
        flow.add_nodes_from(("forward", "backward"))
        for node in nodes:
            for source in map(self.origin.__getitem__, inputs_when_repeated(node)):
                if source is not self.origin[node] and source not in self.from_weights:
                    flow.add_edge((source, "kept"), self.origin[node])
                    flow.add_node(source)
            flow.add_node(self.origin[node])
        for origin in [each for each in flow if isinstance(each, fx.Node)]:
            # Of two cuts with the same bytes, the later one repeats less.
            cost = self.bytes_of(origin) * len(self._position) * 8 + len(self._position)
            flow.add_edge(origin, (origin, "kept"), capacity=cost - self._position[origin])
            if origin in dear or origin not in made:
                flow.add_edge("forward", origin)
            if origin in saved:
                flow.add_edge((origin, "kept"), "backward")
        return made & nx.minimum_cut(flow, "forward", "backward")[1][0]

    def _private_allocations(self, forward: fx.Graph) -> set[fx.Node]:
        origins = {self.origin[node] for node in self._calls} & self._calls.keys()
        origins -= self.from_weights
        for node in forward.nodes:
            if node.op == "output" or is_number(node):
                continue
            if not (can_repeat(node) or node in self._resent):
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
        if self.may_change(source):
            if min(traced_bytes(origin), traced_bytes(source)) > traced_bytes(reader):
                return True  # what was looked up in a table is less to keep than a copy of it
            if is_kernel(reader) and not is_contiguous(source.meta["val"]):
                return True  # a copy would not have the strides that the kernel was given
        writers = self.writers.get(origin)
        if not writers or origin in self._origins:
            return False
        # State that this forward updates, a later one may update again before our backward.
        return origin.op != "call_function" or writers[-1] >= reader


def _is_dear(node: fx.Node) -> bool:
    if is_kernel(node):
        return node.meta["has_matmul"]
    if getattr(node.target, "overloadpacket", None) in flop_registry or is_random(node):
        return True
    if _DEAR.search(str(node.target)):
        return True
    is_new = node.target is not operator.getitem and not aliased_input(node)
    read = max(map(traced_bytes, node.all_input_nodes), default=0)
    return is_new and traced_bytes(node) * _NEGLIGIBLE <= read


def _unit_calls(forward: fx.Graph, options: Mapping[str, Recompute]) -> dict[fx.Node, UnitCall]:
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


def recomputing_unit(module: str, options: Mapping[str, Recompute]) -> str | None:
    """The outermost unit around a module that recomputes all, or else the innermost cheap one.

    A unit that declines shields its modules from those around it.
    """
    found = None
    for unit in units_around(module, options):
        if options[unit] is False:
            break
        if options[unit] is True or (options[unit] and found is None):
            found = unit
    return found
