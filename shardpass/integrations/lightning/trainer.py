"""The strategy as Lightning's `Trainer` uses it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from shardpass.checkpoint.loading import load
from shardpass.checkpoint.optimizers import with_dtypes
from shardpass.errors import ShardpassError
from shardpass.execution.model import ShardedModel, sharded_models_in
from shardpass.integrations import states
from shardpass.integrations.splitting import accepting_unsharded_tensors, load_optimizer
from shardpass.torch_patches.clip import clip_grad_norm_

from .hyperparameters import sealed, with_stand_ins
from .ranks import Ranks, clip_by_value, is_on_meta
from .steps import UnevenBatches, no_sync

_AVERAGE = (
    "keeps an unsharded copy of the model. Average a copy.deepcopy of the sharded model, made in "
    "on_fit_start, instead."
)
_REFUSED_CALLBACKS = {
    WeightAveraging: _AVERAGE,
    StochasticWeightAveraging: _AVERAGE,
    ModelPruning: "replaces parameters during training. Prune the model before fit instead.",
}


class ForTrainer(Ranks, ParallelStrategy):
    _models: list[ShardedModel]

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup(self, trainer: Trainer) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for kind, reason in _REFUSED_CALLBACKS.items():
                if isinstance(callback, kind):
                    raise ShardpassError(f"The callback {type(callback).__name__} {reason}")
        check_checkpoint_io(self.checkpoint_io)
        self.accelerator.setup(trainer)
        self._shard_module()
        self._materialize(self._module)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        _clip_over_ranks(self.precision_plugin)
        self._callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._callbacks.insert(0, UnevenBatches(self._spans))

    def teardown(self) -> None:
        """Lightning's would move the model to the host. Shards stay where they are."""
        callbacks = vars(self).pop("_callbacks", [])
        callbacks[:] = [each for each in callbacks if not isinstance(each, UnevenBatches)]
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    def model_to_device(self) -> None:
        """Sharding has done that."""

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._building(self.precision_plugin.tensor_init_context(), empty_init)

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return no_sync(self._module)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._spans.step(self._models):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._spans.step(self._models):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._spans.step(self._models):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._spans.step(self._models):
            return super().predict_step(*args, **kwargs)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        check_checkpoint_io(self.checkpoint_io, storage_options)
        states.save_state(filepath, self._module, sealed(checkpoint), "state_dict")

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return with_dtypes(optimizer, super().optimizer_state(optimizer))

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            states.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """Whatever `weights_only` says, nothing in the checkpoint is run."""
        check_checkpoint_io(self.checkpoint_io)
        self._shard_module()  # Lightning restores before `setup`, and only shards have room
        module, path = self._module, self.broadcast(checkpoint_path)
        if is_on_meta(module) and module.strict_loading and states.is_sharded_checkpoint(path):
            load(path, module)  # spares the initialisation, and the need for one
        self._materialize(module)
        return with_stand_ins(states.load_state(path, module))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with accepting_unsharded_tensors(self._module):
            self._module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint["optimizer_states"]
        if len(saved) != len(self.optimizers):
            raise ShardpassError(
                f"configure_optimizers returns {len(self.optimizers)} optimizers, and the "
                f"checkpoint has {len(saved)}. Build them as they were, or load the weights alone."
            )
        for optimizer, state in zip(self.optimizers, saved, strict=True):
            load_optimizer(optimizer, state)

    def _shard_module(self) -> None:
        module = self._module
        if not sharded_models_in(module):
            self.with_synced_layers(module)
        self.precision_plugin.convert_module(module)
        self._shard(module)
        self._models = sharded_models_in(module)


def check_checkpoint_io(io: Any, storage_options: Any = None) -> None:
    if type(io) is not TorchCheckpointIO or storage_options is not None:
        what = "storage_options" if storage_options is not None else type(io).__name__
        raise ShardpassError(
            f"ShardpassStrategy writes sharded checkpoints itself, and would ignore {what}. "
            "Leave that out, and copy the checkpoint's folder once it is saved."
        )


def _clip_over_ranks(plugin: Precision) -> None:
    """The Trainer clips through its precision plugin, which may be any class, and the user's."""
    for name, clip in ("clip_grad_by_norm", clip_grad_norm_), ("clip_grad_by_value", clip_by_value):
        if getattr(type(plugin), name) is getattr(Precision, name):
            setattr(plugin, name, partial(_clip, clip, plugin))


def _clip(clip: Any, plugin: Precision, optimizer: Optimizer, clip_val: float) -> None:
    clip(plugin.main_params(optimizer), clip_val)
