"""Why Dynamo left code to run eagerly, read from its log."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import compat

#: Marks a break that shardpass makes itself, and reports in words of its own.
ON_PURPOSE = "shardpass captures these blocks one by one"
_LOGS = (compat.graph_break_log, compat.frame_log, compat.advice_log)
_PATTERNS = [
    (r"in user code at (?P<file>.+):(?P<line>\d+)\nGraph Break Reason: (?P<why>(?s:.*))", ""),
    (r"recompile_limit.*\n\s*function: '.*' \((?P<file>.+):(?P<line>\d+)\)", "recompile limit"),
    (r"WON'T CONVERT \S+ (?P<file>.+) line (?P<line>\d+)", "tracing raised an exception"),
]


class Break(NamedTuple):
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}: {self.reason}"


class BreakLog(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.breaks: dict[tuple[str, int], Break] = {}
        self._was_shown = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        level = compat.graph_break_log.level
        self._was_shown = compat.graph_break_log.isEnabledFor(logging.DEBUG)
        compat.graph_break_log.setLevel(logging.DEBUG)
        for log in _LOGS:
            log.addFilter(self)
        try:
            yield
        finally:
            compat.graph_break_log.setLevel(level)
            for log in _LOGS:
                log.removeFilter(self)

    def note(self, found: Break) -> None:
        self.breaks.setdefault((found.file, found.line), found)

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        for pattern, reason in _PATTERNS:
            if ON_PURPOSE not in message and (match := re.search(pattern, message)):
                self.note(Break(match["file"], int(match["line"]), reason or gist(match["why"])))
        # The eager run that follows a failed trace raises the real error, if there is one.
        is_noise = record.name != compat.frame_log.name or "WON'T CONVERT" in message
        return self._was_shown or not is_noise


def gist(reason: str) -> str:
    """The headline of Dynamo's explanation, which is the line before the details."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    details = next((i for i, line in enumerate(lines) if line.startswith("Explanation:")), 1)
    return lines[details - 1]
