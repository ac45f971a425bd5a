"""transformers' `Trainer` on a sharded model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from transformers import Seq2SeqTrainer, TrainingArguments

from shardpass.integrations import configurations
from shardpass.integrations.options import NAMES, Options
from shardpass.integrations.saving_accelerator import check_accelerate
from shardpass.integrations.sharding_accelerator import ShardingAccelerator

from .checks import check_arguments
from .hooks import TrainerHooks, check_hooks


class ShardpassTrainer(TrainerHooks):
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
        check_hooks()
        check_accelerate()
        self._options = Options(type(self).__name__, {**(self.switch_options or {}), **options})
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

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        # The constructor calls this too, before there is an optimizer to tell about shards.
        is_built = self.has_sharded
        model = super().call_model_init(*args, **kwargs)
        return self.shard(model) if is_built else model


class ShardpassSeq2SeqTrainer(ShardpassTrainer, Seq2SeqTrainer):
    """The same for `Seq2SeqTrainer`, which evaluates with `generate`."""
