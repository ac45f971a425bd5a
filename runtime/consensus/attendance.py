"""Finds out whether all ranks are making a read, or this one is alone with it.

A rank that could do without the others adds a *claim* to its next round. If all ranks claim the
same, they go on together. Otherwise those with the earliest claim go on alone, and all others
propose again. So all ranks get the same verdict, from a round that they would hold anyway.

A rank that is elsewhere would never come to that round. So a waiting rank calls on it, and a thread
of its attends for it. That thread can tell that its rank has passed the read if it has started a
collective that the reader has not. Any other rank may only be late, and is waited for. The read is
right whichever way that ends.
"""

from __future__ import annotations

import gc
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from subprocess import Popen
from typing import Any, NamedTuple

import torch.distributed as dist

from shardpass.runtime import compat
from shardpass.runtime.transport.backends import PeerLost

from .agreement import ABSENT, ASK, END, Request
from .group import Group

#: The lines of code that lead to a read, the outermost first.
Site = tuple[int, ...]
_TICK_SECONDS = 0.2
#: The least time for which a rank that has left goes on answering after the last read.
_LEAVING_SECONDS = dist.constants.default_pg_timeout.total_seconds()
_LEAVING = Request(END, phase="the script")
#: NCCL may wait in the first for the other ranks, and a rank in the others for its children.
_DESTROYING, _JOINING = [dist.destroy_process_group], [BaseProcess.join, Popen.wait]
_PRESENT, _CALLING, _LATE = "present", "calling", "late"


class Claim(NamedTuple):
    """Claims sort as their places in the script do, as far as that can be told."""

    progress: tuple[int, ...]
    #: Whether all ranks have made this read together before.
    is_usual: bool
    site: Site
    read: str
    operands: str

    @property
    def what(self) -> tuple[str, str]:
        return self.read, self.operands

    @property
    def is_write(self) -> bool:
        return not self.site


class _Wait(NamedTuple):
    round: int
    #: When a rank that is late counts as absent.
    deadline: float
    #: A write waits even for a rank that an earlier read has given up on.
    is_patient: bool


