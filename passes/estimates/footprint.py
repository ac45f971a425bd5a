"""What each region of a program holds, by the lifetimes of its values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor, fx

from shardpass.passes.compat import storage_id
from shardpass.passes.ir.experts import is_exchange
from shardpass.passes.ir.lookups import LOOKUPS
from shardpass.passes.ir.region import CutGraph, Program
from shardpass.passes.ir.sizes import Sizes, example, tensors_of
from shardpass.passes.ir.tiles import sum_dtype
from shardpass.passes.ir.zero_rows import MOST_KEPT, mm_of_rows, mm_over_rows
from shardpass.runtime.tokens import FIRST_ROUND, LATER_ROUND

aten = torch.ops.aten


class RegionBytes(NamedTuple):
    #: At its peak.
    activations: int
    gradients: int
    #: The activations that are left at its end.
    left: int
    #: By position, the unsharded gradients that it hands on: their bytes, and if contiguous.
    handed_on: dict[int, tuple[int, bool]]
    #: The node that runs at its peak.
    busiest: fx.Node | None


class Footprint(NamedTuple):
    """The call's inputs and weights never count. Its results count in forward only."""

    forward: list[RegionBytes]
    backward: list[RegionBytes]
    saved: int
    results: int
    saves_a_result: bool


def footprint_of(program: Program, numbers: tuple[tuple[int, int], ...]) -> Footprint:
    if numbers not in program.estimates:
        graphs, sizes = program.graphs, sizes_of(program, numbers)
        inputs = _by_storage(graphs.forward.find_nodes(op="placeholder")).keys()
        results, saved = _by_storage(graphs.results), _by_storage(graphs.saved)
        lasting = inputs | results.keys()
        program.estimates[numbers] = Footprint(
            list(_walk(program.forward, sizes, inputs)),
            list(_walk(program.backward, sizes, lasting)) if program.backward else [],
            sum(sizes.allocated(saved[key]) for key in saved.keys() - lasting),
            sum(sizes.allocated(results[key]) for key in results.keys() - inputs),
            not saved.keys().isdisjoint(results.keys() - inputs),
        )
    return program.estimates[numbers]


def sizes_of(program: Program, numbers: tuple[tuple[int, int], ...]) -> Sizes:
    forward = program.graphs.forward
    in_rounds = any("rounds" in node.meta for node in forward.nodes)
    return Sizes(forward, dict(numbers), FIRST_ROUND if in_rounds else 1)


def saved_alone(program: Program) -> list[fx.Node]:
    """The values that only backward keeps alive."""
    graphs = program.graphs
    lasting = _by_storage([*graphs.forward.find_nodes(op="placeholder"), *graphs.results])
    return [node for node in graphs.saved if lasting.keys().isdisjoint(_by_storage([node]))]


def alive_at_peak(
    program: Program, numbers: tuple[tuple[int, int], ...], is_backward: bool, number: int
) -> list[fx.Node]:
    """The values behind the `activations` of a region."""
    graphs, footprint = program.graphs, footprint_of(program, numbers)
    cut = program.backward if is_backward and program.backward else program.forward
    busiest = (footprint.backward if is_backward else footprint.forward)[number].busiest
    others = [
        *graphs.forward.find_nodes(op="placeholder"),
        *(graphs.results if is_backward else ()),
    ]
    others += (node for region in cut.regions for node in region.gradients.values())
    ran = [node for region in cut.regions[:number] for node in region.nodes]
    if busiest:
        ran += takewhile(lambda node: node is not busiest, cut.regions[number].nodes)
    uncounted, dying = _by_storage(others).keys(), _dying_after(cut)
    gone = {source for node in ran for source in dying[node] if "tangent" not in source.meta}
    alive = (node for node in (*cut.inputs, *ran, busiest) if node and node not in gone)
    return [node for node in alive if uncounted.isdisjoint(_by_storage([node]))]


def _walk(cut: CutGraph, sizes: Sizes, uncounted: Collection[int]) -> Iterator[RegionBytes]:
    """Memory lives while any name refers to it, and generated code drops a name at its last use."""
    gradients = _by_storage(n for region in cut.regions for n in region.gradients.values())
    references, now = Counter[int](), Counter[str]()

    def count(nodes: Iterable[object], change: int) -> None:
        for tensor in _tensors(nodes):
            key = storage_id(tensor)
            references[key] += change
            if references[key] == (change > 0) and key not in uncounted:
                kind = "gradients" if key in gradients else "activations"
                now[kind] += change * sizes.allocated(tensor)

    dying = _dying_after(cut)
    # Autograd has the tangents until the graph returns.
    count([*cut.inputs, *(node for node in cut.inputs if "tangent" in node.meta)], 1)
    for region in cut.regions:
        peak, busiest = now.copy(), None
        for node in region.nodes:
            count([node], 1)
            if now.total() + (workspace := _workspace(node, sizes)) > peak.total():
                peak, busiest = now + Counter(activations=workspace), node
            count(dying[node], -1)
        count(dying[region], -1)
        handed_on = {
            at: (sizes.allocated(tensor), sizes.is_contiguous(tensor))
            for at, node in region.gradients.items()
            for tensor in tensors_of(node)
        }
        yield RegionBytes(peak["activations"], peak["gradients"], now.total(), handed_on, busiest)


