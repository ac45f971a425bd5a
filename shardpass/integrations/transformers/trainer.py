"""transformers' `Trainer` on a sharded model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Seq2SeqTrainer, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardpass.checkpoint.loading import load
from shardpass.checkpoint.optimizers import with_dtypes
from shardpass.checkpoint.pretrained import write_pretrained
from shardpass.integrations import configurations, splitting, states
from shardpass.integrations.options import NAMES, Options
from shardpass.integrations.saving_accelerator import OPTIMIZER_FOLDER, check_accelerate
from shardpass.integrations.sharding_accelerator import ShardingAccelerator
from shardpass.torch_patches.clip import clip_grad_norm_

from . import compat
from .checks import check_arguments


class ShardpassTrainer(compat.TrainerHooks):
    """A `Trainer` that shards its model. It also takes the options of `shard_compile`.

    `mesh` may also be a shape, (replicas, shards), and `ignore` a function that takes the model.
    For another subclass of `Trainer`, inherit from this class first and from that one second.
    """

    #: What `enable` was given, if it has made this trainer.
    switch_options: Mapping[str, Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "_options" in vars(self):  # `construct` is already running a subclass's constructor
            super().__init__(*args, **kwargs)
        else:
            options = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
            self.construct(super().__init__, args, kwargs, **options)

    def construct(self, init: Callable[..., None], args: Any, kwargs: Any, **options: Any) -> None:
        """Shards after `init`, since subclasses go on to change the model, as TRL's do."""
        compat.check_hooks()
        check_accelerate()
        self._options = Options(type(self).__name__, {**(self.switch_options or {}), **options})
        self._has_sharded = False
        # Subclasses have them in other places, so all are passed on as they came.
        for value in (*args, *kwargs.values()):
            if isinstance(value, TrainingArguments):
                if self.switch_options is not None:
                    configurations.take_from_arguments(value)
                check_arguments(value)  # before the Trainer starts to act on them
        init(*args, **kwargs)
        check_arguments(self.args)
        self.shard(self.model)
        self.accelerator.shards_all_models = self.switch_options is not None

    def create_accelerator_and_postprocess(self) -> None:
        """Subclasses hand their reference and reward models to it."""
        super().create_accelerator_and_postprocess()
        if not isinstance(self.accelerator, ShardingAccelerator):
            self.accelerator.__class__ = ShardingAccelerator
        if self.args.torch_compile and self.args.torch_compile_backend in (None, "inductor"):
            self._options.set_default("backend", "inductor")
        self.accelerator.options = self._options
        self.accelerator.configuration = configurations.for_trainer(
            self.args, self.accelerator.configuration
        )
        if self._options.group_size > 1:  # the stock accelerator's would count each rank's objects
            as_objects = self.args.eval_use_gather_object
            self.gather_function = partial(
                self.accelerator.gather_for_metrics, use_gather_object=as_objects
            )

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self._options.group_size

    def store_flos(self) -> None:
        self.current_flos //= self._options.group_size
        super().store_flos()

    def shard(self, model: Any) -> nn.Module:
        """Again at each use, since adapters may have been added."""
        self.accelerator.shard(model, [self.optimizer] if self.optimizer else [])
        self._has_sharded = True
        return model

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        # The constructor calls this too, before there is an optimizer to tell about shards.
        is_built = self._has_sharded
        model = super().call_model_init(*args, **kwargs)
        return self.shard(model) if is_built else model

    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), max_norm)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls this. The first writes what `from_pretrained` opens."""
        folder = self.args.output_dir if output_dir is None else output_dir
        assert folder is not None
        model = self.shard(self.model)
        write_pretrained(model, "save_model", lambda: self.write_model(folder, model.state_dict()))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_optimizer(self, folder: str) -> None:
        assert self.optimizer is not None and self.lr_scheduler is not None
        model = self.shard(self.model)
        state = {
            "optimizer": with_dtypes(self.optimizer, self.optimizer.state_dict()),
            "scheduler": self.lr_scheduler.state_dict(),
        }
        params = states.named_parameters([("", model)])
        states.save_state(Path(folder, OPTIMIZER_FOLDER), model, state, None, params)

    def load_optimizer(self, folder: str) -> None:
        assert self.optimizer is not None and self.lr_scheduler is not None
        model = self.shard(self.model)

        def read(name: str) -> dict[str, Any]:
            params = states.named_parameters([("", model)])
            return states.load_state(Path(folder, name), model, params)

        if Path(folder, OPTIMIZER_FOLDER).exists():
            state = read(OPTIMIZER_FOLDER)
        elif Path(folder, OPTIMIZER_NAME).exists() or Path(folder, SCHEDULER_NAME).exists():
            state = {"optimizer": read(OPTIMIZER_NAME), "scheduler": read(SCHEDULER_NAME)}
        else:  # from save_only_model, with which the stock Trainer also starts both afresh
            return
        splitting.load_optimizer(self.optimizer, state["optimizer"])
        self.lr_scheduler.load_state_dict(state["scheduler"])

    def load_weights(self, folder: str, stock: Callable[[], None]) -> None:
        model = self.shard(self.model)
        if any(Path(folder, n).is_file() for n in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
            load(folder, model, strict=not compat.omits_weights_on_saving(model))
        else:  # adapters, which are small enough for each rank to read whole
            with splitting.accepting_whole_tensors(model):
                stock()


class ShardpassSeq2SeqTrainer(ShardpassTrainer, Seq2SeqTrainer):
    """The same for `Seq2SeqTrainer`, which evaluates with `generate`."""
