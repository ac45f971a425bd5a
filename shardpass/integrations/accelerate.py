"""The switch that makes unchanged Accelerate, Trainer and TRL scripts shard their models.

Accelerate has no registry of strategies. So `Accelerator(...)` and `Trainer(...)` are made to build
the adapters' subclasses, and nothing else in either library changes.
"""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Any

from .extras import require

require("accelerate", "accelerate")

from accelerate import Accelerator  # noqa: E402

from .options import Options  # noqa: E402
from .sharding_accelerator import ShardingAccelerator, check_accelerate  # noqa: E402

__all__ = ["disable", "enable"]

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
    _enabled = options


def disable() -> None:
    """New ones use DDP again. Those that exist go on sharding."""
    global _enabled
    _enabled = None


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
def _with_adapter(cls: type, adapter: type) -> type:
    """The adapter comes just before the stock class, so a subclass's own methods still win."""
    if issubclass(cls, adapter):
        return cls
    bases = (adapter,) if issubclass(adapter, cls) else (cls, adapter)
    return type(cls.__name__, bases, {"__module__": cls.__module__})
