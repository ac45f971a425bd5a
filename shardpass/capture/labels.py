"""Which of the model's modules each traced node comes from."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from shardpass.compat import tree_leaves

from . import compat

# Dynamo goes through `__dict__` where a module has a `__getattr__` of its own, as PEFT's have.
_NO_MODULES = ("_modules", "__dict__", "__self__")


class Labels:
    """Marks the nodes of the graph being traced with the module that they come from."""

    def __init__(self, undo: ExitStack) -> None:
        """`undo` removes the hooks, whose cycles through autograd Python could never collect."""
        self.undo, self._graph = undo, compat.newest_node().graph
        self._label: dict[str, Any] = {"module": ""}
        self._hooked: set[Any] = set()

    def switch(self, module: str, marks: Collection[str] = (), *_: Any) -> None:
        """What follows also gets these keys.

        "is_custom" is for the backward of a Function that is not PyTorch's, and "is_compiled" for a
        function that the model has given to `torch.compile`.
        """
        for node in reversed(self._graph.nodes):
            if "module" in node.meta:
                break
            node.meta.update(self._label)
        self._label = {"module": module, **dict.fromkeys(marks, True)}

    def follow_into_backward(self, result: Any, module: str, marks: Collection[str]) -> None:
        for leaf in tree_leaves(result):
            node = leaf.grad_fn if isinstance(leaf, Tensor) else None
            if node is not None and node not in self._hooked:
                self._hooked.add(node)
                own = [*marks, "is_custom"] if isinstance(node, BackwardCFunction) else marks
                hook = partial(self.switch, module, own)
                self.undo.enter_context(node.register_prehook(hook))


def module_path(node: fx.Node) -> str:
    """Dynamo's `L['self'].layers[0].mlp` as `layers.0.mlp`."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    source, _ = next(reversed(stack.values()))
    parts = re.findall(r"\w+", source)[2:]
    path = "".join(f".{part}" for part in parts if part not in _NO_MODULES)
    # Under mixed precision, Dynamo reaches a module through the casts around its forward.
    return re.sub(r"\.forward\.module\b", "", path).lstrip(".")
