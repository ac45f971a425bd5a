"""The switch that makes unchanged Accelerate, Trainer and TRL scripts shard their models.

Accelerate has no registry of strategies. So `Accelerator(...)` and `Trainer(...)` are made to build
the adapters' subclasses, and nothing else in either library changes.
"""

from __future__ import annotations

from functools import cache, partial, wraps
from importlib.util import find_spec
from typing import Any

from shardpass.torch_patches.owners import Pickling

from .extras import require

require("accelerate", "accelerate")

from accelerate import Accelerator  # noqa: E402

from .options import Options  # noqa: E402
from .saving_accelerator import check_accelerate  # noqa: E402
from .sharding_accelerator import ShardingAccelerator  # noqa: E402

__all__ = ["disable", "enable"]

# A script for DDP would finish without a word, and leave a file with a part of its result.
_ONLY_ROWS = (
    "This would save only one rank's part of a sharded tensor. Have every rank call "
    "accelerator.save(state, file), which writes whole tensors, or the trainer's save_model()."
)
_enabled: dict[str, Any] | None = None


def enable(**options: Any) -> None:
    """From now on, each new `Accelerator` and `Trainer` shards the models that it prepares.

    It takes the options of `shard_compile`. `mesh` may also be a shape, (replicas, shards), and
    `ignore` a function that takes the model.
    """
    global _enabled
    check_accelerate()
    Options("enable", options)
    _redirect(Accelerator, ShardingAccelerator)
    if find_spec("transformers"):
        from transformers import Trainer

        from .transformers import ShardpassTrainer

        _redirect(Trainer, ShardpassTrainer)
    _enabled, Pickling.refusal = options, _ONLY_ROWS


def disable() -> None:
    """New ones use DDP again. Those that exist go on sharding."""
    global _enabled
    _enabled, Pickling.refusal = None, ""


def has_sharded() -> bool:
    return ShardingAccelerator.has_sharded


@cache
def _redirect(stock: Any, adapter: Any) -> None:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        if _enabled is None:
            return object.__new__(cls)
        made: Any = object.__new__(_with_adapter(cls, adapter))
        made.switch_options = _enabled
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
