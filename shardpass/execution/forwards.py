"""Counts the forwards that wait for one backward, each of which holds its activations."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from .outputs import nodes_of


@dataclass(eq=False)
class _Forward:
    """It lives as long as the autograd nodes of the call's outputs."""

    kind: Hashable


class Forwards:
    def __init__(self) -> None:
        self._waiting: WeakSet[_Forward] = WeakSet()
        self._last_step: list[Hashable] = []

    def including_next(self, kind: Hashable) -> int:
        """A step is taken to have as many of one kind as the step before."""
        waiting = sum(each.kind == kind for each in self._waiting)
        return max(waiting + 1, self._last_step.count(kind))

    def add(self, kind: Hashable, output: Any) -> None:
        self._waiting.add(forward := _Forward(kind))
        for node in nodes_of(output):
            node.metadata[__name__] = forward

    def end_step(self) -> None:
        self._last_step = [each.kind for each in self._waiting] or self._last_step
        self._waiting.clear()
