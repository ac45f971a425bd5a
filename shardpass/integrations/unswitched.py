"""What libraries need to know of a sharded model even without the switch or an adapter."""

from __future__ import annotations

import sys
from functools import cache, wraps
from typing import Any

from torch import nn

from shardpass.api import AFTER_SHARDING
from shardpass.errors import ShardpassError
from shardpass.execution.controls import NOT_FOR_DDP
from shardpass.execution.model import sharded_models_in


def _adapt_accelerate() -> None:
    """Its `save_state` would keep only the first rank's shards."""
    if "accelerate" in sys.modules:
        from .saving_accelerator import take_over_stock_saving

        take_over_stock_saving()
        _explain_refusal()


@cache
def _explain_refusal() -> None:
    """On GPUs, Accelerate refuses DTensors before DDP sees them, and blames `device_map`."""
    from accelerate import Accelerator

    stock = Accelerator.prepare_model

    @wraps(stock)
    def prepare_model(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(self, model, *args, **kwargs)
        except ValueError as error:
            if "DTensor" in str(error) and sharded_models_in(model):
                raise ShardpassError(NOT_FOR_DDP) from None
            raise

    Accelerator.prepare_model = prepare_model


AFTER_SHARDING.append(_adapt_accelerate)
