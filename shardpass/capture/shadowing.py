"""Changes what a module's methods lead to for a while, and leaves its class as it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

#: `__call__` runs this method, which unlike a dunder method can be shadowed, and includes hooks.
CALL = "_call_impl"
#: A module, an attribute of its own, and the value for it. `None` uncovers that of its class.
Change = tuple[nn.Module, str, Any]


@contextmanager
def shadowed(changes: Iterable[Change]) -> Iterator[None]:
    changes = list(changes)
    undo = [(module, name, vars(module).get(name)) for module, name, _ in changes]
    _assign(changes)
    try:
        yield
    finally:
        _assign(undo)


def _assign(changes: Iterable[Change]) -> None:
    for module, name, value in changes:
        if value is None:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
