"""The calls of one step, each of which holds its activations until the step's backward."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

from shardpass.passes.ir.recording import Beside, Conditions

from .outputs import nodes_of

# Counts are rounded up to eighths, and bytes down to this share of the budget, which its reserve
# makes up for. So plans are not checked anew for each length.
_EIGHTHS, _SHARES = 8, 256


@dataclass(eq=False)
class Forward:
    """One that trains lives as long as the autograd nodes of the call's outputs."""

    kind: Hashable
    #: The elements of its inputs, with which its activations are taken to grow.
    size: int
    is_training: bool
    #: Once it has run: the bytes that it leaves for backward, and the most that it needs on top.
    measure: Callable[[], tuple[int, int]] = field(default=lambda: (0, 0))

    @cached_property
    def left(self) -> int:
        return self.measure()[0]

    @cached_property
    def passing(self) -> int:
        return self.measure()[1]


class Forwards:
    def __init__(self) -> None:
        self._waiting: WeakSet[Forward] = WeakSet()
        #: The largest call of each kind that has run without gradients while others waited.
        self._passing: dict[Hashable, Forward] = {}
        self._last_step: list[Forward] = []

    def around(self, call: Forward, conditions: Conditions, budget: int) -> Conditions:
        """With the other calls of the step, which is taken to be like the one before."""
        waiting, grain = list(self._waiting), max(budget // _SHARES, 1)
        is_repeated = call.is_training and any(f.kind == call.kind for f in self._last_step)
        expected = self._last_step if is_repeated else []
        unlike = _by_kind(waiting, call) | _by_kind(expected, call)
        alike = sum(each.left for each in waiting if each.kind == call.kind)
        others = (each for each in (*waiting, *expected) if each.kind != call.kind)
        passing = max((each.passing for each in others), default=0) if call.is_training else 0
        rounded = (nbytes // grain * grain for nbytes in (alike, unlike.total(), passing))
        forwards = max(_times(call, [call, *waiting]), _times(call, expected), 1)
        return replace(
            conditions, forwards=forwards, beside=Beside(_times(call, waiting), *rounded)
        )

    def add(self, call: Forward, output: Any) -> None:
        if call.is_training:
            self._waiting.add(call)
            for node in nodes_of(output):
                node.metadata[__name__] = call
        elif self._waiting and call.size > self._passing.setdefault(call.kind, call).size:
            self._passing[call.kind] = call

    def end_step(self) -> None:
        if self._waiting:
            self._last_step = [*self._waiting, *self._passing.values()]
        self._waiting.clear()
        self._passing.clear()

    def forget_last_step(self) -> None:
        self._last_step = []


def _times(call: Forward, calls: Iterable[Forward]) -> float:
    """How many of this one those of its kind amount to."""
    sizes = [each.size for each in calls if each.kind == call.kind]
    return math.ceil(min(sum(sizes) / max(call.size, 1), len(sizes)) * _EIGHTHS) / _EIGHTHS


def _by_kind(calls: Iterable[Forward], but: Forward) -> Counter[Hashable]:
    found = Counter[Hashable]()
    for each in calls:
        if each.kind != but.kind:
            found[each.kind] += each.left
    return found
