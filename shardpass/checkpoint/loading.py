"""`load`: check everything on every rank, and only then change the model."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from shardpass.sharding.boxes import local_box, local_part

from .coordinator import Coordinator, operation
from .initialize import rebuild_unsaved
from .matching import is_extra_state, match
from .meta import Allocator, installed, places_in
from .names import listed, parameters_by_name, plain_name
from .nested import put_together
from .optimizers import Optimizers, as_list, read_state_dicts, regrouped, restore
from .sources import find_optimizer, find_weights, open_together
from .stages import Models, as_one_model
from .stored import StoredTensor, read_all
from .tree import EXTRA, LIKE, SHARDED, UNNAMED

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

    Raises:
        ShardpassError: on every rank, if any rank fails. It says whether anything was changed.
    """
    model = as_one_model(model)
    with operation(model, "load", _UNCHANGED) as coordinator:
        optimizers = as_list(optimizer)
        entries = model.state_dict(keep_vars=True)
        source = open_together(coordinator, path, names := list(map(plain_name, entries)))
        weights = find_weights(source, names)
        is_stage = coordinator.size < dist.get_world_size()
        own = {n: weights[n] for n in names if n in weights} if source.is_of_stages else weights
        pairs, missing = match(model, entries, own if is_stage else weights, source.path, strict)
        saved_optimizer = find_optimizer(source) if optimizers else {}
        # In a file of weights alone, the name may be a parameter's.
        extra = None if EXTRA in entries else read_all(source.tree.get(EXTRA))
        unnamed = read_all(saved_optimizer.get(UNNAMED, {}))
        with installed(_memory_for_meta_tensors(coordinator, model)):
            states = []
            if (extra is not None or unnamed) and LIKE in source.tree.get(SHARDED, ()):
                like = read_all(source.tree[SHARDED][LIKE])
                params = parameters_by_name(model)
                extra, unnamed = put_together((extra, unnamed), source.tree, like, params)
            if optimizers:
                if not unnamed and (source.is_of_stages or (is_stage and not strict)):
                    saved_optimizer = regrouped(model, optimizers, saved_optimizer)
                states = read_state_dicts(model, optimizers, saved_optimizer, unnamed, weights)
            _load_weights(coordinator, model, pairs)
            for each, state in zip(optimizers, states, strict=True):
                restore(each, state)
            coordinator.check()
    if missing and coordinator.is_leader:
        warnings.warn(f"Not in {source.path}, and so unchanged: {listed(missing)}.", stacklevel=2)
    if source.merged and coordinator.is_leader:
        warnings.warn(
            f"{source.path} was saved by another number of ranks, which differed in "
            f"{listed(source.merged)}. Every rank now has the first rank's values.",
            stacklevel=2,
        )
    return extra


def _memory_for_meta_tensors(coordinator: Coordinator, model: nn.Module) -> dict[Tensor, Tensor]:
    parts, allocate = rebuild_unsaved(coordinator, model), Allocator(model)
    for place in places_in(model):
        if place.tensor.is_meta and place.tensor not in parts:
            parts[place.tensor] = allocate(place.tensor)
    return parts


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
