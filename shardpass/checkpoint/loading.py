"""`load`: check everything on every rank, and only then change the model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import local_box, local_part

from .coordinator import Coordinator, operation
from .fitting import keep_in_float32, untie_what_differs
from .initialize import initialize_the_rest
from .matching import is_extra_state, match
from .meta import Allocator, install, places_in
from .names import listed, parameters_by_name, plain_name
from .nested import put_together
from .optimizers import Optimizers, as_list, read_state_dicts, regrouped, restore
from .sources import find_optimizer, find_weights, open_together
from .stages import Models, as_one_model
from .stored import StoredTensor, StoredTree, read_all
from .tree import EXTRA, LIKE, MODEL, OPTIMIZER, SHARDED, UNNAMED, key_of

_UNCHANGED = "The model and the optimizer are unchanged."
_HALF_LOADED = "The model and the optimizer may be partly loaded: load again before using them."


def load(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
) -> Any:
    """Fill a sharded model, also one on the meta device, and return the `extra` that was saved.

    Every rank calls this, and reads only its own part. The number of ranks, the mesh and the
    policy may differ from those at saving.

    Args:
        path: a folder written by `save` or by `torch.distributed.checkpoint`, a file of weights,
            or a folder with a Hugging Face model or a PEFT adapter.
        optimizer: an optimizer or a list of them, built as those that were saved.
        strict: whether keys that only the model has, or only the file, are an error.
            If not, a tensor on the meta device that the file lacks is initialized.

    Raises:
        ShardpassError: on every rank, if any rank fails. It says whether anything was changed.
    """
    model = as_one_model(model)
    with ExitStack() as undo:
        with operation(model, "load", _UNCHANGED) as coordinator:
            entries = model.state_dict(keep_vars=True)
            source = open_together(coordinator, path, names := list(map(plain_name, entries)))
            weights = find_weights(source, names)
            is_stage = coordinator.size < dist.get_world_size()
            if is_stage and source.is_of_stages:
                weights = {name: weights[name] for name in names if name in weights}
            pairs, missing = match(model, entries, weights, source, strict)
            if strict:
                _refuse_to_merge(model, source, has_optimizer=optimizer is not None)
            untied = untie_what_differs(coordinator, model, pairs, source.path, undo)
            keep_in_float32(model, pairs, source.config is not None, undo)
            parts = _memory_for_meta_tensors(coordinator, model, pairs, missing, source)
            install(parts, undo)
            optimizers = as_list(optimizer)
            may_regroup = source.is_of_stages or (is_stage and not strict)
            extra, states = _read_beyond_weights(model, optimizers, source, weights, may_regroup)
            _load_weights(coordinator, model, pairs)
            for each, state in zip(optimizers, states, strict=True):
                restore(each, state)
        undo.pop_all()
    if coordinator.is_leader:
        _warn_of_changes(source, missing, untied)
    return extra


def _refuse_to_merge(model: nn.Module, source: StoredTree, has_optimizer: bool) -> None:
    """Buffers may be merged, as they are under DDP. Trained values would be lost."""
    trained = {key_of((MODEL, name)) for name in parameters_by_name(model)}
    state = f"{OPTIMIZER}.state."
    if lost := [
        k for k in source.merged if k in trained or (has_optimizer and k.startswith(state))
    ]:
        raise ShardpassError(
            f"{source.path} was saved by another number of ranks, each with its own "
            f"{listed(lost)}. Load it on as many ranks, or pass strict=False to give all the "
            "first rank's values."
        )


def _warn_of_changes(source: StoredTree, missing: list[str], untied: list[str]) -> None:
    warn = partial(warnings.warn, stacklevel=3)
    if missing:
        warn(f"Not in {source.path}, and so not loaded: {listed(missing)}.")
    if untied:
        warn(f"With values of their own in {source.path}, and so no longer tied: {listed(untied)}.")
    if source.merged:
        warn(
            f"{source.path} was saved by another number of ranks, which differed in "
            f"{listed(source.merged)}. Every rank now has the first rank's values."
        )


def _memory_for_meta_tensors(
    coordinator: Coordinator,
    model: nn.Module,
    pairs: Mapping[str, Any],
    missing: list[str],
    source: StoredTree,
) -> dict[Tensor, Tensor]:
    entries, allocate = model.state_dict(keep_vars=True), Allocator(model)
    parts = initialize_the_rest(coordinator, model, {id(entries[name]) for name in missing})
    filled = {id(tensor) for tensor in (*parts, *(entries[name] for name in pairs))}
    if empty := [n for n, v in entries.items() if getattr(v, "is_meta", 0) and id(v) not in filled]:
        raise ShardpassError(
            f"{source.path} lacks {listed(empty)}, which would stay on the meta device. Load "
            "those first, or call shardpass.materialize(model)."
        )
    for place in places_in(model):
        if place.tensor.is_meta and place.tensor not in parts:
            parts[place.tensor] = allocate(place.tensor)
    return parts


def _read_beyond_weights(
    model: nn.Module,
    optimizers: list[Optimizer],
    source: StoredTree,
    weights: Mapping[str, Any],
    may_regroup: bool,
) -> tuple[Any, list[dict[str, Any]]]:
    """`extra`, and the state of each optimizer."""
    saved = find_optimizer(source) if optimizers else {}
    # In a file of weights alone, the name may be a parameter's.
    extra = (
        None if weights is source.tree and EXTRA in model.state_dict() else source.tree.get(EXTRA)
    )
    extra, unnamed = read_all((extra, saved.get(UNNAMED, {})))
    if (extra is not None or unnamed) and LIKE in source.tree.get(SHARDED, ()):
        like, params = read_all(source.tree[SHARDED][LIKE]), parameters_by_name(model)
        extra, unnamed = put_together((extra, unnamed), source.tree, like, params)
    if not optimizers:
        return extra, []
    if may_regroup and not unnamed:
        saved = regrouped(model, optimizers, saved)
    return extra, read_state_dicts(model, optimizers, saved, unnamed, weights)


def _load_weights(coordinator: Coordinator, model: nn.Module, pairs: dict[str, Any]) -> None:
    entries = model.state_dict()
    in_place = {}
    for name, stored in pairs.items():
        is_tensor = isinstance(stored, StoredTensor) and isinstance(entries[name], Tensor)
        if is_tensor and not is_extra_state(name):
            # Reading twice costs time, where a staged copy would cost a second set of shards.
            stored.verify(local_box(entries[name]))
            in_place[name] = stored
        else:
            entries[name] = read_all(stored)
    coordinator.check()
    coordinator.aftermath = _HALF_LOADED
    for name, stored in in_place.items():
        stored.read_into(local_part(entries[name]), local_box(entries[name]))
    # The values are in place, but for those that hooks and `set_extra_state` handle.
    model.load_state_dict(entries)
