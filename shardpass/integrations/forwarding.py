"""Parameters that a script listed before they were sharded, as it may under DDP.

Such a list would clip no gradient, and an average over it would never move. So each of them gives
up its values and stands for its shard.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardpass.compat import tree_map_only
from shardpass.sharding.parameters import slots_of
from shardpass.sharding.unread import forget


class Forwarding(nn.Parameter):
    shard: nn.Parameter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Forwarding, current, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def grad(self) -> Any:
        return self.shard.grad

    @grad.setter
    def grad(self, value: Any) -> None:
        self.shard.grad = value


def forward_to(shards: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """Frozen ones stay as they are: their values still hold, and another model may share them."""
    for old, new in shards.items():
        if old is new or not old.requires_grad:
            continue
        forget(old)
        if type(old) is nn.Parameter:
            old.data = old.new_empty(0)
            old.__class__ = Forwarding
            vars(old)["shard"] = new


def current(param: Any) -> Any:
    return param.shard if isinstance(param, Forwarding) else param


def tie_to_shards(model: nn.Module) -> None:
    """For a weight that the model shares with one that was sharded before it."""
    for module in model.modules():
        for holder, key in slots_of(module):
            holder[key] = current(holder[key])
