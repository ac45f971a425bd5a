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
    undo = _assign(changes)
    try:
        yield
    finally:
        _assign(reversed(undo))


def _assign(changes: Iterable[Change]) -> list[Change]:
    """Returns the changes that undo these."""
    undo = []
    for module, name, value in list(changes):
        undo.append((module, name, (table := module.__dict__).pop(name, None)))
        if value is not None:
            table[name] = value
    return undo