def _dying_after(cut: CutGraph) -> dict[object, list[fx.Node]]:
    last_use: dict[fx.Node, object] = {}
    for region in cut.regions:
        # The region holds a compiled group's arguments until the whole group has run.
        ends = {node.meta["group"]: node for node in region.nodes if "group" in node.meta}
        for node in region.nodes:
            last_use[node], group = node, node.meta.get("group")
            for source in node.all_input_nodes:
                is_argument = group is not None and source.meta.get("group") != group
                last_use[source] = ends[group] if is_argument else node
        last_use.update(dict.fromkeys(region.gradients.values(), region))
    returned = {value for value in cut.outputs if isinstance(value, fx.Node)}
    dying: dict[object, list[fx.Node]] = defaultdict(list)
    for source, place in last_use.items():
        if source not in returned and "weight" not in source.meta:
            dying[place].append(source)
    return dying


def _workspace(node: fx.Node, sizes: Sizes) -> int:
    """What a tile holds, or a convolution's copies in the layout that its kernel prefers."""
    if "tiles" in node.meta:
        length = sizes.of(node.meta["length"])
        share = node.meta["tiles"].step(length) / max(length, 1)
        sums = (inner for inner in node.meta["inner"] if inner.meta["is_sum"])
        in_a_tile = ceil(_peak_within(node, sizes) * share)
        return in_a_tile + sum(_beside_sum(each, sizes) for each in sums)
    if node.target in (mm_of_rows, mm_over_rows):  # copies of the rows that are not zero
        left, right = node.args[:2]
        copied = _tensors([left, node if node.target is mm_of_rows else right])
        return ceil(MOST_KEPT * sum(sizes.numel(each) * each.itemsize for each in copied))
    if node.target in LOOKUPS:  # all ranks' rows, which may be cast
        return 2 * node.meta["ranks"] * sizes.numel(example(node.args[0])) * node.meta["bytes"]
    if is_exchange(node):  # rows travel in the order of the ranks, and are then sorted by expert
        return _for_exchange(node, sizes)
    if node.target not in (aten.convolution.default, aten.convolution_backward.default):
        return 0
    result = [node] if node.target is aten.convolution.default else []
    return sum(sizes.numel(t) * t.itemsize for t in _tensors([*node.all_input_nodes, *result]))


def _for_exchange(node: fx.Node, sizes: Sizes) -> int:
    if (rounds := node.meta.get("rounds")) is None:
        return sum(map(sizes.allocated, tensors_of(node)))
    later, nodes = sizes.with_share(LATER_ROUND), list(rounds.body.graph.nodes)
    held, constants = nodes[: 3 + rounds.sent], rounds.body.graph.find_nodes(op="placeholder")
    arrived = sum(map(later.allocated, _tensors(held)))
    in_a_round = arrived + _peak_of(nodes, later, _by_storage(constants), ())
    return max(sum(map(sizes.allocated, _tensors(node.args[3:][: rounds.rows]))), in_a_round)


def _beside_sum(node: fx.Node, sizes: Sizes) -> int:
    """The total in a wider dtype, and a tile's term, unless a matmul adds that in place."""
    (value,) = tensors_of(node)
    wide = sum_dtype(value.dtype)
    total = 0 if wide == value.dtype else wide.itemsize
    term = 0 if node.target is aten.mm.default else value.itemsize
    return sizes.numel(value) * (total + term)


def _peak_within(tiled: fx.Node, sizes: Sizes) -> int:
    """Of the values with the axis, if there were one tile. Results are put away at its end."""
    inner: list[fx.Node] = tiled.meta["inner"]
    outside = _by_storage(
        source for node in inner for source in node.all_input_nodes if source.op == "placeholder"
    )
    results = {storage_id(tensor) for tensor in tensors_of(tiled)}
    uncounted = outside.keys() | _by_storage(node for node in inner if node.meta["is_sum"])
    return _peak_of(inner, sizes, uncounted, results)


def _peak_of(
    nodes: list[fx.Node], sizes: Sizes, uncounted: Collection[int], lasting: Collection[int]
) -> int:
    first, last, nbytes = dict[int, int](), dict[int, int](), dict[int, int]()
    for index, node in enumerate(nodes):
        for key, tensor in _by_storage([node, *node.all_input_nodes]).items():
            if key not in uncounted:
                nbytes[key] = sizes.allocated(tensor)
                last[key] = len(nodes) if key in lasting else index
                first.setdefault(key, index)
    return max(
        sum(n for key, n in nbytes.items() if first[key] <= at <= last[key])
        for at in range(len(nodes))
    )


def _tensors(nodes: Iterable[object]) -> list[Tensor]:
    return [tensor for node in nodes if isinstance(node, fx.Node) for tensor in tensors_of(node)]


def _by_storage(nodes: Iterable[object]) -> dict[int, Tensor]:
    return {storage_id(tensor): tensor for tensor in _tensors(nodes)}
