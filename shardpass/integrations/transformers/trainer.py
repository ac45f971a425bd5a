"""transformers' `Trainer` on a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import Seq2SeqTrainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardpass.checkpoint.loading import load
from shardpass.checkpoint.meta import sharded_models_in
from shardpass.integrations import splitting, states
from shardpass.integrations.options import NAMES, Options
from shardpass.passes.errors import ShardpassError
from shardpass.sharding.clip import clip_grad_norm_
from shardpass.sharding.launch import start_process_group

from . import compat
from .checks import check_arguments, check_model
from .pretrained import gather_on_save, write_whole

# With "optimizer" in its name, the stock Trainer fails on it instead of resuming without it.
OPTIMIZER_FOLDER = "optimizer_shards"


class ShardpassTrainer(compat.TrainerHooks):
    """A `Trainer` that shards its model. It also takes the options of `shard_compile`.

    `mesh` may also be a shape, (replicas, shards), and `ignore` a function that takes the model.
    For another subclass of `Trainer`, inherit from this class first and from that one second.
    """

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        compat.check_hooks()
        options = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
        if args is not None:
            check_arguments(args)  # before the Trainer starts to act on them
            if args.torch_compile and args.torch_compile_backend in (None, "inductor"):
                options.setdefault("backend", "inductor")
        self._options = Options(type(self).__name__, options)
        self._sharded: Any = None
        super().__init__(model, args, *more, **kwargs)
        check_arguments(self.args)
        self.shard(self.model)

    def shard(self, model: Any) -> nn.Module:
        if model is self._sharded:
            return model
        check_model(model)
        if not dist.is_initialized():
            start_process_group()
        meshes = [state.mesh for state in sharded_models_in(model)]
        for mesh in meshes or [self._options.mesh(self.args.device)]:
            if mesh.size() != dist.get_world_size():
                raise ShardpassError(
                    f"The mesh has {mesh.size()} of {dist.get_world_size()} ranks, and the Trainer "
                    "gives each rank other data. Use a mesh of all ranks, or a loop of your own."
                )
        compat.prepare_without_ddp(self.accelerator, model)
        self._options.shard(model, self.args.device, [self.optimizer] if self.optimizer else [])
        gather_on_save(model)
        self._sharded = model
        return model

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        # The constructor calls this too, before there is an optimizer to tell about shards.
        is_built = self._sharded is not None
        model = super().call_model_init(*args, **kwargs)
        return self.shard(model) if is_built else model

    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), max_norm)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls this. The first writes what `from_pretrained` opens."""
        folder = self.args.output_dir if output_dir is None else output_dir
        assert folder is not None
        write_whole(self.shard(self.model), lambda weights: self.write_model(folder, weights))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_optimizer(self, folder: str) -> None:
        assert self.optimizer is not None and self.lr_scheduler is not None
        model = self.shard(self.model)
        state = {
            "optimizer": self.optimizer.state_dict(),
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
