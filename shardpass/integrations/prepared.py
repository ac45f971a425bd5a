"""What `prepare` returns: the model under a second name, which has DDP's `.module`.

The model cannot have that attribute itself, or `while hasattr(model, "module")` would never end. A
wrapper would hide the model's class, and rename its parameters.
"""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

from torch import nn


class Prepared:
    """It shares the model's `__dict__`, so a change to either is a change to both."""

    __slots__ = ()
    module: nn.Module

    @property
    def __deepcopy__(self) -> Any:  # a method would lose to the one in the model's `__dict__`
        return lambda memo: with_module(copy.deepcopy(self.module, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_module, (self.module,)


def with_module(model: nn.Module) -> nn.Module:
    if hasattr(model, "module"):  # its own methods need that one
        return model
    kind: Any = type(model)
    prepared = object.__new__(_prepared_class(kind))
    object.__setattr__(prepared, "__dict__", vars(model))
    object.__setattr__(prepared, "module", model)
    return prepared


def without_module(model: Any) -> Any:
    return model.module if isinstance(model, Prepared) else model


@cache
def _prepared_class(cls: Any) -> Any:
    own = {"__slots__": ("module",), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (Prepared, cls), own)
