"""Region graphs: the compute between two places where a collective may stand.

They know weights only by position, so like blocks share theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from torch import fx

from .experts import is_exchange
from .graphs import inputs_of, returned_by
from .partition import GraphPair
from .plan import Recompute


class Operators(NamedTuple):
    """What passes put into graphs to make a result lazy; see `capture/deferred.py`."""

    #: `defer(make, inputs, shape, strides, dtype, device)` becomes `make(*inputs)` when it is read.
    defer: Callable[..., Any]
    #: What `make` calls in place of the head's matmul, so that a read may make just some rows.
    lazy_matmul: Callable[..., Any]


class Chunking(NamedTuple):
    #: The results that are expected to get no gradient, such as logits.
    expected_absent: frozenset[int]
    defers_above: int | None


class RegionContext(NamedTuple):
    """All that a pass on a trace knows. Blocks with the same context share the result."""

    #: Each weight's position among the inputs, with a number for its unit.
    units: tuple[tuple[int, int], ...]
    #: The option `recompute` of each unit, by its name from the traced module.
    recompute: tuple[tuple[str, Recompute], ...]
    #: Results that get no gradient, and inputs whose gradient nobody asked for.
    absent: frozenset[int]
    unwanted: frozenset[int]
    operators: Operators
    is_compiled: bool
    #: How to chunk a loss, if at all, and the units that run in tiles, named as in `recompute`.
    chunking: Chunking | None = None
    in_tiles: tuple[str, ...] = ()
    #: Those of `recompute` that may send tokens again. All ranks must, so no planner decides that.
    resending: tuple[str, ...] = ()
    remakes_scores: bool = False
    tiles_attention: bool = False
    #: If rows without a label are to be skipped: the results that are expected to get no gradient.
    skips_rows: frozenset[int] | None = None
    #: The weights that may be looked up without a gather, and the ranks that share each.
    tables: frozenset[int] = frozenset()
    world_size: int = 1
    #: If rows without a label are skipped, and the trace has the model's last block: its name.
    last_block: tuple[str, ...] = ()


@dataclass(eq=False)
class Region:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    #: The weights' gradients that are complete once it has run, by the weight's position.
    gradients: dict[int, fx.Node]
    #: The values that nothing after it needs.
    dead: set[fx.Node] = field(default_factory=set)

    @cached_property
    def reads(self) -> list[int]:
        return [node.meta["input"] for node in self.inputs if "weight" in node.meta]

    @cached_property
    def exchange(self) -> fx.Node | None:
        """An exchange of tokens is a region of its own, with the nodes that pick its results."""
        return next(filter(is_exchange, self.nodes[:1]), None)


class CutGraph:
    """A forward or backward graph whose nodes `cut_regions` has numbered, as a row of regions."""

    def __init__(self, graph: fx.Graph, gradients_of: Collection[int] = ()) -> None:
        """A backward graph returns gradients by input. Those of weights leave with their region."""
        self.graph = graph
        returned = returned_by(graph)
        self.outputs = [None if at in gradients_of else v for at, v in enumerate(returned)]
        self.inputs = [
            node
            for node in graph.find_nodes(op="placeholder")
            if node.users and "weight" not in node.meta
        ]
        ready = graph.output_node().meta.get("ready", {})
        operators = (node for node in graph.nodes if "region" in node.meta)
        rows = {n: list(row) for n, row in groupby(operators, lambda node: node.meta["region"])}
        self.regions: list[Region] = []
        needed = {value for value in self.outputs if isinstance(value, fx.Node)}
        for number in sorted({*rows, *ready.values()} or {0}, reverse=True):
            nodes = rows.get(number, [])
            gradients = {at: returned[at] for at, when in ready.items() if when == number}
            inputs, leaving = inputs_of(nodes), {*needed, *gradients.values()}
            outputs = [node for node in nodes if node in leaving]
            dead = {*inputs, *gradients.values()} - needed
            self.regions.insert(0, Region(nodes, inputs, outputs, gradients, dead))
            needed = leaving.difference(nodes).union(inputs)


class Program:
    """A trace after the region passes."""

    def __init__(self, graphs: GraphPair, weights: Collection[int]) -> None:
        self.graphs = graphs
        self.forward = CutGraph(graphs.forward)
        self.backward = CutGraph(graphs.backward, weights) if graphs.backward else None
        self.defers = any("is_deferred" in node.meta for node in graphs.forward.nodes)
        #: Whether backward runs some of forward again.
        self.repeats = self.backward is not None and any(
            "is_repeated" in each.meta
            for node in self.backward.graph.nodes
            for each in (node, *node.meta.get("inner", ()))
        )
        #: What the memory and time models have worked out, by the sizes of a call.
        self.estimates: dict[Hashable, Any] = {}
