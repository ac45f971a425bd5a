"""Undoes what a dry run's forward does beside computing: counters, caches, random draws."""

from __future__ import annotations

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = (dict, list, set, deque, tuple)


@contextmanager
def restoring(modules: Sequence[nn.Module], inputs: Any, device: torch.device) -> Iterator[None]:
    on_device = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(**{"devices": [], **on_device}))
        # Layer dropping often draws from these, and ranks rely on drawing alike.
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        tables = [vars(module) for module in modules]
        for container in (*_containers(tables, _is_record), *containers_of_inputs(inputs)):
            undo.callback(_refill, container, _contents(container))
        yield


def containers_of_inputs(inputs: Any) -> list[Any]:
    """With the attributes of objects, such as a batch class or a cache."""
    return list(_containers([inputs], _is_data))


def _containers(roots: Iterable[Any], is_followed: Callable[[Any], bool]) -> Iterator[Any]:
    left, seen = list(roots), set()
    while left:
        value = left.pop()
        if not isinstance(value, _CONTAINERS) and is_followed(value):
            value = getattr(value, "__dict__", None)
        if isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            left += value.values() if isinstance(value, dict) else value
            if not isinstance(value, tuple):
                yield value


def _is_record(value: Any) -> bool:
    """A module's other objects, such as its trainer, may lead anywhere."""
    return isinstance(value, SimpleNamespace) or (is_dataclass(value) and _is_data(value))


def _is_data(value: Any) -> bool:
    return not callable(value) and not isinstance(value, (Tensor, ModuleType))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    """Only if it has changed, since some, such as a frozen config, refuse to be written to."""
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
