"""Counts the forwards that wait for one backward, each of which holds its activations."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from .outputs import nodes_of

# The count is rounded up to eighths, so that plans are not checked anew for each length.
_STEPS = 8


@dataclass(eq=False)
class Forward:
    """It lives as long as the autograd nodes of the call's outputs."""

    kind: Hashable
    #: The elements of its inputs, with which its activations are taken to grow.
    size: int


class Forwards:
    def __init__(self) -> None:
        self._waiting: WeakSet[Forward] = WeakSet()
        self._last_step: list[Forward] = []

    def beside(self, call: Forward) -> float:
        """How many of this one all amount to. A step is taken to be like the one before."""
        totals = []
        for calls in ([call, *self._waiting], self._last_step):
            sizes = [each.size for each in calls if each.kind == call.kind]
            totals.append(min(sum(sizes) / max(call.size, 1), len(sizes)))
        return max(math.ceil(max(totals) * _STEPS) / _STEPS, 1)

    def add(self, call: Forward, output: Any) -> None:
        self._waiting.add(call)
        for node in nodes_of(output):
            node.metadata[__name__] = call

    def end_step(self) -> None:
        self._last_step = list(self._waiting) or self._last_step
        self._waiting.clear()

    def forget_last_step(self) -> None:
        self._last_step = []
