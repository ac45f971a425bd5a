"""An `Accelerator` that shards a model where the stock one would wrap it in DDP.

It overrides public methods only. Beyond the private names that its base class relies on, it sets a
model's `_is_accelerate_prepared`.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from shardpass.checkpoint.optimizers import parameters_of
from shardpass.checkpoint.pretrained import gather_on_save
from shardpass.errors import ShardpassError
from shardpass.execution.entries import Entry
from shardpass.execution.model import sharded_models_in
from shardpass.sharding.launch import start_process_group

from . import configurations, splitting
from .forwarding import current, forward_to
from .grouping_accelerator import GroupingAccelerator
from .prepared import with_module, without_module
from .saving_accelerator import check_accelerate
from .unsynced import refuse_local_steps


class ShardingAccelerator(GroupingAccelerator):
    #: Otherwise only those that are passed to `shard`.
    shards_all_models = True
    #: What the script has asked of FSDP or DeepSpeed.
    configuration: configurations.Configuration | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_accelerate()
        given = inspect.signature(Accelerator.__init__).bind(self, *args, **kwargs)
        if self.switch_options is not None:
            self.configuration = configurations.take_from_accelerator(given.arguments)
        super().__init__(*given.args[1:], **given.kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in args:
            if self.shards_all_models and isinstance(model, nn.Module):
                self.shard(model, [arg for arg in args if isinstance(arg, Optimizer)])
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """With both arguments, it is the line that comes before a user's own `shard_compile`."""
        if not self.shards_all_models or (evaluation_mode and device_placement is False):
            return super().prepare_model(model, device_placement, evaluation_mode)
        self.shard(model, is_trained=not evaluation_mode)
        model = super().prepare_model(without_module(model))
        return model if evaluation_mode else with_module(model)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return super().unwrap_model(without_module(model), *args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        splitting.point_at_shards(optimizer, {p: current(p) for p in parameters_of(optimizer)})
        if self.configuration and not getattr(optimizer, "_is_accelerate_prepared", False):
            self.configuration.adapt_loop(optimizer, self.gradient_accumulation_steps)
        return super().prepare_optimizer(optimizer, *args, **kwargs)

    def shard(
        self, model: nn.Module, optimizers: Iterable[Optimizer] = (), is_trained: bool = True
    ) -> None:
        model = without_module(model)
        if not dist.is_initialized():
            start_process_group()
        if self.configuration:
            self.configuration.apply(self.options, self.mixed_precision)
        self._check(model)
        if self.state.dynamo_plugin.backend == "INDUCTOR":
            self.options.set_default("backend", "inductor")
        self._add_autocast(model)
        if next(model.parameters(), None) is None:
            model.to(self.device)
            return
        if self.configuration and self.configuration.keeps_float32 and is_trained:
            configurations.widen_trainable(model)
        shards = self.options.shard(
            model, self.device, [*self._optimizers, *optimizers], is_trained
        )
        if self.switch_options is not None:
            forward_to(shards)
            refuse_local_steps(model)
        gather_on_save(model, of_any_class=True)

    def _check(self, model: nn.Module) -> None:
        kind = self.distributed_type.value
        if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM") or self.parallelism_config:
            raise ShardpassError(
                "shardpass shards the model itself, and Accelerate is set up for "
                f"{'a parallelism_config' if self.parallelism_config else kind}. Leave that "
                "out. Under shardpass run or exec, one for FSDP or DeepSpeed may stay."
            )
        if dist.get_world_size() != self.state.num_processes:
            raise ShardpassError(
                f"{dist.get_world_size()} processes were launched, and Accelerate counts "
                f"{self.state.num_processes}, so each would train on all the data. On CPUs, pass "
                "cpu=True or set ACCELERATE_USE_CPU=true."
            )
        is_spread = len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1
        if is_spread or getattr(model, "is_distributed_loading_by_transformers", False):
            raise ShardpassError(
                "transformers has already spread the model over devices. Load it without "
                "device_map or distributed_config; shardpass places it."
            )
        meshes = [state.mesh for state in sharded_models_in(model)]
        for mesh in meshes or [self.options.mesh(self.device)]:
            if mesh.size() != dist.get_world_size():
                raise ShardpassError(
                    f"The mesh has {mesh.size()} of {dist.get_world_size()} ranks, and each rank "
                    "is given other data. Use a mesh of all ranks, or a loop of your own."
                )

    def _add_autocast(self, model: nn.Module) -> None:
        """Also keeps Accelerate from ever wrapping the model in DDP."""
        entry = vars(model).get("forward")
        if isinstance(entry, Entry):  # the autocast belongs inside what is captured
            vars(model)["forward"] = entry.__wrapped__
        try:
            # What it returns differs only under torch.compile, which shard_compile takes over.
            super().prepare_model(model, device_placement=False, evaluation_mode=True)
        finally:
            if isinstance(entry, Entry):
                entry.shadowed, vars(model)["forward"] = vars(model)["forward"], entry
        vars(model)["_is_accelerate_prepared"] = True
