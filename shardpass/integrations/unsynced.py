"""Under DDP, a step after `no_sync` trains each rank's own copy of the weights, as local SGD does.

Sharded weights have no such copies. The step would train on averaged gradients, in silence.
"""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardpass.checkpoint.optimizers import parameters_of
from shardpass.errors import ShardpassError
from shardpass.execution.model import ShardedModel, sharded_models_in
from shardpass.runtime.gradients import Mode

_watched: WeakSet[ShardedModel] = WeakSet()


def refuse_local_steps(model: nn.Module) -> None:
    _watched.update(sharded_models_in(model))
    _watch_steps()


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for engine in (model.engine for model in _watched):
        if engine.gradients.was_holding and engine.gradients.mode is Mode.IDLE:
            ours = {id(shard.param) for shard in engine.shards.values()}
            if any(id(p) in ours and p.grad is not None for p in parameters_of(optimizer)):
                raise ShardpassError(
                    "The optimizer steps after a backward under no_sync, as for LocalSGD or to "
                    "average gradients by hand. That needs each rank's own gradients and weights, "
                    "which a sharded model does not have. Remove LocalSGD, or run the last "
                    "backward before each step outside no_sync."
                )
