"""Gives a tied weight a shard of its own, in a model that is already sharded."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from weakref import ref

from torch import nn

from shardpass import compat
from shardpass.passes.ir.plan import Plan
from shardpass.runtime.shards import Shard
from shardpass.sharding.parameters import carry_over
from shardpass.torch_patches.optimizers import live_optimizers
from shardpass.torch_patches.shard_tensor import as_shard_tensor

from .model import ShardedModel


def untie(model: ShardedModel, module: nn.Module, key: str, undo: ExitStack) -> None:
    """The module's parameter `key` becomes a copy, in the same unit and the same optimizers."""
    table, shards = compat.parameter_table(module), list(model.engine.shards.values())
    old = next(shard for shard in shards if shard.param is table[key])
    param = nn.Parameter(compat.dtensor_like(old.local.clone(), old.param), old.param.requires_grad)
    carry_over(old.param, param)
    undo.callback(_rebuild, model, model.plan, shards)
    undo.callback(table.__setitem__, key, old.param)
    table[key] = as_shard_tensor(param)
    # A weight goes by the first name that the model gives it, which may have been this one.
    names = {id(each): name for name, each in model.root.named_parameters()}
    both = []
    for each in (old.param, param):
        holder = model.root.get_submodule(names[id(each)].rpartition(".")[0])
        both.append(replace(old, name=names[id(each)], param=each, holder=ref(holder)))
    units = list(model.plan.units)
    at = next(at for at, unit in enumerate(units) if old.name in unit.params)
    weights, place = list(units[at].weights), units[at].params.index(old.name)
    weights[place : place + 1] = [replace(weights[place], name=shard.name) for shard in both]
    units[at] = replace(units[at], weights=tuple(weights))
    place = shards.index(old)
    untied = [*shards[:place], *both, *shards[place + 1 :]]
    _rebuild(model, replace(model.plan, units=tuple(units)), untied)
    # Wrappers share the groups of the optimizer inside them.
    groups = {id(g): g for each in live_optimizers() for g in vars(each).get("param_groups", ())}
    for group in groups.values():
        if any(each is old.param for each in group["params"]):
            for field, item in (("params", param), ("param_names", both[1].name)):
                if field in group:
                    group[field].append(item)
                    undo.callback(group[field].pop)


def _rebuild(model: ShardedModel, plan: Plan, shards: Iterable[Shard]) -> None:
    """Graphs and plans are made anew. The modules go on leading to the same object."""
    kept = {name: vars(model)[name] for name in ("entries", "_copies")}
    root, name, settings = model.root, model.engine.model, model.settings
    ShardedModel.__init__(
        model, root, name, plan, settings, model.mesh, model.session, shards, model.ignored
    )
    vars(model).update(kept)
