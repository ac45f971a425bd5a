"""Tells a sharded pipeline stage which microbatch is its last. PyTorch tells only DDP and FSDP2."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

from shardpass.sharding.slots import STATE


@cache
def accumulate_in_stages() -> None:
    from torch.distributed.pipelining.stage import _PipelineStageBase

    stock = _PipelineStageBase.backward_maybe_with_nosync
    signature = inspect.signature(stock)

    @wraps(stock)
    def backward(stage: Any, *args: Any, **kwargs: Any) -> Any:
        model = vars(stage.submod).get(STATE)
        if model is None or model.settings.memory_budget is None:
            return stock(stage, *args, **kwargs)
        is_last = signature.bind(stage, *args, **kwargs).arguments.get("last_backward")
        with nullcontext() if is_last else model.no_sync():
            return stock(stage, *args, **kwargs)

    _PipelineStageBase.backward_maybe_with_nosync = backward  # type: ignore[method-assign,assignment]
