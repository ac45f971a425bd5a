"""The switch, under which unchanged scripts shard their models.

The libraries have no registry of strategies. So their classes are made to build the adapters'
subclasses, and `fully_shard` is replaced. With the switch off, all of them do what they did before.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial, wraps
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardpass.sharding.mesh import default_device_type

from . import compat, configurations
from .ddp import ShardingDdp
from .fsdp2 import fully_shard
from .imports import after_import
from .lazy_loading import load_lazily
from .options import Options


@dataclass
class _Switch:
    #: `None` while it is off.
    options: dict[str, Any] | None = None
    #: Whether it also covers DDP and `fully_shard`.
    covers_pytorch: bool = False


SWITCH = _Switch()


def turn_on(options: Mapping[str, Any], covers_pytorch: bool = False) -> None:
    Options("enable", options)
    configurations.hide_variables()
    _watch_libraries()
    if covers_pytorch:
        _redirect_pytorch()
    SWITCH.options = dict(options)
    SWITCH.covers_pytorch |= covers_pytorch


def turn_off() -> None:
    SWITCH.options, SWITCH.covers_pytorch = None, False
    configurations.show_variables()


@cache
def _watch_libraries() -> None:
    """`cli/startup/sitecustomize.py` lists these modules too."""
    accelerator = f"{__package__}.sharding_accelerator:ShardingAccelerator"
    trainer = f"{__package__}.transformers:ShardpassTrainer"
    after_import("accelerate.accelerator", lambda found: _redirect(found.Accelerator, accelerator))
    after_import("transformers.trainer", lambda found: _redirect(found.Trainer, trainer))
    after_import("transformers.training_args", lambda found: _intercept(found.TrainingArguments))
    after_import("transformers.core_model_loading", partial(load_lazily, is_on=_has_other_ranks))


def _has_other_ranks() -> bool:
    ranks = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", "1")
    return SWITCH.options is not None and str(ranks) != "1"


def _redirect(stock: Any, adapter: str) -> None:
    """The adapter goes by name, since it may be what is importing the library."""

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        if SWITCH.options is None:
            return object.__new__(cls)
        made: Any = object.__new__(_with_adapter(cls, resolve_name(adapter)))
        made.switch_options = SWITCH.options
        return made

    vars(__new__)["__wrapped__"] = stock.__init__  # keeps the signature of the class
    stock.__new__ = staticmethod(__new__)


@cache
def _with_adapter(cls: Any, adapter: Any) -> type:
    """The adapter comes just before the stock class, so a subclass's own methods still win."""
    if issubclass(cls, adapter) or issubclass(adapter, cls):
        return cls if issubclass(cls, adapter) else adapter

    @wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self.construct(partial(cls.__init__, self), args, kwargs)

    own = {"__init__": __init__} if hasattr(adapter, "construct") else {}
    return type(cls.__name__, (cls, adapter), {"__module__": cls.__module__, **own})


def _intercept(arguments: Any) -> None:
    """`TrainingArguments` would start DeepSpeed, long before there is a trainer."""
    stock = arguments.__post_init__

    @wraps(stock)
    def __post_init__(self: Any) -> None:
        if SWITCH.options is not None:
            configurations.take_deepspeed_from_arguments(self)
        stock(self)

    arguments.__post_init__ = __post_init__


@cache
def _redirect_pytorch() -> None:
    stock = DistributedDataParallel.__init__

    @wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        # PyTorch's `replicate` passes a bare list, and drives DDP's reducer itself.
        if not SWITCH.covers_pytorch or isinstance(given["module"], nn.ParameterList):
            return stock(self, *args, **kwargs)
        self.__class__ = _with_adapter(self.__class__, ShardingDdp)
        self.construct_from(given, SWITCH.options)

    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign]
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed") and (
            vars(module).get("fully_shard") is compat.stock_fully_shard
        ):
            vars(module)["fully_shard"] = _fully_shard


@wraps(compat.stock_fully_shard)
def _fully_shard(module: Any, **given: Any) -> Any:
    """The command's options win, but the script's calls choose the units and any mesh."""
    if not SWITCH.covers_pytorch or SWITCH.options is None:
        return compat.stock_fully_shard(module, **given)
    root = nn.ModuleList(module) if isinstance(module, list) else module
    options = {n: v for n, v in SWITCH.options.items() if n not in ("policy", "ignore", "mesh")}
    if given.get("mesh") is None and "mesh" in SWITCH.options and dist.is_initialized():
        given["mesh"] = _mesh(SWITCH.options["mesh"], default_device_type(root), dist.group.WORLD)
    if all(param.ndim != 3 for param in root.parameters()):  # which would be refused
        options.pop("expert_parallel", None)
    return fully_shard(module, **given | options)


@cache
def _mesh(shape: Any, device_type: str, world: Any) -> Any:
    """Each new mesh of two dimensions would make process groups of its own."""
    return Options("run", {"mesh": shape}).mesh(torch.device(device_type))
