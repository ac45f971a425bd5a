"""Finds the grouped matmuls over stacked weights in one of Dynamo's graphs, and moves their rows.

Matmuls that share their offsets, and all that lies between them, are a layer's experts. The pass
makes a copy of the graph in which an all-to-all stands before and after each such layer, and
`expert_tracing.py` traces that. Dynamo's own graph stays, for calls in which the ranks differ.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size
from shardpass.passes.estimates.traffic import exchanged
from shardpass.passes.ir.experts import is_grouped
from shardpass.passes.ir.graphs import copy_of, nodes_from
from shardpass.passes.ir.plan import Plan, Weight
from shardpass.runtime.shards import part_name

from .checkpointing import run_checkpointed
from .dynamo_graphs import called_name, chain_to, value_of
from .expert_tracing import CannotSendTokens, Layer, bring_back, for_all_rows, send_away
from .stand_in import StandIn

_VIEWS_AND_CASTS = ("transpose", "permute", "getattr", "to", "contiguous", "bfloat16", "float")
#: How Dynamo names `x += y`, `x **= y` and so on.
_ASSIGNMENTS = re.compile(r"setitem|i(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|x?or|.shift)")


class Stacked(NamedTuple):
    """An input of Dynamo's graph that may hold experts."""

    position: int
    name: str
    #: A rank's part of it. `None` if it cannot be divided.
    part: Weight | None


class Converted(NamedTuple):
    module: fx.GraphModule
    #: The inputs of which the graph reads only this rank's experts, with the number of parts.
    parts: dict[int, int]
    #: The first module with such experts, for messages.
    first: str


@dataclass
class _Experts:
    matmuls: list[fx.Node]
    #: All that runs where the experts are, in the graph's order.
    nodes: list[fx.Node]
    weights: dict[fx.Node, Stacked]
    #: The values with a row for each token that they read, and the experts' numbers, if they do.
    rows: list[fx.Node]
    ids: fx.Node | None


def send_tokens(module: fx.GraphModule, inputs: Sequence[Any], plan: Plan) -> Converted | None:
    """`None` if the graph has no grouped matmul over a weight."""
    weights = {}
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if isinstance(value := inputs[at], StandIn) and value.source and not value.steps:
            name = value.source.shard.name
            if not value.source.shard.holders:
                weights[node] = Stacked(at, name, _part_of(name, value, plan))
    found: list[_Experts] = []
    converted = _convert(module, weights, found)
    if not found:
        return None
    if plan.expert_parallel == "auto" and not _moves_less(found, inputs, plan.world_size):
        raise CannotSendTokens(_holder(found[0].weights), "its tokens are more bytes than it is")
    parts = {w.position: w.part.parts for each in found for w in each.weights.values() if w.part}
    return Converted(converted, parts, _holder(found[0].weights))


def _part_of(name: str, value: Tensor, plan: Plan) -> Weight | None:
    part = part_name(name, plan.parts_for(value.shape[0])) if value.ndim else ""
    unit = plan.home.get(part)
    return next(weight for weight in unit.weights if weight.name == part) if unit else None


def _convert(
    module: fx.GraphModule, weights: Mapping[fx.Node, Stacked], found: list[_Experts]
) -> fx.GraphModule:
    """Also within the checkpoints that the graph calls."""
    copies: dict[fx.Node, fx.Node] = {}
    graph = copy_of(module.graph, copies)
    weights = {copies[node]: weight for node, weight in weights.items()}
    converted = fx.GraphModule(module, graph)
    converted.meta = copy.copy(module.meta)
    readers: dict[Stacked, set[fx.Node]] = {}
    for call in graph.find_nodes(op="call_function", target=run_checkpointed):
        name, before = call.all_input_nodes[0].target, len(found)
        body = getattr(module, str(name))
        pairs = zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True)
        inner = {node: weights[given] for node, given in pairs if given in weights}
        setattr(converted, str(name), _convert(body, inner, found))
        for weight in (weight for each in found[before:] for weight in each.weights.values()):
            readers.setdefault(weight, set()).add(call)
    layers = list(_layers(graph, weights))
    for experts in layers:
        for weight in experts.weights.values():
            readers.setdefault(weight, set()).update(experts.nodes)
    for node, weight in weights.items():
        if weight in readers and not readers[weight].issuperset(node.users):
            raise CannotSendTokens(_holder({node: weight}), f"other code reads {weight.name!r}")
    for experts in layers:
        _rewrite(graph, experts)
    found += layers
    return converted


