"""An `Accelerator` that shards a model where the stock one would wrap it in DDP.

It overrides public methods only. The private names that it relies on, as of Accelerate 1.16, are
those in `_PRIVATE` and a model's `_is_accelerate_prepared`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import accelerate
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass.checkpoint.gathering import full_state_dict
from shardpass.checkpoint.loading import load
from shardpass.checkpoint.meta import sharded_models_in
from shardpass.checkpoint.objects import has_dtensor
from shardpass.checkpoint.optimizers import with_dtypes
from shardpass.checkpoint.pretrained import by_all, gather_on_save, has_shards, on_first_rank
from shardpass.checkpoint.sources import open_source
from shardpass.checkpoint.stored import read_all
from shardpass.compat import tree_map_only
from shardpass.execution.entries import Entry
from shardpass.execution.whole import gathered
from shardpass.passes.errors import ShardpassError
from shardpass.sharding.launch import start_process_group
from shardpass.torch_patches.whole_values import whole_of

from . import splitting, states
from .forwarding import Forwarding, current, forward_to
from .options import Options

# With "optimizer" in its name, the stock Trainer fails on it instead of resuming without it.
OPTIMIZER_FOLDER = "optimizer_shards"
_PRIVATE = (
    *("_models", "_optimizers", "_custom_objects"),
    *("_save_model_state_pre_hook", "_load_model_state_pre_hook"),
)


def check_accelerate() -> None:
    if lacking := [name for name in _PRIVATE if name not in Accelerator.__init__.__code__.co_names]:
        raise ShardpassError(
            f"The Accelerator of Accelerate {accelerate.__version__} has no {lacking[0]}, which "
            "shardpass needs. Install Accelerate 1.16."
        )


class ShardingAccelerator(Accelerator):
    #: What `enable` was given, if it has made this accelerator.
    switch_options: Mapping[str, Any] | None = None
    #: Otherwise only those that are passed to `shard`.
    shards_all_models = True
    has_sharded = False
    _optimizers: list[Optimizer]

    @cached_property
    def options(self) -> Options:
        return Options("enable", self.switch_options or {})

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (arg for arg in args if isinstance(arg, nn.Module) and self.shards_all_models):
            self.shard(model, [arg for arg in args if isinstance(arg, Optimizer)])
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """With both arguments, it is the line that comes before a user's own `shard_compile`."""
        if not self.shards_all_models or (evaluation_mode and device_placement is False):
            return super().prepare_model(model, device_placement, evaluation_mode)
        self.shard(model, is_trained=not evaluation_mode)
        return super().prepare_model(model)

    def prepare_optimizer(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        params = (param for group in optimizer.param_groups for param in group["params"])
        splitting.point_at_shards(optimizer, {param: current(param) for param in params})
        return super().prepare_optimizer(optimizer, *args, **kwargs)

    def shard(
        self, model: nn.Module, optimizers: Iterable[Optimizer] = (), is_trained: bool = True
    ) -> None:
        if not dist.is_initialized():
            start_process_group()
        self._check(model)
        if self.state.dynamo_plugin.backend == "INDUCTOR":
            self.options.set_default("backend", "inductor")
        self._add_autocast(model)
        if next(model.parameters(), None) is None:
            model.to(self.device)
            return
        shards = self.options.shard(
            model, self.device, [*self._optimizers, *optimizers], is_trained
        )
        if self.switch_options is not None:
            forward_to(shards)
        gather_on_save(model, of_any_class=True)
        ShardingAccelerator.has_sharded = True

    def _check(self, model: nn.Module) -> None:
        kind = self.distributed_type.value
        if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM") or self.parallelism_config:
            raise ShardpassError(
                "shardpass shards the model itself, and Accelerate is set up for "
                f"{'a parallelism_config' if self.parallelism_config else kind}. Launch with "
                "torchrun, or with an Accelerate configuration for plain multi-device training."
            )
        if dist.get_world_size() != self.num_processes:
            raise ShardpassError(
                f"{dist.get_world_size()} processes were launched, and Accelerate counts "
                f"{self.num_processes}, so each would train on all the data. On CPUs, pass "
                "cpu=True or set ACCELERATE_USE_CPU=true."
            )
        if shared := [n for n, param in model.named_parameters() if isinstance(param, Forwarding)]:
            raise ShardpassError(
                f"{shared[0]!r} also belongs to a model that has already been prepared. Prepare "
                "one module that holds both, such as an nn.ModuleList."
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

    def wait_for_everyone(self) -> None:
        """A rank that saves on its own gets an error here, where a barrier would hang."""
        self._meet("wait_for_everyone")
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._meet("end_training")
        super().end_training()

    def _meet(self, place: str) -> None:
        models = (state for model in self._models for state in sharded_models_in(model))
        for session in dict.fromkeys(state.session for state in models):
            session.meet(place)

    def get_state_dict(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """As under FSDP: whole on the first rank, and empty on the others."""
        state = super().get_state_dict(model, *args, **kwargs)
        if not has_dtensor(state):
            return state
        self._meet(by_all("get_state_dict"))
        return OrderedDict(full_state_dict(model))  # only in this are tied weights told apart

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        def whole(tensor: DTensor) -> Tensor | None:
            value = whole_of(tensor).detach()
            return value.cpu() if self.is_local_main_process else None

        if has_dtensor(obj):
            self._meet(by_all("accelerator.save"))
            obj = tree_map_only(DTensor, whole, obj)
        super().save(obj, *args, **kwargs)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock = partial(super().save_model, model, *args, **kwargs)
        on_first_rank(model, "save_model", stock) if has_shards(model) else stock()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's own files, but for the optimizers, which are saved as shards."""
        if not has_shards(models := nn.ModuleList(self._models)):
            return super().save_state(*args, **kwargs)
        self._meet(by_all("save_state"))
        if self.project_configuration.save_on_each_node:
            raise ShardpassError(
                "save_on_each_node=True would leave each node a part of the checkpoint. Leave it "
                "out, and give all nodes a folder that they share."
            )
        for custom in self._custom_objects:
            if has_dtensor(custom.state_dict()):
                raise ShardpassError(
                    f"The registered {type(custom).__name__} holds shards, of which Accelerate "
                    "would save only the first rank's. Build it before prepare, or save it with "
                    "shardpass.save(path, model, extra=its.state_dict())."
                )
        with self._stock_part(self._save_model_state_pre_hook, writes=False):
            folder = super().save_state(*args, **kwargs)
        state = {"optimizers": [with_dtypes(each, each.state_dict()) for each in self._optimizers]}
        params = states.named_parameters([("", models)])
        states.save_state(Path(folder, OPTIMIZER_FOLDER), models, state, None, params)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Reads what `save_state` wrote, on any number of ranks or under DDP."""
        if not has_shards(models := nn.ModuleList(self._models)):
            return super().load_state(*args, **kwargs)
        folders, unread = [], list[nn.Module]()

        def take_over(left: list[nn.Module], folder: str) -> None:
            folders.append(Path(folder))
            unread.extend(left)
            left.clear()

        self._meet(by_all("load_state"))
        with (
            self._stock_part(self._load_model_state_pre_hook, writes=True),
            self.register_load_state_pre_hook(take_over),
        ):
            super().load_state(*args, **kwargs)
        for number, model in enumerate(unread):
            file = folders[0] / f"model{_ending(number)}.safetensors"
            file = file if file.exists() else folders[0] / f"pytorch_model{_ending(number)}.bin"
            if has_shards(model):
                load(file, model, strict=kwargs.get("strict", True))
            else:
                model.load_state_dict(read_all(open_source(file).tree), kwargs.get("strict", True))
        self._load_optimizers(folders[0], models)
        return None

    def _load_optimizers(self, folder: Path, models: nn.Module) -> None:
        read = partial(
            states.load_state, model=models, params=states.named_parameters([("", models)])
        )
        count = len(self._optimizers)
        if (folder / OPTIMIZER_FOLDER).exists():
            saved = read(folder / OPTIMIZER_FOLDER)["optimizers"]
        else:
            saved = [read(folder / f"optimizer{_ending(number)}.bin") for number in range(count)]
        if len(saved) < count:
            raise ShardpassError(
                f"{folder} has {len(saved)} optimizers, and {count} were prepared. Prepare those "
                "that were saved."
            )
        for optimizer, state in zip(self._optimizers, saved, strict=False):
            splitting.load_optimizer(optimizer, state)

    @contextmanager
    def _stock_part(self, hooks: Mapping[int, Any], writes: bool) -> Iterator[None]:
        """Hides the optimizers. Users' hooks are written for whole models, so they get those."""
        optimizers, self._optimizers = self._optimizers, []
        try:
            with ExitStack() as stack:
                for model in self._models if hooks else ():
                    stack.enter_context(gathered(model, writeback=writes))
                yield
        finally:
            self._optimizers = optimizers


def _ending(number: int) -> str:
    return f"_{number}" if number else ""
