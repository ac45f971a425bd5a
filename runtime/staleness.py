"""Counts the writes to shards. Each is told to `announce`, with all that it may reach.

Whoever keeps a copy of shards, or asks another rank for one, compares these counts. Autograd's
counter cannot serve, since it has to overlook writes through `.data`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from . import compat
from .transport.streams import Streams


class Writes:
    """Of one kind. Each is counted before it begins, since another thread may be reading."""

    def __init__(self) -> None:
        self.count = 0


def announce(*reached: Writes) -> None:
    for writes in reached:
        writes.count += 1


class _Steps(Writes):
    is_running = False


#: Those that may have changed any weight. Each outdates all gathered weights.
TO_WEIGHTS = Writes()
#: One for the start of each optimizer's step or clipping, and one for its end. All ranks make them.
BY_STEPS = _Steps()
#: Each use of `to_local`, after which a write may come at a time that nobody knows.
UNSEEN = Writes()


class WeightWatch:
    def __init__(self) -> None:
        self._seen = TO_WEIGHTS.count

    def saw_a_write(self) -> bool:
        """Whether any weight may have changed since this was last asked."""
        seen, self._seen = self._seen, TO_WEIGHTS.count
        return seen != self._seen


class StorageWrites(Writes):
    """Those to one storage, between calls and outside steps. All ranks make them."""

    def __init__(self) -> None:
        super().__init__()
        #: On a device, an event for the latest.
        self.event: Any = None
        #: If `to_local` has handed it out: the count of steps then, and the rows' version.
        self.lent = -1, 0

    def while_lent(self, rows: Tensor) -> int:
        """Nobody announces those, but autograd counts them."""
        steps, version = self.lent
        return compat.version_of(rows) - version if steps == BY_STEPS.count else 0


def writes_to(storage: torch.UntypedStorage) -> StorageWrites:
    known = vars(storage)
    return known.get(__name__) or known.setdefault(__name__, StorageWrites())


def rows_in(tensor: Tensor) -> Tensor:
    """A DTensor's own part, without a subclass that only wraps it, as for float8."""
    local: Any = compat.local_of(tensor)
    if type(local) is not Tensor and hasattr(local, "__tensor_flatten__"):
        inner = getattr(local, local.__tensor_flatten__()[0][0])
        if (inner.shape, inner.dtype) == (local.shape, local.dtype):
            return inner
    return local


_lent_parameters: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def lend(tensor: Tensor) -> None:
    """The user gets this DTensor's rows. Their version counts writes up to the next step."""
    rows = rows_in(tensor)
    if type(rows) is Tensor and rows.layout == torch.strided:
        writes = writes_to(rows.untyped_storage())
        if writes.lent[0] != BY_STEPS.count:
            writes.lent = BY_STEPS.count, compat.version_of(rows)
        if isinstance(tensor, torch.nn.Parameter):
            _lent_parameters[id(tensor)] = tensor


def renew_loans() -> None:
    """After a step, for the parameters whose rows the user still holds."""
    for key, param in list(_lent_parameters.items()):
        if compat.is_exposed(param):
            lend(param)
        else:
            del _lent_parameters[key]


class WriteLog:
    """How far this rank has written since its group was last together, and what a reader awaits."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self._compute = streams, streams.current()
        #: The round at which the ranks were last together, and the writes that have ended since.
        self.round = self._ended = self._calls_ended = 0
        self._steps, self._unseen = BY_STEPS.count, UNSEEN.count
        self._settled: Any = None
        self._written: WeakSet[StorageWrites] = WeakSet()

    def progress(self) -> tuple[int, int, int]:
        return self.round, BY_STEPS.count - self._steps, self._ended

    @property
    def state(self) -> Any:
        """Changes with all that may write to shards without being counted for each."""
        return self._calls_ended, BY_STEPS.count, UNSEEN.count

    def start_over(self, last_round: int, is_read: bool) -> None:
        """All ranks have ended the same call."""
        self._calls_ended += not is_read
        self.settle()
        renew_loans()
        self._steps, self._ended = BY_STEPS.count, 0
        self.round = last_round

    def settle(self) -> None:
        """All writes so far are on their way, and no collective that a reader lacks is ahead."""
        self._settled, self._unseen = self._streams.record_event(), UNSEEN.count
        self._compute = self._streams.current()

    def end_write(self, storages: Iterable[StorageWrites]) -> None:
        event = self._streams.record_event()
        for writes in storages:
            writes.event = event
            self._written.add(writes)
        self._ended += 1

    def forget_writes(self) -> None:
        """The ranks have been told that theirs differ, and may go on from a checkpoint."""
        for writes in self._written:
            writes.count = 0

    def events_before_reading(self, writes: StorageWrites) -> list[Any]:
        events = [self._settled, writes.event]
        if self._unseen != UNSEEN.count:
            events.append(self._streams.record_event(self._compute))
        return events
