"""A joint trace as plain data for JSON. Reading it can name operators, but runs no code."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_list

from shardpass.passes.compat import expression_of, hint_of, storage_bytes, storage_id

from . import compat
from .results import Layout, Output
from .trace_symbols import decode_expression, encode_expression

KEPT_META = ("val", "module", "tangent")
_OWN_OPERATORS = ("shardpass.rng_state.", "shardpass.swap_rng_state.")
#: What a trace calls besides operators: these pick a result, or compute a size.
PLAIN_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(operator.getitem, operator.add, operator.sub, operator.mul, operator.neg),
        *(operator.floordiv, operator.mod, operator.pow),
        *(torch.sym_max, torch.sym_min, torch.sym_sum),
    )
}
_SEQUENCES: dict[type, str] = {
    list: "list",
    immutable_list: "list",
    tuple: "tuple",
    torch.Size: "size",
}
_NAMED = {
    str(value): value
    for value in (..., *vars(torch).values())
    if value is ... or type(value) in (torch.dtype, torch.layout, torch.memory_format)
}


class NotCacheable(Exception):
    """This graph is traced in every run. The message says why."""


class Joint(NamedTuple):
    """Forward and backward in one graph."""

    graph: fx.Graph
    #: Owns the constants that the graph refers to.
    root: nn.Module
    layout: Layout


class Encoder:
    """Numbers nodes and storages as it meets them, so what is shared stays so."""

    def __init__(self) -> None:
        self._nodes: dict[fx.Node, int] = {}
        self._storages: dict[int, int] = {}

    def call(self, node: fx.Node) -> list[Any]:
        self._nodes[node] = len(self._nodes)
        return [self.value(node.args), self.value(list(node.kwargs.items()))]

    def value(self, value: Any) -> Any:
        kind = type(value)  # exactly: a subclass may behave in any way
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is fx.Node:
            return ["node", self._nodes[value]]
        if kind in _SEQUENCES:
            return [_SEQUENCES[kind], *map(self.value, value)]
        if kind is compat.FakeTensor:
            storage = self._storages.setdefault(storage_id(value), len(self._storages))
            place = (storage, storage_bytes(value), value.storage_offset())
            return ["tensor", *map(self.value, (*place, *_metadata(value)))]
        if kind is torch.SymInt:
            return ["symbolic", encode_expression(expression_of(value)), hint_of(value)]
        if kind is slice:
            return ["slice", *map(self.value, (value.start, value.stop, value.step))]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is torch.device:
            return ["device", str(value)]
        if value is ... or kind in (torch.dtype, torch.layout, torch.memory_format):
            return ["named", str(value)]
        raise NotCacheable(f"it has a {kind.__name__}")


class _Decoder:
    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._sizes: dict[str, torch.SymInt] = {}
        self._mode = compat.fake_mode()

    def value(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        if data[0] == "symbolic":
            return self._size(*data[1:])
        parts = [self.value(part) for part in data[1:]]
        match data[0]:
            case "node":
                return self.nodes[parts[0]]
            case "list":
                return parts
            case "tuple":
                return tuple(parts)
            case "size":
                return torch.Size(parts)
            case "tensor":
                return self._tensor(*parts)
            case "slice":
                return slice(*parts)
            case "complex":
                return complex(*parts)
            case "device":
                return torch.device(*parts)
        return _NAMED[parts[0]]

    def _size(self, expression: Any, hint: int) -> torch.SymInt:
        key = repr(expression)
        if key not in self._sizes:
            self._sizes[key] = compat.symbolic_size(decode_expression(expression), hint)
        return self._sizes[key]

    def _tensor(self, storage: int, nbytes: int, offset: int, *metadata: Any) -> Tensor:
        shape, strides, dtype, device = metadata
        if storage not in self._storages:
            block = torch.empty(nbytes, dtype=torch.uint8, device="meta")
            self._storages[storage] = block.untyped_storage()
        empty = torch.empty(0, dtype=dtype, device="meta")
        empty.set_(self._storages[storage], offset, shape, strides)
        return compat.FakeTensor(self._mode, empty, device)


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or tensor.is_conj() or tensor.is_neg():
        raise NotCacheable("it has a tensor that is not dense and plain")
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def encode(joint: Joint) -> dict[str, Any]:
    encoder = Encoder()
    nodes, constants = [], {}
    for node in joint.graph.nodes:
        target = _operator_name(node.target) if node.op == "call_function" else node.target
        if node.op == "get_attr":
            constants[target] = encoder.value(_constant_parts(getattr(joint.root, target)))
        meta = {key: encoder.value(value) for key, value in node.meta.items()}
        nodes.append([node.op, target, node.name, *encoder.call(node), meta])
    return {
        "nodes": nodes,
        "constants": constants,
        "outputs": encoder.value([astuple(output) for output in joint.layout.outputs]),
        "origins": encoder.value(list(joint.layout.origins.items())),
    }


def decode(data: Mapping[str, Any]) -> Joint:
    decoder, graph, root = _Decoder(), fx.Graph(), nn.Module()
    for op, target, name, args, kwargs, meta in data["nodes"]:
        if op == "call_function":
            target = _operator(target)
        node = graph.create_node(op, target, decoder.value(args), dict(decoder.value(kwargs)), name)
        node.meta = {key: decoder.value(value) for key, value in meta.items()}
        decoder.nodes.append(node)
    for name, parts in data["constants"].items():
        root.register_buffer(name, _constant(*decoder.value(parts)))
    outputs = [Output(*fields) for fields in decoder.value(data["outputs"])]
    return Joint(graph, root, Layout(outputs, dict(decoder.value(data["origins"]))))


def _operator_name(target: Any) -> str:
    if target in PLAIN_FUNCTIONS.values():
        return target.__name__
    if compat.is_operator(target) and str(target).startswith(("aten.", "prims.", *_OWN_OPERATORS)):
        return str(target)
    raise NotCacheable(f"it runs {target}")


def _operator(name: str) -> Any:
    if name in PLAIN_FUNCTIONS:
        return PLAIN_FUNCTIONS[name]
    target = reduce(getattr, name.split("."), torch.ops)
    if _operator_name(target) != name:
        raise NotCacheable(f"it runs {name}")
    return target


def _constant_parts(constant: Any) -> tuple[Any, ...]:
    if type(constant) is not Tensor or constant.requires_grad or not constant.is_contiguous():
        raise NotCacheable("it has a constant that is not a plain tensor")
    return constant.flatten().tolist(), *_metadata(constant)


def _constant(values: Sequence[Any], *metadata: Any) -> Tensor:
    shape, strides, dtype, device = metadata
    return torch.tensor(values, dtype=dtype, device=device).as_strided(shape, strides)
