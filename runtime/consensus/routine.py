"""What a call asks for when it is in many parts and does the same step after step.

Such a call would pay a round for each collective, and every round makes the ranks wait for the
slowest. So they agree once, at its start, on the collectives that it made the last two times.
Those then all happen. A rank whose call takes another way serves the ones that it has no use for.
"""

from __future__ import annotations

from .agreement import ALL_REDUCE, GATHER, REDUCE, Request

_FEWEST_ROUNDS_SAVED = 3


class Routine:
    """One rank's requests in the latest two calls of one kind."""

    def __init__(self) -> None:
        self._earlier: list[Request] = []
        self._latest: list[Request] = []
        self._is_recording = False
        self._longest_script = 0

    def begin(self) -> list[Request]:
        """Start on a new call. Returns what it is expected to ask for, if that is worth a round."""
        is_worth_it = len(self._latest) - self._longest_script >= _FEWEST_ROUNDS_SAVED
        expected = self._latest if is_worth_it and self._latest == self._earlier else []
        self._earlier, self._latest = self._latest, []
        self._is_recording, self._longest_script = True, 0
        return expected

    def note(self, request: Request) -> None:
        self._is_recording &= request.kind in (GATHER, REDUCE, ALL_REDUCE)
        if self._is_recording:
            self._latest.append(request)

    def note_script(self, length: int) -> None:
        """A graph agrees on this many requests at once by itself."""
        self._longest_script = max(self._longest_script, length)
