"""Reused memory for collectives. A fresh allocation can cost more than the copy into it."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor

# Each piece starts on a cache line, which also suits every dtype.
_ALIGNMENT = 64
# Where ranks ask for ever new subsets of a unit, the views would otherwise pile up.
_MOST_VIEWS = 256

_numbers = itertools.count()

Views = TypeVar("Views")
#: A number of elements, and their dtype.
Piece = tuple[int, torch.dtype]


class Buffer:
    """Bytes, and the views that have been made of them. Views cost the host more than a launch."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.nbytes, self.number = nbytes, next(_numbers)
        self.views: LRUCache[Hashable, Any] = LRUCache(_MOST_VIEWS)


class BufferPool:
    """Buffers that outlive the collectives that use them. None ever reaches the user."""

    #: Fill returned buffers with NaN, so that a test sees any use after a free.
    poison = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._idle: list[Buffer] = []

    def take(self, nbytes: int) -> Buffer:
        """Whatever order they came back in, so that each step finds weights at the same address."""
        self._idle.sort(key=lambda buffer: (buffer.nbytes, buffer.number))
        at = bisect_left([buffer.nbytes for buffer in self._idle], nbytes)
        if at < len(self._idle):
            return self._idle.pop(at)
        # Outgrow a buffer rather than add one, so that their number stays at the peak in use.
        del self._idle[-1:]
        return Buffer(nbytes, self.device)

    def give_back(self, buffer: Buffer) -> None:
        if self.poison and not buffer.memory.is_meta:
            buffer.memory.fill_(0xFF)
        self._idle.append(buffer)

    @property
    def idle_sizes(self) -> list[int]:
        return sorted(buffer.nbytes for buffer in self._idle)

    def trim(self) -> None:
        """Let go of the buffers that are not in use."""
        self._idle.clear()


def aligned_sizes(pieces: Sequence[Piece]) -> list[int]:
    return [-(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for count, dtype in pieces]


class Arena:
    """Several typed pieces in one pooled buffer."""

    def __init__(self, pool: BufferPool, pieces: Sequence[Piece]) -> None:
        self._pool = pool
        padded = aligned_sizes(pieces)
        self._buffer = buffer = pool.take(sum(padded)) if pieces else None

        def cut() -> list[Tensor]:
            parts = buffer.memory[: sum(padded)].split(padded) if buffer else ()
            pairs = zip(parts, pieces, strict=True)
            return [part[: count * dtype.itemsize].view(dtype) for part, (count, dtype) in pairs]

        self.pieces = self.views(tuple(pieces), cut)

    def views(self, key: Hashable, make: Callable[[], Views]) -> Views:
        """What `make` cuts from the pieces, made once for each buffer and key."""
        known: Any = self._buffer.views if self._buffer else {}
        if key not in known:
            with torch.inference_mode(False), torch.no_grad():
                known[key] = make()
        return known[key]

    def release(self) -> None:
        if self._buffer is not None:
            self._pool.give_back(self._buffer)
        self._buffer, self.pieces = None, []
