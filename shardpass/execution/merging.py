"""Shards a model that has sharded parts: they become its units, and their shards stay in place."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardpass.sharding.casts import remove_casts
from shardpass.sharding.parameters import KEPT
from shardpass.sharding.slots import STATE

from .controls import remove_controls
from .entries import Entry
from .model import MODELS, ShardedModel


@contextmanager
def taking_over(
    root: nn.Module, mesh: DeviceMesh, merged: Collection[ShardedModel]
) -> Iterator[None]:
    """Within, `shard_compile(root)` keeps the shards that other models on this mesh have made.

    Those in `merged` end, unless the body raises. Any other goes on, and shares these weights.
    """
    for model in merged:
        model.reshard()
        model.slots.refresh(is_strict=False)
        if model.engine.gradients.is_pending:
            model.finish_accumulation()
    with ExitStack() as undo:
        undo.callback(KEPT.clear)
        _keep_shards(root, mesh)
        for model in merged:
            _leave_modules(model, undo)
        yield
        undo.pop_all()
    KEPT.clear()
    for model in merged:
        MODELS.discard(model)
        del model.session.engines[model.engine.model]


def has_grown(model: ShardedModel) -> bool:
    """Whether it has trainable parameters that it did not have when it was sharded."""
    if model.slots.unsharded or model.slots.installed:  # its own are plain at the moment
        return False
    ignored = set(map(id, model.ignored))
    plain = (param for param in model.root.parameters() if not isinstance(param, DTensor))
    return any(param.requires_grad and id(param) not in ignored for param in plain)


def _keep_shards(root: nn.Module, mesh: DeviceMesh) -> None:
    params = set(map(id, root.parameters()))
    for model in (model for model in MODELS if model.mesh == mesh):
        for weight in (weight for unit in model.plan.units for weight in unit.weights):
            if id((shard := model.engine.shards[weight.name]).param) in params:
                KEPT[id(shard.param)] = weight, shard


def _leave_modules(model: ShardedModel, undo: ExitStack) -> None:
    modules = [module for module in model.slots.modules if vars(module).get(STATE) is model]
    for table in map(vars, (*modules, *model.entries)):
        undo.callback(table.update, dict(table))
    for entry in model.entries:
        # A wrapper that someone has put around an entry goes on calling it.
        vars(entry)["_enter"] = _call_method
        if (table := vars(entry.module)).get(entry.name) is entry:
            del table[entry.name]
            table.update({entry.name: entry.shadowed} if entry.shadowed else {})
    for module in modules:
        del vars(module)[STATE]
        remove_controls(module)
        remove_casts(module)
    if vars(model.root).get("no_sync") == model.no_sync:
        del vars(model.root)["no_sync"]


def _call_method(entry: Entry, args: Any, kwargs: Any) -> Any:
    return entry.__wrapped__(*args, **kwargs)
