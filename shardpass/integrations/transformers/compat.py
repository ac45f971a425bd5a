"""Every private name of transformers' that is relied on, as of 5.27.

`Trainer` has no public hook for wrapping, clipping or checkpoints, so its private ones are
overridden here, and each leads to a method of `ShardpassTrainer`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import Trainer

from shardpass.errors import ShardpassError


class TrainerHooks(Trainer, ABC):
    @abstractmethod
    def shard(self, model: nn.Module) -> nn.Module: ...

    @abstractmethod
    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor: ...

    @abstractmethod
    def save_optimizer(self, folder: str) -> None: ...

    @abstractmethod
    def load_optimizer(self, folder: str) -> None: ...

    @abstractmethod
    def load_weights(self, folder: str, stock: Callable[[], None]) -> None: ...

    def write_model(self, folder: str, state_dict: dict[str, Any]) -> None:
        """The weights, the tokenizer and the arguments, as the stock Trainer writes them."""
        self._save(folder, state_dict=state_dict)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model need not fit there, and sharding moves it. But TRL may run it before."""
        if getattr(self.args, "precompute_ref_log_probs", False):
            super()._move_model_to_device(model, device)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return self.shard(model)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self.clip_gradients(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self.clip_gradients(model, torch.inf) if grad_norm is None else grad_norm

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # The first rank finishes it and removes old ones, which the others may read next.
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.save_optimizer(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.load_optimizer(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        stock = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self.load_weights(resume_from_checkpoint, stock)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        self.load_weights(self.state.best_model_checkpoint, super()._load_best_model)


def check_hooks() -> None:
    """An override of a method that was renamed would silently never run."""
    # Releases without these two clip through Accelerate, which is right for plain shards.
    optional = ("_clip_grad_norm", "_get_grad_norm", "_abc_impl")
    for name in vars(TrainerHooks):
        is_hook = name.startswith("_") and not name.startswith("__") and name not in optional
        if is_hook and not hasattr(Trainer, name):
            raise ShardpassError(
                f"The Trainer of transformers {transformers.__version__} has no {name}, which "
                "ShardpassTrainer must replace. Install transformers 5.27."
            )


def omits_weights_on_saving(model: nn.Module) -> bool:
    return bool(getattr(model, "_keys_to_ignore_on_save", None))
