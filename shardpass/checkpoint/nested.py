"""DTensors at any depth of other state, such as an average of the weights.

Each is stored on its own, and noted with the name of a parameter that is split as it is. That tells
how to split it on any number of ranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass.compat import tree_map_only

from .optimizers import read_sharded
from .stored import StoredTensor, read_all
from .tree import SHARDED, KeyPath

#: Stands in the state for each DTensor that was taken out of it.
_MARK = "\0shardpass:"


class TakenApart(NamedTuple):
    rest: Any
    leaves: list[tuple[KeyPath, DTensor]]
    #: For each leaf, a parameter's name, if one is split alike.
    like: list[str | None]


def take_apart(state: Any, params: Mapping[str, Tensor]) -> TakenApart:
    names: dict[Any, str] = {}
    for name, param in params.items():
        if isinstance(param, DTensor):
            for kind in _kinds(param):
                names.setdefault(kind, name)
    leaves: list[tuple[KeyPath, DTensor]] = []
    like: list[str | None] = []

    def take_out(value: DTensor) -> str:
        leaves.append(((SHARDED, str(len(like))), value))
        like.append(next((names[kind] for kind in _kinds(value) if kind in names), None))
        return f"{_MARK}{len(like) - 1}"

    return TakenApart(tree_map_only(DTensor, take_out, state), leaves, like)


def put_together(
    rest: Any, tree: Mapping[str, Any], like: Sequence[str], params: Mapping[str, Tensor]
) -> Any:
    def put_back(text: str) -> Any:
        if not text.startswith(_MARK):
            return text
        number = text.removeprefix(_MARK)
        return read_like(tree[SHARDED][number], params.get(like[int(number)]))

    return tree_map_only(str, put_back, rest)


def read_like(stored: Any, param: Tensor | None) -> Any:
    """Split as the parameter is, or unsharded if there is none."""
    if isinstance(stored, StoredTensor) and isinstance(param, DTensor) and not param.is_meta:
        return read_sharded(stored, param)
    return read_all(stored)


def _kinds(tensor: DTensor) -> tuple[Any, Any]:
    """What a parameter that is split alike shares with it: at best, and at least."""
    layout = tensor.device_mesh, tensor.placements, tensor.ndim
    return (layout, tuple(tensor.shape)), layout