def _layers(graph: fx.Graph, weights: Mapping[fx.Node, Stacked]) -> Iterator[_Experts]:
    by_offsets: dict[Any, list[fx.Node]] = {}
    for node in filter(is_grouped, graph.nodes):
        by_offsets.setdefault(_offsets(node), []).append(node)
    for matmuls in by_offsets.values():
        chains = [_chain(matmul.args[1]) for matmul in matmuls]
        if stacked := {chain[0]: weights[chain[0]] for chain in chains if chain[0] in weights}:
            refuse = partial(CannotSendTokens, _holder(stacked))
            if not all(chain[0] in weights for chain in chains):
                raise refuse("one of its grouped matmuls takes a weight that is computed first")
            if not all(map(_is_rows_by_experts, matmuls)):
                raise refuse("it has a grouped matmul of another form than (rows, weight, offs)")
            if name := next((each.name for each in stacked.values() if each.part is None), None):
                raise refuse(f"{name!r} is no plain tensor, or has too few experts to divide")
            yield _experts(matmuls, [n for chain in chains for n in chain[1:]], stacked, weights)


def _experts(
    matmuls: list[fx.Node],
    views: list[fx.Node],
    stacked: dict[fx.Node, Stacked],
    weights: Mapping[fx.Node, Stacked],
) -> _Experts:
    refuse = partial(CannotSendTokens, _holder(stacked))
    inside = dict.fromkeys((*views, *matmuls))
    for node in nodes_from(matmuls[0], matmuls[-1]):
        if not inside.keys().isdisjoint(node.all_input_nodes):
            inside[node] = None
        elif node not in inside and _may_have_effect(node):
            raise refuse(f"{called_name(node)} changes something between its grouped matmuls")
    offsets, ids = _offsets(matmuls[0]), _sorted_ids(_offsets(matmuls[0]))
    rows, count = [], value_of(matmuls[0]).shape[0]
    for source in dict.fromkeys(s for each in list(inside) for s in each.all_input_nodes):
        value = value_of(source)
        if source in inside or source in stacked or source is offsets:
            continue
        bias = _chain(source)[0].args if called_name(_chain(source)[0]) == "getitem" else ()
        if ids and bias[1:] == (ids,) and _is_divided_like(weights.get(bias[0]), stacked):  # type: ignore[arg-type]
            inside.update(dict.fromkeys(_chain(source)))
            stacked[bias[0]] = weights[bias[0]]  # type: ignore[index]
        elif isinstance(value, Tensor) and value.ndim and is_same_size(value.shape[0], count):
            rows.append(source)
        elif _chain(source)[0] not in weights:
            raise refuse(f"its experts read {source.name}, which may differ from rank to rank")
    for view in (*views, *stacked):
        for user in inside.keys() & view.users:
            is_lookup = called_name(user) == "getitem" and ids and user.args == (view, ids)
            if not (user in views or user in matmuls or is_lookup):
                name = called_name(user)
                raise refuse(f"{name} reads its stacked weights, of which a rank has a part")
    for each in inside:
        if each is not matmuls[-1] and not inside.keys() >= each.users.keys():
            raise refuse(f"{each.name}, from between its grouped matmuls, is used elsewhere")
    return _Experts(matmuls, sorted(inside), stacked, rows, ids)


