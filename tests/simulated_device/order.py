"""What is known to come before what, as a vector clock for each stream and one for the host.

Work runs when it is issued. A real device may run it at any later time that these clocks allow.
"""

import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

_NOT_THE_CALLER = (str(Path(__file__).parent), str(Path(torch.__file__).parent) + "/")


class Work(NamedTuple):
    stream: int
    time: int
    name: str


def caller(depth=3):
    """The innermost lines that are neither PyTorch's nor the device's."""
    frame, lines = sys._getframe(), []
    while frame and len(lines) < depth:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_CALLER) and not path.endswith("contextlib.py"):
            lines.append(f"{'/'.join(Path(path).parts[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines) or "autograd"


def _merge(clock, other):
    for stream, moment in other.items():
        clock[stream] = max(clock.get(stream, 0), moment)


class Order:
    def __init__(self):
        self._streams, self._host = [{}], {}
        # An event is an index. Event 0 was never recorded, and waiting for it does nothing.
        self._events = [({}, 0)]

    def new_stream(self):
        self._streams.append({})
        return len(self._streams) - 1

    def issue(self, stream, name):
        clock = self._streams[stream]
        clock[stream] = clock.get(stream, 0) + 1
        return Work(stream, clock[stream], name)

    def latest(self, stream, name):
        return Work(stream, self._streams[stream].get(stream, 0), name)

    def record(self, stream):
        self._events.append((dict(self._streams[stream]), time.perf_counter_ns()))
        return len(self._events) - 1

    def wait(self, stream, event):
        _merge(self._streams[stream], self._events[event][0])

    def host_waits(self, event=None):
        """For an event, or for the whole device."""
        for clock in self._streams if event is None else [self._events[event][0]]:
            _merge(self._host, clock)

    def query(self, event):
        """The device is as late as it can be: only what the host has waited for is done."""
        return all(self._host.get(s, 0) >= moment for s, moment in self._events[event][0].items())

    def nanoseconds(self, start, end):
        return max(self._events[end][1] - self._events[start][1], 0)

    def is_done(self, work):
        return self._host.get(work.stream, 0) >= work.time

    def precedes(self, work, stream):
        """Whether it ends before anything that is issued on that stream from now on."""
        return self._streams[stream].get(work.stream, 0) >= work.time or self.is_done(work)
