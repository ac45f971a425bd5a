"""Reads Dynamo's graphs. Their nodes call Python's functions and methods, which have no schema."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch import fx


def value_of(node: Any) -> Any:
    """What a node produced while tracing. Any other argument is its own value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def called_name(node: fx.Node) -> str:
    """Of the function or method that a node calls, if any."""
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if is_call else ""


def chain_to(node: Any, names: Container[str]) -> list[fx.Node]:
    """A value, after those from which calls of these names make it with no other input."""
    is_link = called_name(node) in names and len(node.all_input_nodes) == 1
    return [*chain_to(node.all_input_nodes[0], names), node] if is_link else [node]


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    """With the bodies of its checkpoints and the like."""
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]