def _rewrite(graph: fx.Graph, experts: _Experts) -> None:
    last, offsets = experts.matmuls[-1], _offsets(experts.matmuls[0])
    first = next(iter(experts.weights.values()))
    assert first.part is not None
    # What a rank does for the others' tokens has to be what they would do themselves.
    steps = [
        (called_name(n), fx.map_arg((n.args, n.kwargs), lambda _: None)) for n in experts.nodes
    ]
    work = crc32(repr(steps).encode())
    layer = Layer(_holder(experts.weights), first.position, first.part.parts, work)
    users = list(last.users)
    with graph.inserting_before(last):
        arguments: Any = (layer, offsets, *experts.rows)
        routing = graph.call_function(send_away, arguments)
        given = [offsets, experts.ids, *experts.rows]
        arrived = [graph.call_function(_pick, (routing, at)) for at in range(len(given))]
        sources = dict.fromkeys(s for node in experts.nodes for s in node.all_input_nodes)
        weights = {
            source: graph.call_function(for_all_rows, (routing, source))
            for source in sources
            if source not in (*given, *experts.nodes) and isinstance(value_of(source), Tensor)
        }
    for node in experts.nodes:
        if node is not last:
            last.prepend(node)
        is_bias = called_name(node) == "getitem" and node.args[0] in experts.weights
        for at, (source, local) in enumerate(zip(given, arrived, strict=True)):
            if source is not None and (at == 1) == is_bias:
                node.replace_input_with(source, local)
        for source in weights.keys() & node.all_input_nodes:
            node.replace_input_with(source, weights[source])
    with graph.inserting_after(last):
        result = graph.call_function(bring_back, (routing, last))
    for node in (routing, result, *weights.values()):
        node.meta["nn_module_stack"] = last.meta.get("nn_module_stack")
    for user in users:
        user.replace_input_with(last, result)


def _pick(routing: Any, index: int) -> Tensor:
    return routing.arrived[index]


def _moves_less(found: Sequence[_Experts], inputs: Sequence[Any], world_size: int) -> Any:
    """For sizes that are symbols, the answer becomes one of Dynamo's guards."""
    tokens = spared = 0
    trips = 2 if torch.is_grad_enabled() else 1
    for experts in found:
        rows = [value_of(node) for node in (*experts.rows, experts.matmuls[-1])]
        for position, _, part in experts.weights.values():
            assert part is not None
            full = replace(part, parts=1).chunk(world_size) * (world_size - 1)
            times = trips + (trips > 1 and inputs[position].requires_grad)
            spared += times * (full - exchanged(part, world_size)) * inputs[position].itemsize
        nbytes = sum(each.numel() * each.itemsize for each in rows)
        tokens += trips * nbytes * (part.parts - 1) // part.parts  # type: ignore[union-attr]
    return tokens < spared


def _sorted_ids(offsets: fx.Node) -> fx.Node | None:
    """The value that has each row's expert, if `offsets` provably counts it."""
    counts = _chain(offsets)[0]
    if called_name(counts) != "cumsum":
        return None
    counts, experts = _chain(counts.args[0])[0], value_of(offsets).shape[0]
    bins = [counts.kwargs.get(key) for key in ("bins", "min", "max")]
    if called_name(counts) != "histc" or bins != [experts, 0, experts - 1]:
        return None
    ids = counts.all_input_nodes[0]
    while called_name(ids) in ("float", "int", "to"):
        ids = ids.all_input_nodes[0]
    source = ids.all_input_nodes[0] if called_name(ids) == "getitem" and ids.args[1] == 0 else None
    is_sorted = source and called_name(source) == "sort" and source.args[1:] == ()
    is_kept = not any(map(_may_have_effect, ids.users))
    return ids if source and is_sorted and is_kept and not source.kwargs.get("descending") else None


def _is_divided_like(bias: Stacked | None, stacked: Mapping[fx.Node, Stacked]) -> bool:
    other = next(iter(stacked.values())).part
    return bool(bias and bias.part and other and bias.part.shape[0] == other.shape[0])


def _is_rows_by_experts(matmul: fx.Node) -> bool:
    operands = [*matmul.args[:2], _offsets(matmul)]
    dimensions = [getattr(value_of(each), "ndim", 0) for each in operands]
    return dimensions == [2, 3, 1] and set(matmul.all_input_nodes) == set(operands)


def _chain(node: Any) -> list[fx.Node]:
    """A value, after those that it is only a view or a cast of."""
    return chain_to(node, _VIEWS_AND_CASTS)


def _offsets(matmul: fx.Node) -> Any:
    return matmul.kwargs.get("offs", matmul.args[2] if matmul.args[2:] else None)


def _may_have_effect(node: fx.Node) -> bool:
    name = called_name(node)
    is_write = name.endswith("_") or bool(_ASSIGNMENTS.fullmatch(name))
    is_idle = not node.users and not isinstance(value_of(node), (Tensor, torch.SymInt))
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else {}
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return is_write or is_idle or "out" in node.kwargs or bool(given.get("inplace"))


def _holder(weights: Mapping[fx.Node, Stacked]) -> str:
    return next(iter(weights.values())).name.rpartition(".")[0]
