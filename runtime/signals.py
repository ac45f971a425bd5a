"""Holds Ctrl-C and preemption signals back until all ranks are between the same two calls.

Each rank gets a signal at another moment. If its handler ran at once, one rank could stop before
an optimizer's step and another after it, and their shards would make no checkpoint. So ranks tell
each other of a signal at the end of a call, and all run their handlers before the next.
"""

from __future__ import annotations

import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet

from shardpass.errors import log

from . import compat

Handler = Callable[[int, FrameType | None], Any]
#: How long a signal is held at most. torchrun kills its ranks 30 seconds after it has sent one.
PATIENCE_SECONDS = 10.0
# How long a rank waits for its own signal, once another has had one.
_SKEW_SECONDS = 1.0
_NUMBERS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Signals:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: Each with the script's handler, and the timer that ends the wait.
        self.held: dict[int, tuple[Handler, threading.Timer]] = {}
        #: The sessions that are in a call, and when the latest call ended.
        self.busy: WeakSet[Any] = WeakSet()
        self.last_call = -math.inf
        #: Whether the ranks have agreed to run their handlers before the next call.
        self.are_due = False
        #: Whether a handler is running, and whether one has run since the latest call began.
        self.is_handling = self.has_handled = False
        #: Whether a backward is under way whose gradient hooks may each step an optimizer.
        self.has_hooks = False

    def before_call(self) -> None:
        """Run the handlers that are due, and stand in for any that the script has set."""
        if self.busy or self.is_handling or not _is_main_thread():
            return
        if self.are_due:
            deadline = time.monotonic() + _SKEW_SECONDS
            while not (self.held or self.has_handled) and time.monotonic() < deadline:
                time.sleep(0.01)
            self.release()
        self.has_handled = False
        for number in _NUMBERS:  # one without a handler ends the process, which saves nothing
            handler = signal.getsignal(number)
            if callable(handler) and getattr(handler, "func", None) != self._receive:
                signal.signal(number, partial(self._receive, handler))

    def release(self) -> None:
        """Run the handlers of the signals that are held."""
        if _is_main_thread():
            self.are_due = False
            for number, (handler, _) in list(self.held.items()):
                self._handle(handler, number, inspect.currentframe())

    def _receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        left = PATIENCE_SECONDS - (0 if self.busy else time.monotonic() - self.last_call)
        if self.is_handling:  # as when a newer handler passes the signal on
            handler(number, frame)
        elif left > 0 and number not in self.held:
            self._hold(handler, number, left)
        elif compat.is_in_optimizer_step(frame) or self.has_hooks:  # half a step could not be saved
            self._hold(handler, number, _SKEW_SECONDS / 10)
        else:
            self._handle(handler, number, frame)

    def _hold(self, handler: Handler, number: int, seconds: float) -> None:
        if number in self.held:
            self.held[number][1].cancel()
        elif handler is signal.default_int_handler:
            log.warning("shardpass stops between two calls. Press Ctrl-C again to stop at once.")
        timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), number))
        self.held[number], timer.daemon = (handler, timer), True
        timer.start()

    def _handle(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if number in self.held:
            self.held.pop(number)[1].cancel()
        self.has_handled = self.is_handling = True
        try:
            handler(number, frame)
        finally:
            self.is_handling = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


SIGNALS = Signals()
os.register_at_fork(after_in_child=SIGNALS.reset)  # a data loader's worker has no call to finish