class Attendance:
    def __init__(self, group: Group, progress: Callable[[], tuple[int, ...]]) -> None:
        self._group, self._progress = group, progress
        #: What the next round is to claim, and how long it waits for a rank that is late.
        self.claim: Claim | None = None
        self.patience = 0.0
        #: Whether this rank has gone on alone while another is late, or still has a read to make.
        self.has_gone_ahead = False
        #: The reads that all ranks have made together, by site and name.
        self.usual: set[tuple[Site, str]] = set()
        #: The thread that makes this rank's calls.
        self.thread = threading.current_thread()
        self._turn, self._wake = threading.RLock(), threading.Event()
        self._wait: _Wait | None = None
        #: The latest that this rank has attended itself.
        self.last_round = 0
        #: This rank's collectives when a reader last gave up waiting. Later ones need not wait.
        self._given_up_at: dict[str, int] | None = None
        self._pid = os.getpid()
        self._process_groups = weakref.WeakValueDictionary(compat.process_groups())
        self._world = weakref.ref(dist.group.WORLD) if dist.group.WORLD else lambda: None
        if group.sockets:
            group.sockets.answer("attend", self._answer)
            arguments = weakref.ref(self), self._wake
            threading.Thread(target=_watch, args=arguments, daemon=True).start()
            _ATTENDING.add(self)

    @property
    def is_in_its_thread(self) -> bool:
        """Not so in a data loader's worker either, which has copies of the connections."""
        return self.thread is threading.current_thread() and self._pid == os.getpid()

    @property
    def has_no_collectives(self) -> bool:
        """After `destroy_process_group`."""
        return dist.group.WORLD is None or dist.group.WORLD is not self._world()

    def propose(self, request: Request, extra: Any) -> list[tuple[Request, Any]] | None:
        """What all ranks propose once they are together, or `None` if this rank is alone."""
        group, request = self._group, request._replace(phase=self._group.phase)
        claim, self.claim, deadline = self.claim, None, time.monotonic() + self.patience
        while True:
            with group.awaiting(request, group.ranks) as timeout:
                heard = self._round((request, extra, claim), timeout, deadline if claim else None)
            self.has_gone_ahead = False
            claims = [theirs for _, _, theirs in heard.values() if theirs]
            if not claims:
                group.check_in_step({at: theirs for at, (theirs, _, _) in heard.items()})
                return [(theirs, beside) for theirs, beside, _ in heard.values()]
            if claim is None:
                continue
            if len(claims) < len(heard) or len({each.what for each in claims}) > 1:
                if min(claims).what == claim.what:
                    self.usual.discard((claim.site, claim.read))
                    is_one_late = any(beside == _LATE for _, beside, _ in heard.values())
                    self.has_gone_ahead = is_one_late and not claim.is_write
                    self.has_gone_ahead |= any(each.what != claim.what for each in claims)
                    return None
                continue
            if len({each.site for each in claims}) == 1:
                self.usual.add((claim.site, claim.read))
            if request.kind == ASK or all(theirs.kind != ASK for theirs, _, _ in heard.values()):
                return [(theirs, beside) for theirs, beside, _ in heard.values()]
            claim = None

    def _round(self, message: Any, timeout: float, deadline: float | None) -> dict[int, Any]:
        with self._turn:
            self._given_up_at = None
            if deadline is not None:
                claim = message[2]
                self._wait = _Wait(self._group.rounds, deadline, bool(claim and claim.is_write))
                if not (claim and claim.is_usual):
                    self._wake.set()
            try:
                return self._exchange(message, timeout)
            finally:
                self._wait, self.last_round = None, self._group.rounds

    def _exchange(self, message: Any, timeout: float) -> dict[int, Any]:
        self._group.rounds += 1
        if (messages := self._group.exchange(message, timeout)) is None:
            return {self._group.position: message}
        return {
            at: (Request.from_json(fields), extra, claim and _claim_from_json(*claim))
            for at, (fields, extra, claim) in messages.items()
        }

    def call_on_others(self) -> None:
        """Each waiting rank calls on those after it, up to the next that is waiting too."""
        group, wait, pause = self._group, self._wait, 0.002
        assert group.sockets is not None
        size = len(group.ranks)
        missing = [(group.position + distance) % size for distance in range(1, size)]
        while wait and missing and self._wait is wait:
            is_late = time.monotonic() > wait.deadline
            parent = os.getppid() if wait.deadline == math.inf else None
            counts = self._collectives(), self._progress()
            question = [wait.round, *counts, is_late, wait.is_patient, parent]
            for place in list(missing):
                with suppress(PeerLost):  # the round will tell
                    answer = group.sockets.ask(place, "attend", question, group.timeout)
                    if answer == _CALLING:
                        del missing[missing.index(place) :]
                        break
                    if answer == _PRESENT:
                        missing.remove(place)
            # The next read ends this pause, or each of many small reads would sit it out.
            if self._wake.wait(pause := min(2 * pause, _TICK_SECONDS)) and self._wait is wait:
                self._wake.clear()

    def _answer(
        self,
        number: int,
        collectives: Any,
        progress: Any,
        is_late: bool,
        is_patient: bool,
        parent: int | None,
    ) -> str | None:
        """A rank that is leaving gives the id of its `parent` process."""
        if self._group.rounds > number:
            return _CALLING if (wait := self._wait) and wait.round == number else _PRESENT
        ours = self._collectives()
        # One that has yet to make the reader's writes is waited for until the timeout.
        is_level = list(self._progress()) >= progress
        if is_late and is_level:
            self._given_up_at = ours
        is_ahead = any(ours.get(name, 0) > count for name, count in collectives.items())
        if parent is None:
            is_done = self.has_no_collectives or compat.is_within(self.thread, _DESTROYING)
            is_given_up = is_level and self._given_up_at == ours and (is_late or not is_patient)
        else:  # it stays for all who may still read
            is_done = parent == self._pid and compat.is_within(self.thread, _JOINING)
            is_given_up = False
        if is_ahead or is_done or is_given_up:
            why = None if is_ahead or is_done else _LATE
            threading.Thread(target=self._attend, args=(number, why), daemon=True).start()
        return None

    def _attend(self, number: int, why: str | None) -> None:
        if self._turn.acquire(blocking=False):
            try:
                if self._group.rounds == number:
                    self._exchange((Request(ABSENT), why, None), self._group.timeout)
            except PeerLost:
                pass  # this rank's next round finds the connections closed
            finally:
                self._turn.release()

    def _collectives(self) -> dict[str, int]:
        groups = {**compat.process_groups(), **self._process_groups}
        return {name: compat.collectives_started(group) for name, group in groups.items()}

    def leave(self) -> None:
        """Return when no rank can read any more: all have left, or one waits for this one."""
        if self._pid != os.getpid() or self._group.failure:
            return
        timeout = max(self._group.timeout, _LEAVING_SECONDS)
        if self.thread is not threading.main_thread() and not self.thread.daemon:
            self.thread.join()
        with suppress(PeerLost):
            while True:
                heard = self._round((_LEAVING, None, None), timeout, deadline=math.inf)
                if not any(claim for _, _, claim in heard.values()):
                    return


def _claim_from_json(progress: list[int], is_usual: bool, site: list[int], *what: str) -> Claim:
    return Claim(tuple(progress), is_usual, tuple(site), *what)


def _watch(reference: weakref.ref[Attendance], wake: threading.Event) -> None:
    """A usual read does not wake this thread, which would cost each step some time."""
    while attendance := reference():
        wake.clear()
        attendance.call_on_others()
        del attendance
        wake.wait(_TICK_SECONDS)


def _leave() -> None:
    """After an exception the launcher has to learn at once that this rank has failed."""
    if _ATTENDING and not compat.has_script_failed():
        gc.disable()  # the script has let go of its models
        threads = [threading.Thread(target=each.leave, daemon=True) for each in _ATTENDING]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        gc.enable()


_ATTENDING: weakref.WeakSet[Attendance] = weakref.WeakSet()
compat.at_end_of_script(_leave)
