"""The ways into a model: calls of its modules, and their own methods such as `generate`.

Each is shadowed by an `Entry` in the module's `__dict__`, so classes stay as they are. During a
call the entries are lifted, and Dynamo traces the model as its author wrote it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import nn

from shardpass import compat
from shardpass.capture.shadowing import CALL, shadowed

CALLS = (CALL, "forward")
#: The methods that call the model once for each token.
DECODING_METHODS: set[str] = set()


class Entry:
    def __init__(self, enter: Callable[..., Any], module: nn.Module, name: str) -> None:
        self._enter, self.module, self.name = enter, module, name
        #: What the module's `__dict__` held under this name before, if anything.
        self.shadowed: Callable[..., Any] | None = vars(module).get(name)

    # A user's own `torch.compile` stops here; the model compiles itself.
    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._enter(self, args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. `inspect.signature` follows this."""
        if self.shadowed is not None:
            return self.shadowed
        return getattr(type(self.module), self.name).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__self__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


def add_entries(enter: Callable[..., Any], module: nn.Module) -> list[Entry]:
    cls: type = type(module)
    entries = [Entry(enter, module, name) for name in (*CALLS, *_own_methods(cls))]
    vars(module).update({entry.name: entry for entry in entries})
    return entries


@cache
def _own_methods(cls: type) -> list[str]:
    """The public methods that a model's author added."""
    return [
        name
        for name in dict.fromkeys(
            name
            for base in cls.__mro__
            if not base.__module__.startswith("torch.")
            for name in vars(base)
        )
        if not name.startswith("_")
        and not hasattr(nn.Module, name)
        and inspect.isfunction(inspect.getattr_static(cls, name))
    ]


def lifted(entries: list[Entry], modules: list[nn.Module]) -> AbstractContextManager[None]:
    """Remove the entries, and bypass the user's `torch.compile` on any of `modules`."""
    changes = [(e.module, e.name, e.shadowed) for e in entries if vars(e.module).get(e.name) is e]
    for module in modules:
        if vars(module).get("_compiled_call_impl"):
            changes.append((module, "_compiled_call_impl", None))
        if isinstance(module, compat.OptimizedModule):
            changes.append((module, "forward", module._orig_mod))
    return shadowed(changes)
