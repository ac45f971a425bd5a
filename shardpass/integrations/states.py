"""A framework's own nested state as a sharded checkpoint, with DTensors at any depth.

Frameworks hand that state to users' hooks, which drop weights or add averaged ones, so it is
stored as it comes. The weights go where `shardpass.load` and `shardpass export` look for them.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.checkpoint.coordinator import Coordinator, operation
from shardpass.checkpoint.folder import as_path
from shardpass.checkpoint.index import INDEX_FILE
from shardpass.checkpoint.nested import put_together, read_like, take_apart
from shardpass.checkpoint.objects import from_bytes
from shardpass.checkpoint.saving import UNTOUCHED, plan_save
from shardpass.checkpoint.shares import object_part, part_of
from shardpass.checkpoint.sources import open_source, open_together
from shardpass.checkpoint.stored import read_all
from shardpass.checkpoint.tree import EXTRA, MODEL, flatten
from shardpass.errors import ShardpassError

_FORMAT = "shardpass_state"


def save_state(
    path: Any,
    model: nn.Module,
    state: Mapping[str, Any],
    weights_key: str | None = None,
    params: Mapping[str, Tensor] | None = None,
) -> None:
    """Write `state` at the first rank's `path`. Every rank that holds a part of `model` calls it.

    `state[weights_key]` is a model's `state_dict()`. Each other DTensor is split like one of
    `params`, which are by default the model's.
    """
    params = named_parameters({"": model}) if params is None else params
    with operation(model, "Saving", UNTOUCHED) as coordinator:
        target, is_in_the_way = _first_ranks(coordinator, path)
        # A folder cannot replace a file in one step, so the file stays until the folder is whole.
        folder = target.with_name(f"{target.name}.partial") if is_in_the_way else target
        rest = dict(state)
        weights = rest.pop(weights_key, None) if weights_key is not None else None
        rest, sharded, like = take_apart(rest, params)
        extra = {_FORMAT: 1, "state": rest, "like": like, "weights_key": weights_key}
        leaves = [*flatten(dict(weights), (MODEL,)), *sharded] if weights else sharded
        parts = [part_of(key, value) for key, value in leaves]
        plan_save(coordinator, folder, model, [*parts, object_part((EXTRA,), extra)]).run()
        if is_in_the_way and coordinator.is_leader:
            target.unlink()
            if folder.is_dir():
                os.replace(folder, target)


def load_state(
    path: Any, model: nn.Module | None, params: Mapping[str, Tensor] | None = None, prefix: str = ""
) -> dict[str, Any]:
    """What `save_state` wrote at the first rank's `path`, or else a file from `torch.save`.

    A tensor comes back split like its entry in `params`, where the weights' names follow `prefix`,
    or whole if it has none. Without a `model`, this process reads on its own.
    """
    if params is None:
        params = {} if model is None else named_parameters({"": model})
    together = nullcontext() if model is None else operation(model, "Loading", "Nothing changed.")
    with together as coordinator:
        path = _first_ranks(coordinator, path)[0] if coordinator else as_path(path)
        if path.is_file():
            return _read_file(path)
        source = open_together(coordinator, path) if coordinator else open_source(path)
        extra = read_all(source.tree.get(EXTRA))
        if not isinstance(extra, dict) or extra.get(_FORMAT) != 1:
            raise ShardpassError(
                f"{path} was not saved through a framework, so it has no training state of one. "
                "Read its weights with shardpass.load(path, model), once the model is sharded."
            )
        state = put_together(extra["state"], source.tree, extra["like"], params)
        if (key := extra["weights_key"]) is not None:
            weights, before = source.tree.get(MODEL, {}), prefix.format(key=key)
            state[key] = {n: read_like(v, params.get(before + n)) for n, v in weights.items()}
        return state


def is_sharded_checkpoint(path: Any) -> bool:
    return (as_path(path) / INDEX_FILE).is_file()


def remove(path: Any) -> None:
    path = as_path(path)
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.is_dir():
        shutil.rmtree(path)


def named_parameters(models: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return {
        name: param
        for prefix, model in models.items()
        for name, param in model.named_parameters(prefix, remove_duplicate=False)
    }


def _first_ranks(coordinator: Coordinator, path: Any) -> tuple[Path, bool]:
    """The path and whether it is a file or link. Names made from a metric differ by rank."""
    path = as_path(path)
    report = str(path), path.is_file() or path.is_symlink()
    text, is_file = coordinator.from_leader(report)
    return Path(text), is_file


def _read_file(path: Path) -> dict[str, Any]:
    try:
        # Mapped, so that a rank keeps no more of each tensor in memory than its own rows.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:
        # Allows NumPy's arrays and the older format, and names a class that it refuses.
        state = from_bytes(path.read_bytes(), str(path))
    if not isinstance(state, dict):
        raise ShardpassError(f"{path} holds a {type(state).__name__}. Pass a checkpoint.")
    return state
