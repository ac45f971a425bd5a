"""Shortens a listing: lines that repeat with the next blocks' numbers stand once."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from shardpass.passes import ops

from .lines import Line

# A block's number in a module's name, in a name that is only a number, or in a folded line.
_NUMBER = re.compile(
    r"(?<=[A-Za-z_.]\.)\d+\b|(?:(?<=  )|^)\d+(?=\.\.|\.[A-Za-z_]|:|  \[|$)"
    r"|\d+(?=( to \d+)?: the same)"
)
_FEWEST_FOLDED = 2


def folded(lines: Sequence[Line]) -> list[Line]:
    """Short runs fold first, and may then be part of longer ones, as blocks are of buckets."""
    result, period = list(_without_repeated_reasons(lines)), 1
    parsed = list(map(_parse, result))
    while period * (_FEWEST_FOLDED + 1) <= len(result):
        if len(shorter := list(_fold_runs(result, parsed, period))) < len(result):
            result, parsed = shorter, list(map(_parse, shorter))
        period += 1
    return result


def _without_repeated_reasons(lines: Sequence[Line]) -> Iterator[Line]:
    """Python runs between any two captured graphs. Its reason stands until another is given."""
    reason = None
    for line in lines:
        is_between = line.node and ops.is_compute(line.node) and ops.stop_of(line.node).is_between
        if not is_between or line.text != reason:
            yield line
        reason = line.text if is_between else reason


def _parse(line: Line) -> tuple[list[str], list[int]]:
    return _NUMBER.sub("#", line.text).split(), [int(n[0]) for n in _NUMBER.finditer(line.text)]


def _fold_runs(
    lines: list[Line], parsed: list[tuple[list[str], list[int]]], period: int
) -> Iterator[Line]:
    def steps_to(at: int) -> list[int]:
        return list(map(int.__sub__, parsed[at][1], parsed[at - period][1]))

    start = 0
    while start < len(lines):
        end = start + period
        while end < len(lines) and parsed[end][0] == parsed[end - period][0]:
            if end >= start + 2 * period and steps_to(end) != steps_to(end - period):
                break
            end += 1
        end -= (end - start) % period
        hidden = lines[start + period : end]
        if len(hidden) >= _FEWEST_FOLDED * period and (blocks := list(_blocks(hidden))):
            (stack, _, first), last = blocks[0].rpartition("."), blocks[-1].rpartition(".")[2]
            yield from lines[start : start + period]
            yield Line(f"... {stack or 'blocks'} {first} to {last}: the same", hidden=hidden)
            start = end
        else:
            yield lines[start]
            start += 1


def _blocks(lines: Sequence[Line]) -> Iterator[str]:
    """The numbered blocks that these lines are about. A bucket's name has two."""
    for line in lines:
        for name in line.subject.split(".."):
            if block := re.match(r"(.*?\.)??\d+(?=\.|$)", name):
                yield block[0]
        yield from _blocks(line.hidden)
