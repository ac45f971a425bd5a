"""How a `Trainer` wraps, clips, saves and loads a sharded model.

It has no public hook for those. So its private ones are overridden here, and this file has every
private name of the Trainer's that is relied on, as of transformers 5.27.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardpass.checkpoint.loading import load
from shardpass.checkpoint.optimizers import with_dtypes
from shardpass.checkpoint.pretrained import write_pretrained
from shardpass.errors import ShardpassError
from shardpass.integrations import splitting, states
from shardpass.integrations.saving_accelerator import OPTIMIZER_FOLDER
from shardpass.torch_patches.clip import clip_grad_norm_


class TrainerHooks(Trainer):
    has_sharded = False

    def shard(self, model: Any) -> nn.Module:
        """Again at each use, since adapters may have been added."""
        self.accelerator.shard(model, [self.optimizer] if self.optimizer else [])
        self.has_sharded = True
        return model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls this. The first writes what `from_pretrained` opens."""
        folder = self.args.output_dir if output_dir is None else output_dir
        model = self.shard(self.model)
        write_pretrained(
            model, "save_model", lambda: self._save(folder, state_dict=model.state_dict())
        )
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model need not fit there, and sharding moves it. But TRL may run it before."""
        if getattr(self.args, "precompute_ref_log_probs", False):
            super()._move_model_to_device(model, device)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return self.shard(model)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return _clip(self, model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return _clip(self, model, torch.inf) if grad_norm is None else grad_norm

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # The first rank finishes it and removes old ones, which the others may read next.
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.optimizer is not None and self.lr_scheduler is not None
        model = self.shard(self.model)
        state = {
            "optimizer": with_dtypes(self.optimizer, self.optimizer.state_dict()),
            "scheduler": self.lr_scheduler.state_dict(),
        }
        states.save_state(Path(output_dir, OPTIMIZER_FOLDER), model, state)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        assert self.optimizer is not None and self.lr_scheduler is not None
        folder, read = Path(checkpoint), partial(states.load_state, model=self.shard(self.model))
        optimizer, scheduler = folder / OPTIMIZER_NAME, folder / SCHEDULER_NAME
        if (folder / OPTIMIZER_FOLDER).exists():
            state = read(folder / OPTIMIZER_FOLDER)
        elif optimizer.exists() or scheduler.exists():
            state = {"optimizer": read(optimizer), "scheduler": read(scheduler)}
        else:  # from save_only_model, with which the stock Trainer also starts both afresh
            return
        splitting.load_optimizer(self.optimizer, state["optimizer"])
        self.lr_scheduler.load_state_dict(state["scheduler"])

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        stock = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        _load_weights(self.shard(self.model), resume_from_checkpoint, stock)

    def _load_best_model(self) -> None:
        folder = self.state.best_model_checkpoint
        assert folder is not None
        _load_weights(self.shard(self.model), folder, super()._load_best_model)


def check_hooks() -> None:
    """An override of a method that was renamed would silently never run."""
    # Releases without these two clip through Accelerate, which is right for plain shards.
    optional = ("_clip_grad_norm", "_get_grad_norm")
    for name in vars(TrainerHooks):
        is_hook = name.startswith("_") and not name.startswith("__") and name not in optional
        if is_hook and not hasattr(Trainer, name):
            raise ShardpassError(
                f"The Trainer of transformers {transformers.__version__} has no {name}, which "
                "ShardpassTrainer must replace. Install transformers 5.27."
            )


def _clip(trainer: Trainer, model: nn.Module, max_norm: float) -> Tensor:
    trainer.accelerator.unscale_gradients()
    return clip_grad_norm_(model.parameters(), max_norm)


def _load_weights(model: nn.Module, folder: str, stock: Callable[[], None]) -> None:
    if any(Path(folder, n).is_file() for n in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        load(folder, model, strict=not getattr(model, "_keys_to_ignore_on_save", None))
    else:  # adapters, which are small enough for each rank to read whole
        with splitting.accepting_unsharded_tensors(model):
            stock()
