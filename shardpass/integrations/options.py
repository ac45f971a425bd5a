"""`shard_compile`'s options, kept until the framework has a model and a process group."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass.api import shard_compile
from shardpass.errors import ShardpassError
from shardpass.execution.merging import has_grown, taking_over
from shardpass.execution.model import ShardedModel, sharded_models_in
from shardpass.options import checked
from shardpass.sharding.mesh import resolve_mesh
from shardpass.sharding.slots import STATE
from shardpass.sharding.structure import ignored_tensors

from .forwarding import tie_to_shards
from .splitting import point_at_shards

NAMES = tuple(inspect.signature(shard_compile).parameters)[1:]
_NEED_A_MODEL = ("policy", "mesh", "ignore")
# The others name parts of the trained model, or spend memory on its training.
_FOR_ANY_MODEL = (
    "memory_budget",
    "mesh",
    "mixed_precision",
    "offload",
    "prefetch",
    "backend",
    "timeout",
    "context_parallel",
)


class PerModel(NamedTuple):
    """An option's value, once there is a model to derive it from."""

    value_for: Callable[[nn.Module], Any]


class Options:
    """Beyond what `shard_compile` takes, `mesh` may be a shape and `ignore` a function.

    An adapter is built before the process group that a mesh needs, and often before the modules.
    """

    def __init__(self, owner: str, values: Mapping[str, Any]) -> None:
        for name in values:
            if name not in NAMES:
                raise ShardpassError(
                    f"{owner} has no option {name!r}. Those of shard_compile are: "
                    f"{', '.join(NAMES)}."
                )
        checked({name: v for name, v in values.items() if name not in _NEED_A_MODEL}, owner)
        self._owner, self._values = owner, dict(values)
        self._mesh: DeviceMesh | None = None
        self._made: WeakSet[ShardedModel] = WeakSet()
        self.timeout: float | None = values.get("timeout")

    def mesh(self, device: torch.device) -> DeviceMesh:
        """Every rank calls this, once there is a process group."""
        if self._mesh is None:
            mesh = self._values.get("mesh")
            if mesh is None or isinstance(mesh, tuple):
                mesh = self._mesh_of_shape(mesh or (dist.get_world_size(),), device)
            self._mesh = resolve_mesh(mesh, nn.Module())
        return self._mesh

    def also_ignore(self, params: list[nn.Parameter]) -> None:
        own = self._values.get("ignore")
        self._values["ignore"] = lambda model: [*_ignored(own, model), *params]

    @property
    def group_size(self) -> int:
        """How many neighbouring ranks pass the same batch."""
        return self._values.get("context_parallel") or 1

    def has(self, name: str) -> bool:
        return name in self._values

    def set_default(self, name: str, value: Any) -> None:
        self._values.setdefault(name, value)

    def shard(
        self,
        model: nn.Module,
        device: torch.device,
        optimizers: Iterable[Optimizer] = (),
        is_trained: bool = True,
    ) -> dict[nn.Parameter, nn.Parameter]:
        """Shard whatever the user has not, and put the rest on `device`.

        Returns what has replaced each parameter.
        """
        shards = {}
        tie_to_shards(model)
        grown = self._grown(model)
        if grown or STATE not in vars(model):
            values = {
                name: value.value_for(model) if isinstance(value, PerModel) else value
                for name, value in self._values.items()
                if is_trained or name in _FOR_ANY_MODEL
            }
            ignore = _ignored(values.pop("ignore", None), model)
            shards = shard_the_rest(model, ignore, grown, values | {"mesh": self.mesh(device)})
            self._made.update(filter(None, [vars(model).get(STATE)]))
            for optimizer in optimizers:
                point_at_shards(optimizer, shards)
        _move_the_rest(model, device)
        return shards

    def _grown(self, model: nn.Module) -> list[ShardedModel]:
        """Those that were sharded here and have got trainable parameters since, as for adapters."""
        modules = set(model.modules())
        inside = [s for s in sharded_models_in(model) if s in self._made and s.root in modules]
        return [state for state in inside if has_grown(state)]

    def _mesh_of_shape(self, shape: tuple[Any, ...], device: torch.device) -> DeviceMesh:
        is_shape = len(shape) <= 2 and all(type(size) is int and size > 0 for size in shape)
        if not is_shape or torch.Size(shape).numel() != dist.get_world_size():
            raise ShardpassError(
                f"{self._owner} sets mesh={shape}, and there are {dist.get_world_size()} ranks. "
                "Pass (replicas, shards) with that product, or a DeviceMesh."
            )
        names = ("replicate", "shard") if len(shape) == 2 else None
        return init_device_mesh(device.type, shape, mesh_dim_names=names)


def _ignored(ignore: Any, model: nn.Module) -> list[Any]:
    if callable(ignore) and not isinstance(ignore, nn.Module):
        ignore = ignore(model)
    is_single = isinstance(ignore, (nn.Module, torch.Tensor, str))
    return [ignore] if is_single else list(ignore or ())


def shard_the_rest(
    model: nn.Module,
    ignore: list[Any],
    merged: Collection[ShardedModel],
    options: Mapping[str, Any],
) -> dict[nn.Parameter, nn.Parameter]:
    """`merged` become part of the new sharded model. Others within it stay on their own.

    Returns what has replaced each parameter.
    """
    with taking_over(model, options["mesh"], merged):
        done = [module for module in model.modules() if STATE in vars(module)]
        left_alone = set(map(id, ignored_tensors(model, [*ignore, *done])))
        before = dict(model.named_parameters())
        if merged or not done or any(id(param) not in left_alone for param in before.values()):
            shard_compile(model, **options, ignore=[*ignore, *done])
    after = dict(model.named_parameters())
    return {old: after[name] for name, old in before.items() if name in after}


def _move_the_rest(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)` would also move offloaded shards, and fail on the meta device."""

    def stays(tensor: torch.Tensor) -> bool:
        return isinstance(tensor, DTensor) or tensor.is_meta

    if not any(map(stays, chain(module.parameters(), module.buffers()))):
        module.to(device)  # metrics keep their state outside buffers, and move it only here
        return
    for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
        if not stays(tensor) and tensor.device != device:
            tensor.data = tensor.data.to(device)
    for child in module.children():
        _move_the_rest(child, device)
