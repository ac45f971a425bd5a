"""`copy.deepcopy` of a sharded model. A rank that makes one alone gets a plain model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.sharding.slots import STATE
from shardpass.torch_patches.lone_reads import fetched, is_alone_with, like
from shardpass.torch_patches.optimizers import UNTRAINABLE

_NOT_AVERAGED = (
    "This optimizer holds a copy of a sharded model that this rank made without the others, so "
    "its gradients are not averaged over the ranks. If all ranks make the copy, call "
    "torch.distributed.barrier() before it. To train it on one rank, copy it once more."
)


class Copier:
    """Stands in a module's `__dict__` for its `__deepcopy__`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, memo: dict[Any, Any]) -> nn.Module:
        module = self.module
        states = [vars(inner)[STATE] for inner in module.modules() if STATE in vars(inner)]
        is_outermost = bool(states) and (Copier, id(states[0])) not in memo
        memo.update({(Copier, id(state)): True for state in states})
        if not (is_outermost and is_alone_with("deepcopy", module.parameters())):
            return compat.deepcopy_by_class(module, memo)
        memo.update({id(state): object() for state in states})
        with torch.no_grad():
            for param in module.parameters():
                if isinstance(param, DTensor) and id(param) not in memo:
                    memo[id(param)] = like(param, fetched(param))
                    UNTRAINABLE[memo[id(param)]] = _NOT_AVERAGED
        copy = compat.deepcopy_by_class(module, memo)
        for inner in copy.modules():
            _remove_ours(vars(inner))
        return copy


def _remove_ours(table: dict[Any, Any]) -> None:
    for name, value in list(table.items()):
        if name == STATE or _is_ours(value):
            while _is_ours(value := getattr(value, "shadowed", None)):
                pass
            table.pop(name) if value is None else table.update({name: value})
        elif str(name).endswith("_hooks") and isinstance(value, dict):
            _remove_ours(value)


def _is_ours(value: Any) -> bool:
    """An object or a function of shardpass's, also within a `partial` or a wrapped hook."""
    inner = getattr(value, "func", None) or getattr(value, "hook", None) or value
    return str(getattr(inner, "__module__", "")).startswith("shardpass.")
