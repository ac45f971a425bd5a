"""An `Accelerator` that saves and loads sharded models and their optimizers.

It overrides public methods only. The private names that it relies on, as of Accelerate 1.16, are
those in `_PRIVATE`.
"""

from __future__ import annotations

import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import accelerate
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass.checkpoint.gathering import full_state_dict
from shardpass.checkpoint.loading import load
from shardpass.checkpoint.objects import has_dtensor
from shardpass.checkpoint.optimizers import parameters_of, with_dtypes
from shardpass.checkpoint.pretrained import by_all, has_shards, on_first_rank
from shardpass.checkpoint.sources import open_source
from shardpass.checkpoint.stored import read_all
from shardpass.compat import tree_leaves, tree_map_only
from shardpass.errors import ShardpassError
from shardpass.execution.model import sharded_models_in
from shardpass.execution.unsharded import gathered
from shardpass.torch_patches.lone_reads import fetched, is_alone_with
from shardpass.torch_patches.shard_tensor import ShardTensor
from shardpass.torch_patches.unsharded_values import unsharded_of

from . import splitting, states

# With "optimizer" in its name, the stock Trainer fails on it instead of resuming without it.
OPTIMIZER_FOLDER = "optimizer_shards"
_PRIVATE = ("_models", "_optimizers", "_save_model_state_pre_hook", "_load_model_state_pre_hook")


def check_accelerate() -> None:
    if lacking := [name for name in _PRIVATE if name not in Accelerator.__init__.__code__.co_names]:
        raise ShardpassError(
            f"The Accelerator of Accelerate {accelerate.__version__} has no {lacking[0]}, which "
            "shardpass needs. Install Accelerate 1.16."
        )


class SavingAccelerator(Accelerator):
    _optimizers: list[Optimizer]

    def _meet(self, place: str) -> None:
        models = (state for model in self._models for state in sharded_models_in(model))
        for session in dict.fromkeys(state.session for state in models):
            session.meet(place)

    def get_state_dict(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Unsharded on the first rank, or on one that is alone. The others keep their shards."""
        state = super().get_state_dict(model, *args, **kwargs)
        if not has_dtensor(state):
            return state
        # Only in an `OrderedDict` are tied weights told apart.
        return OrderedDict(full_state_dict(model)) or state

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        def full(tensor: DTensor) -> Tensor | None:
            if is_alone:
                return fetched(tensor.detach(), "cpu")
            value = unsharded_of(tensor).detach()
            return value.cpu() if writes else None

        if has_dtensor(obj):
            on_each = self.project_configuration.save_on_each_node
            writes = self.is_local_main_process if on_each else self.is_main_process
            if not (is_alone := is_alone_with("accelerator.save", tree_leaves(obj))):
                self._meet(by_all("accelerator.save"))
            elif not writes:
                return
            obj = tree_map_only(DTensor, full, obj)
        super().save(obj, *args, **kwargs)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock = partial(super().save_model, model, *args, **kwargs)
        on_first_rank(model, "save_model", stock) if has_shards(model) else stock()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's own files, but for the optimizers, which are saved as shards."""
        if not (models := self._sharded_models()):
            return super().save_state(*args, **kwargs)
        if is_alone_with("save_state", models.parameters()):  # then all is as under DDP
            with self._gathered_for(self._save_model_state_pre_hook, writes=False):
                folder = super().save_state(*args, **kwargs)
            shutil.rmtree(Path(folder, OPTIMIZER_FOLDER), ignore_errors=True)  # an earlier save's
            return folder
        self._meet(by_all("save_state"))
        if self.project_configuration.save_on_each_node:
            raise ShardpassError(
                "save_on_each_node=True would leave each node a part of the checkpoint. Leave it "
                "out, and give all nodes a folder that they share."
            )
        with self._stock_part(self._save_model_state_pre_hook, writes=False):
            folder = super().save_state(*args, **kwargs)
        state = {"optimizers": [with_dtypes(each, each.state_dict()) for each in self._optimizers]}
        states.save_state(Path(folder, OPTIMIZER_FOLDER), models, state)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Reads what `save_state` wrote, on any number of ranks or under DDP."""
        if not (models := self._sharded_models()):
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

    def _sharded_models(self) -> nn.ModuleList | None:
        """All models, if any is sharded."""
        models = nn.ModuleList(self._models)
        known = set(map(id, models.parameters()))
        if any(id(param) not in known for param in shards_in_optimizers(self)):
            raise ShardpassError(
                "An optimizer has shards of a model that this Accelerator does not know. Before "
                "shard_compile, call accelerator.prepare_model(model, device_placement=False, "
                "evaluation_mode=True)."
            )
        shards = [param for param in models.parameters() if isinstance(param, ShardTensor)]
        if shards and max(param.device_mesh.size() for param in shards) < self.state.num_processes:
            raise ShardpassError(
                "A model is sharded over only some ranks, and Accelerate would keep only the "
                "first rank's model. Use shardpass.save and shardpass.load."
            )
        return models if has_shards(models) else None

    def _load_optimizers(self, folder: Path, models: nn.Module) -> None:
        count = len(self._optimizers)
        if (folder / OPTIMIZER_FOLDER).exists():
            saved = states.load_state(folder / OPTIMIZER_FOLDER, models)["optimizers"]
        else:
            files = (folder / f"optimizer{_ending(number)}.bin" for number in range(count))
            saved = [states.load_state(file, models) for file in files]
        if len(saved) < count:
            raise ShardpassError(
                f"{folder} has {len(saved)} optimizers, and {count} were prepared. Prepare those "
                "that were saved."
            )
        for optimizer, state in zip(self._optimizers, saved, strict=False):
            splitting.load_optimizer(optimizer, state)

    @contextmanager
    def _stock_part(self, hooks: Mapping[int, Any], writes: bool) -> Iterator[None]:
        """Hides the optimizers."""
        optimizers, self._optimizers = self._optimizers, []
        try:
            with self._gathered_for(hooks, writes):
                yield
        finally:
            self._optimizers = optimizers

    @contextmanager
    def _gathered_for(self, hooks: Mapping[int, Any], writes: bool) -> Iterator[None]:
        """Users' hooks are written for whole models, so they get those."""
        with ExitStack() as stack:
            if hooks:
                for model in self._models:
                    stack.enter_context(gathered(model, writeback=writes))
            yield


def shards_in_optimizers(accelerator: Any) -> list[Tensor]:
    params = (param for each in accelerator._optimizers for param in parameters_of(each))
    return [param for param in params if isinstance(param, ShardTensor)]


@cache
def take_over_stock_saving() -> None:
    """For a script that has called `shard_compile` itself. Other accelerators stay as they are."""
    for name in ("save_state", "load_state", "save_model"):
        setattr(Accelerator, name, _for_shards(getattr(Accelerator, name), name))


def _for_shards(stock: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
        has_ours = any(map(sharded_models_in, given or self._models)) or shards_in_optimizers(self)
        if isinstance(self, SavingAccelerator) or not has_ours:
            return stock(self, *args, **kwargs)
        check_accelerate()
        twin = object.__new__(SavingAccelerator)
        twin.__dict__ = vars(self)
        return getattr(twin, name)(*args, **kwargs)

    return method


def _ending(number: int) -> str:
    return f"_{number}" if number else ""
