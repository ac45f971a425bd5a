"""Which module of the model each node of a scheduled graph comes from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import fx

from . import ops


def module_names(graph: fx.Graph) -> dict[fx.Node, str]:
    """A trace that serves many blocks has names from within one. Its weights tell which."""
    return names_from_root(graph, _weights_and_their_users(graph))


def names_from_root(graph: fx.Graph, uses: Iterable[tuple[str, fx.Node]]) -> dict[fx.Node, str]:
    """Nodes name their module from the captured frame, and weights from the model's root.

    So each use of a weight votes for the frame's name. A use within a module is the surer sign.
    """
    sure, unsure = Counter[str](), Counter[str]()
    for weight, user in uses:
        holder, module = weight.rpartition(".")[0], user.meta.get("module", "")
        if not module:
            unsure[holder] += 1
        elif f".{holder}".endswith(f".{module}"):
            sure[holder.removesuffix(module).rstrip(".")] += 1
    frame = max(sure + unsure, key=lambda name: (sure[name], unsure[name], -len(name)), default="")
    return {node: f"{frame}.{node.meta.get('module', '')}".strip(".") for node in graph.nodes}


def _weights_and_their_users(graph: fx.Graph) -> Iterator[tuple[str, fx.Node]]:
    for node in graph.nodes:
        if "weight" in node.meta:
            yield from ((node.meta["weight"], user) for user in node.users)
        elif node.target is ops.reduce_scatter:
            grads: Any = node.args[3]
            yield from zip(ops.names_of(node), grads, strict=True)


def unit_around(module: str, units: Container[str]) -> str:
    """The innermost of `units` that is or contains a module, or else the root."""
    while module and module not in units:
        module = module.rpartition(".")[0]
    return module
