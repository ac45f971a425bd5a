"""Changes that a model needs before it can hold a file's values, as `from_pretrained` makes them.

Each is undone if the load fails.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.compat import dtensor_with, spec_of, swap_contents
from shardpass.errors import ShardpassError
from shardpass.execution.model import sharded_models_in
from shardpass.execution.untying import untie
from shardpass.sharding.boxes import local_box, local_part

from .coordinator import Coordinator
from .hugging_face import Pretrained
from .names import listed, plain_name
from .stored import StoredTensor


def untie_what_differs(
    coordinator: Coordinator, model: nn.Module, pairs: dict[str, Any], path: Path, undo: ExitStack
) -> list[str]:
    """Leave in `pairs` one name for each tensor. Returns the names that are no longer tied."""
    entries, library = model.state_dict(keep_vars=True), Pretrained(model)
    ties: dict[int, list[str]] = {}
    # The weight to which transformers ties the others comes first.
    for name in sorted(pairs, key=lambda name: bool(library.tie_tables(plain_name(name)))):
        if isinstance(entries[name], Tensor) and isinstance(pairs[name], StoredTensor):
            ties.setdefault(id(entries[name]), []).append(name)
    first_of = {name: first for first, *others in ties.values() for name in others}
    own = [n for n, first in first_of.items() if _differ(pairs[n], pairs[first], entries[n])]
    differing = coordinator.decide(own, lambda each: sorted(set().union(*each)))
    for name in first_of.keys() - differing:
        del pairs[name]
    paths = {plain_name(name): name for name, _ in model.named_parameters(remove_duplicate=False)}

    def place_of(name: str) -> tuple[nn.Module, str]:
        module, _, key = paths[plain_name(name)].rpartition(".")
        return model.get_submodule(module), key

    for name in differing:
        tables, shard = library.tie_tables(plain_name(name)), entries[name]
        owners = [
            state
            for state in sharded_models_in(model)
            if any(each.param is shard for each in state.engine.shards.values())
        ]
        if not (tables and owners) or place_of(name) == place_of(first_of[name]):
            raise ShardpassError(
                f"{listed([first_of[name], name])} are one tensor in the model, and have different "
                f"values in {path}. Give each its own before shard_compile."
            )
        untie(owners[0], *place_of(name), undo)
        for table, key in tables:
            undo.callback(table.__setitem__, key, table.pop(key))
    return differing


def _differ(first: StoredTensor, second: StoredTensor, tensor: Tensor) -> bool:
    """In this rank's part."""
    if first is second:
        return False
    for piece in local_box(tensor).pieces(tensor.itemsize):
        values = torch.empty(2, *piece.sizes, dtype=tensor.dtype, device="cpu")
        first.read_into(values[0], piece)
        second.read_into(values[1], piece)
        if not torch.equal(*values.view(2, -1).view(torch.uint8)):  # NaN equals itself here
            return True
    return False


def keep_in_float32(
    model: nn.Module, pairs: Mapping[str, Any], is_pretrained: bool, undo: ExitStack
) -> None:
    """transformers builds some tensors in 16 bits, and gives them 32 only on loading."""
    entries, library = model.state_dict(keep_vars=True), Pretrained(model)
    for name, stored in pairs.items():
        tensor = entries[name]
        is_due = is_pretrained or getattr(stored, "dtype", None) == torch.float32
        is_new = isinstance(tensor, Tensor) and tensor.is_meta
        if is_due and is_new and library.keeps_in_float32(plain_name(name), tensor):
            undo.callback(_convert, tensor, tensor.dtype)
            _convert(tensor, torch.float32)


def _convert(tensor: Tensor, dtype: torch.dtype) -> None:
    other = local_part(tensor).to(dtype)
    if isinstance(tensor, DTensor):
        other = dtensor_with(other, spec_of(tensor))
    swap_contents(tensor, other.requires_grad_(tensor.requires_grad))
