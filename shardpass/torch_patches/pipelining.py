"""Runs a sharded pipeline stage's backwards as microbatches. PyTorch knows only DDP and FSDP2."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

import torch.distributed as dist

from shardpass.sharding.slots import STATE

from .clip import PIPELINES
from .compat import to_replace


def notice_pipelines() -> None:
    if "torch.distributed.pipelining" in sys.modules:
        _patch_stages()


@cache
def _patch_stages() -> None:
    from torch.distributed.pipelining.stage import _PipelineStageBase

    stock = to_replace(_PipelineStageBase, "backward_maybe_with_nosync")

    @wraps(stock)
    def backward(
        stage: Any, backward_type: str, bwd_kwargs: Any, last_backward: bool = False
    ) -> Any:
        model = vars(stage.submod).get(STATE)
        if model is None:
            return stock(stage, backward_type, bwd_kwargs, last_backward)
        model.hold_between_microbatches(gradients=True, weights=True)
        if last_backward:
            for param in stage.submod.parameters():
                PIPELINES[param] = stage.group or dist.group.WORLD
        # A graph's backward for the weights alone would repeat all its work for the inputs. So
        # where a schedule splits the two, the first half does both.
        if backward_type == "weight":
            if last_backward:
                model.finish_accumulation()
            return (), None
        if backward_type == "input" and bwd_kwargs["output_grads"] is None:  # of the losses
            bwd_kwargs = {**bwd_kwargs, "output_grads": [None] * len(bwd_kwargs["stage_output"])}
        with nullcontext() if last_backward and backward_type == "full" else model.no_sync():
            return stock(stage, "full", bwd_kwargs, last_backward)

    _PipelineStageBase.backward_maybe_with_nosync = backward  # type: ignore[method-assign,assignment]
