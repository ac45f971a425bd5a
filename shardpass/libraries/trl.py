"""TRL's own head, a custom Function that computes log-probabilities in tiles of the vocabulary.

Dynamo would unroll its loops, and so trace it again for each length. In a sharded model it
therefore runs eagerly, and in tiles that are small enough for the budget.
"""

from __future__ import annotations

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from shardpass.capture.stand_in import StandIn
from shardpass.passes.planning.savings import DEFERRED_SHARE

_NAME = "_ChunkedLogProbFunction"
_ARGUMENTS = ["ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"]
_FEWEST_CLASSES = 256


class _Head:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    @torch.compiler.disable(reason="TRL's head runs eagerly, in tiles of its own")
    def apply(self, hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
        *before, classes = rest[:4]
        source: Any = weight.source if isinstance(weight, StandIn) else None
        if budget := source and source.runner.settings.memory_budget:
            fitting = budget // DEFERRED_SHARE // (4 * max(len(hidden), 1))
            classes = min(classes, max(fitting // _FEWEST_CLASSES, 1) * _FEWEST_CLASSES)
        return self._stock.apply(hidden, weight, *before, classes, *rest[4:])


@cache  # Dynamo guards on the object
def _head_for(stock: Any) -> _Head | None:
    names = list(inspect.signature(stock.forward).parameters) if hasattr(stock, "forward") else []
    return _Head(stock) if names[: len(_ARGUMENTS)] == _ARGUMENTS else None


def eager_head() -> AbstractContextManager[Any]:
    """These are TRL's private names. Without them, its head is traced like any other code."""
    module = sys.modules.get("trl.trainer.utils")
    head = _head_for(getattr(module, _NAME, None))
    return mock.patch.object(module, _NAME, head) if head else nullcontext()
