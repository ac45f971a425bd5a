"""Nested state to flat keys and back, under the names that PyTorch's checkpoints use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

KeyPath = tuple[str | int, ...]

# The top of the tree. `RANKS` has, under each rank's number, what differs from the first rank's.
MODEL, OPTIMIZER, EXTRA, RANKS = "model", "optimizer", "extra", "ranks"
#: Where the DTensors of `EXTRA` are, by number, and under `LIKE` the parameters that they follow.
SHARDED, LIKE = "sharded", "like"
#: Under `OPTIMIZER`: state that has no place under a parameter's name. Its DTensors join those.
UNNAMED = "unnamed"


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def flatten(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if _is_leaf(value):
        yield path, value
    else:
        for step, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(inner, (*path, step))


def unflatten(leaves: Mapping[KeyPath, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    branches: dict[str | int, dict[KeyPath, Any]] = {}
    for path, leaf in leaves.items():
        branches.setdefault(path[0], {})[path[1:]] = leaf
    node = {step: unflatten(branch) for step, branch in branches.items()}
    if node and all(isinstance(step, int) for step in node):
        return [node.get(index) for index in range(int(max(node)) + 1)]
    return node


def _is_leaf(value: Any) -> bool:
    if isinstance(value, Mapping):
        # Keys would not bring back a mapping that is empty, or has other keys than strings.
        return not value or not all(isinstance(key, str) for key in value)
    if isinstance(value, list):
        return all(_is_leaf(item) and not isinstance(item, Tensor) for item in value)
    return True
