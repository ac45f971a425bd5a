"""Which nodes share memory, which write to it, and what therefore depends on what.

Graphs keep the model's in-place ops, so data edges alone do not tell. A node without a schema says
what it writes in `meta["writes"]`, as places among its operands. Otherwise it may write to all.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from shardpass.passes.compat import schema_of, storage_id, tree_leaves

from .experts import is_exchange, is_grouped
from .sizes import is_number, tensors_of

# These update running statistics although their schemas do not say so.
_UNDECLARED_WRITERS = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
}


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """What an operator was given, by the names in its schema, and the defaults of the rest."""
    declared = schema_of(op).arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def aliased_arguments(op: Any, args: Any, kwargs: Any, written: bool) -> list[Any]:
    """The values whose memory an operator shares with its result, or only those that it writes."""
    declared = [a for a in schema_of(op).arguments if a.alias_info]
    names = [a.name for a in declared if a.alias_info.is_write or not written]
    given = named_arguments(op, args, kwargs) if names else {}
    return [leaf for name in names for leaf in tree_leaves(given[name]) if leaf is not None]


def running_statistics(node: fx.Node) -> list[fx.Node]:
    """The running statistics that a batch norm in training mode updates."""
    schema = schema_of(node.target)
    if schema is None or schema.name not in _UNDECLARED_WRITERS:
        return []
    _, _, _, mean, variance, is_training, *_ = node.args
    return [n for n in (mean, variance) if is_training and isinstance(n, fx.Node)]


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Unlike `all_input_nodes` with repeats, so that each keeps its place through all passes."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def is_builtin(node: fx.Node) -> bool:
    """Whether it calls one of PyTorch's own operators."""
    schema = schema_of(node.target)
    return schema is not None and schema.name.startswith(("aten::", "prims::"))


def is_kernel(node: fx.Node) -> bool:
    """Whether a node does nothing but write to some of its operands, by the values of all."""
    return "is_kernel" in node.meta


def _only_reads(node: fx.Node) -> bool:
    """For a node without a schema: whether it is Python's, or one that a pass has made."""
    is_ours = "inner" in node.meta or is_exchange(node)
    return (
        node.op != "call_function" or node.target is operator.getitem or is_ours or is_number(node)
    )


def written_by(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node may change in place."""
    schema = schema_of(node.target)
    if schema is None:
        if _only_reads(node):
            return []
        operands = operands_of(node)
        if "writes" in node.meta:
            return [operands[at] for at in node.meta["writes"]]
        return [each for each in operands if tensors_of(each)]
    if schema.name in _UNDECLARED_WRITERS:
        return running_statistics(node)
    return aliased_arguments(node.target, node.args, node.kwargs, written=True)


def aliased_input(node: fx.Node) -> fx.Node | None:
    """The input whose memory a node's result shares, if any."""
    if node.target is operator.getitem:
        source = node.all_input_nodes[0]
        return source if aliased_input(source) else None
    schema = schema_of(node.target)
    if schema is None:
        return None
    if any(result.alias_info for result in schema.returns):
        shared = aliased_arguments(node.target, node.args, node.kwargs, False)
        return next((each for each in shared if isinstance(each, fx.Node)), None)  # not conj(1j)
    # Ops such as _unsafe_view hide the alias from their schema, but not from the traced values.
    storages = set(map(storage_id, tensors_of(node)))
    sharing = (n for n in node.all_input_nodes for t in tensors_of(n) if storage_id(t) in storages)
    return next(sharing, None)


def is_understood(node: fx.Node) -> bool:
    """Whether all that an operator may share or keep of its inputs' memory is known.

    Another library's may hold on to an input, and a sparse tensor does so without a storage.
    """
    if schema_of(node.target) is None:
        return is_kernel(node) or (_only_reads(node) and not is_exchange(node))
    values = tree_leaves(node.meta.get("val"))
    is_dense = all(v.layout == torch.strided for v in values if isinstance(v, torch.Tensor))
    return is_dense and (is_builtin(node) or is_grouped(node))


def memory_roots(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the node that allocated the memory that it refers to."""
    roots: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        source = aliased_input(node)
        roots[node] = roots.get(source, source) if source else node
    return roots


def writers_of(
    nodes: Iterable[fx.Node], roots: Mapping[fx.Node, fx.Node]
) -> dict[fx.Node, list[fx.Node]]:
    """For the root of each memory that some of these nodes write to: those nodes, in order."""
    writers: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        for written in written_by(node):
            writers.setdefault(roots[written], []).append(node)
    return writers


def dependence(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each node, all that give it a value, by argument or by an earlier write."""
    roots = memory_roots(graph)
    last_write: dict[fx.Node, fx.Node] = {}
    sources: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        writes = (last_write.get(roots[source]) for source in node.all_input_nodes)
        sources[node] = [*node.all_input_nodes, *filter(None, writes)]
        last_write.update({roots[written]: node for written in written_by(node)})
    return sources


def draws_numbers(op: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    # Fused attention carries the tag whether or not it drops anything.
    return bool(named_arguments(op, args, kwargs).get("dropout_p", True))


def is_random(node: fx.Node) -> bool:
    return draws_numbers(node.target, node.args, node.kwargs)


def has_effect(node: fx.Node) -> bool:
    """Whether a node must run although nothing uses its result."""
    if node.op != "call_function":
        return node.op != "get_attr"
    schema = schema_of(node.target)
    if schema is None:
        is_arithmetic = isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat))
        return not (is_arithmetic or node.target is operator.getitem or "inner" in node.meta)
    return not is_builtin(node) or not schema.returns or is_random(node) or bool(written_by(node))


def remove_dead_nodes(graph: fx.Graph, harmless: Container[fx.Node] = ()) -> None:
    """The operators in `harmless` write only to their own results."""
    for node in reversed(graph.nodes):
        is_pure = not has_effect(node) or (node in harmless and node.op != "placeholder")
        if not node.users and is_pure:
            graph.erase_node(node)
