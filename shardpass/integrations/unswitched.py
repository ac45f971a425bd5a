"""What libraries need to know of a sharded model even without the switch or an adapter."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from shardpass.api import AFTER_SHARDING
from shardpass.errors import ShardpassError
from shardpass.execution.controls import NOT_FOR_DDP
from shardpass.execution.model import sharded_models_in
from shardpass.execution.unsharded import gathered
from shardpass.libraries.bitsandbytes import has_four_bit_shard
from shardpass.torch_patches.shard_tensor import ShardTensor

from . import compat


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


def _adapt_trl() -> None:
    if module := sys.modules.get("trl.generation.vllm_generation"):
        _send_unsharded_weights(module.VLLMGeneration)


@cache
def _send_unsharded_weights(generation: Any) -> None:
    """Every rank walks the weights that go to vLLM, so each is gathered when its turn comes."""
    stock = getattr(generation, compat.WEIGHTS_FOR_VLLM, None)

    def weights(self: Any) -> Iterator[tuple[str, Tensor]]:
        assert stock is not None
        # TRL dequantizes a 4-bit weight only if it has bitsandbytes' class.
        has_codes = any(map(has_four_bit_shard, self.model.modules()))
        with gathered(self.model) if has_codes else nullcontext():
            for name, weight in stock(self):
                yield name, weight.full_tensor() if isinstance(weight, ShardTensor) else weight

    if stock:
        setattr(generation, compat.WEIGHTS_FOR_VLLM, weights)


def _adapt_sentence_transformers() -> None:
    if module := sys.modules.get("sentence_transformers.base.trainer"):
        _evaluate_on_all_ranks(module)


@cache
def _evaluate_on_all_ranks(trainer: Any) -> None:
    """As under FSDP. Else the first rank sends the others work from within the model's method."""
    if stock := getattr(trainer, "distributed_evaluation", None):
        trainer.distributed_evaluation = lambda model, enabled=True: stock(
            model, enabled=enabled and not sharded_models_in(model)
        )


AFTER_SHARDING.extend([_adapt_accelerate, _adapt_trl, _adapt_sentence_transformers])
