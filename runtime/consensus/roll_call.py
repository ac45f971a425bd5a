"""Who is at fault, since the rank that one waits for may only have lost another, and left.

A rank whose wait has failed opens a roll in the store. Every rank that is waiting too, or has
failed, signs it. Those who do not are dead, cut off or busy with something else.
"""

from __future__ import annotations

import json
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

_TICK_SECONDS = 0.2
#: How long ranks have to sign, and how much longer the store has to answer.
_SIGNING_SECONDS, _STORE_SECONDS = 2, 1


class Fault(NamedTuple):
    rank: int
    timed_out: bool


class RollCall:
    def __init__(self, store: dist.Store, ranks: list[int], rank: int) -> None:
        self._store: Any = store  # PyTorch's stubs lack `append`
        self._ranks, self._rank = ranks, rank
        #: When this rank began to wait for others, while it does.
        self.waiting_since: float | None = None
        # A wait on gloo can neither be polled nor be left and resumed, so a thread signs for it.
        threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    def find(self, suspect: Fault) -> Fault | None:
        """The fault behind this rank's failed wait, or `None` if the store is out of reach."""
        found: list[Fault] = []

        def ask() -> None:
            with suppress(RuntimeError):
                found.append(self._verdict(suspect))

        # Behind a broken link, a call of the store would block for many minutes.
        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(_SIGNING_SECONDS + _STORE_SECONDS)
        return found[0] if found else None

    def sign_if_asked(self) -> bool:
        since = self.waiting_since
        is_held_up = since is not None and time.monotonic() - since > _TICK_SECONDS
        if is_held_up and self._store.check(["roll"]):
            self._sign(None)
            return True
        return False

    def _sign(self, suspect: Fault | None) -> None:
        self._store.append("roll", json.dumps([self._rank, suspect]) + "\n")

    def _verdict(self, suspect: Fault) -> Fault:
        self._sign(suspect)
        deadline = time.monotonic() + _SIGNING_SECONDS
        # The first verdict holds for all, even if the silent rank turns up later.
        while not self._store.check(["verdict"]):
            roll = [json.loads(line) for line in self._store.get("roll").splitlines()]
            absent = set(self._ranks) - {rank for rank, _ in roll}
            if len(absent) <= 1 or time.monotonic() > deadline:
                suspects = [Fault(*fault) for _, fault in roll if fault]
                self._store.compare_set("verdict", "", json.dumps(_likeliest(suspects, absent)))
            else:
                time.sleep(_TICK_SECONDS)
        return Fault(*json.loads(self._store.get("verdict")))


def _likeliest(suspects: list[Fault], absent: set[int]) -> Fault:
    """A death is noticed at once, when others may be absent only because they are computing."""
    for suspect in suspects:
        if suspect.rank in absent:
            return suspect
    return Fault(min(absent), timed_out=True) if absent else suspects[0]


def _watch(reference: weakref.ref[RollCall]) -> None:
    with suppress(RuntimeError):  # the store is gone
        while (roll_call := reference()) and not roll_call.sign_if_asked():
            del roll_call
            time.sleep(_TICK_SECONDS)
