"""Tells the user of traces, which take seconds and would otherwise look like a hang."""

from __future__ import annotations

import threading
import time
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from shardpass.errors import log

from . import compat

#: A call that has waited this long for its traces says so.
PATIENCE_SECONDS = 5.0


class Progress:
    def __init__(self, subject: str) -> None:
        self._subject, self._spent, self._began = subject, 0.0, 0.0
        self._timer: threading.Timer | None = None
        self._has_told = False

    def watching(self) -> AbstractContextManager[None]:
        return compat.around_compiles(self._begin, self._end)

    def _begin(self, _: Any) -> None:
        self._began = time.monotonic()
        if not self._has_told and dist.get_rank() == 0:
            self._timer = threading.Timer(PATIENCE_SECONDS - self._spent, self._tell)
            self._timer.daemon = True
            self._timer.start()

    def _end(self, _: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._spent += (seconds := time.monotonic() - self._began)
        log.info("Traced a part of %s in %.2f s.", self._subject, seconds)

    def _tell(self) -> None:
        self._has_told = True
        log.warning("shardpass is tracing %s. Later calls reuse the traces.", self._subject)
