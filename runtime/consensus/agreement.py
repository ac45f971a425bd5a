"""How ranks that want different things settle on the next collective.

In each round every rank proposes one request, and all apply `choose` to the same proposals. All
take part in the chosen one, wanted or not; those who wanted another propose it again. So the
order of collectives never depends on what only one rank knows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardpass.errors import unit_label

# Requests that move a unit's data. A kind of node may bring one of its own.
GATHER, WRITE, REDUCE = "gather", "write", "reduce"
ALL_REDUCE = "all-reduce"
FETCH_ROWS, SEND_ROWS = "lookup", "reduce of the rows"
#: A gather of the values as they are stored, whatever the dtype that modules compute in.
COPY = "copy"
#: "Are all ranks here?", as before tokens travel. It waits for all requests that move data.
VOTE = "vote"
#: "May I run this whole step graph without asking again?" Granted only if all ask the same.
SCHEDULE = "schedule"
#: "I have all of a model's gradients on their way." Granted when no rank has work left.
SETTLE = "settle"
#: "My call is over", with the exception in `note` if it failed. Granted when all are there.
END = "end"
#: "Are all ranks making this read?", and "not this one". See `attendance.py`.
ASK, ABSENT = "ask", "absent"

_MEETINGS = (VOTE, SETTLE, END)
# Within one unit, a step needs these after all other requests.
_LATE = (REDUCE, SEND_ROWS, ALL_REDUCE)

WRITES_DIFFER = (
    "the ranks have put different values into a sharded tensor, so its rows no longer belong "
    "together. A write to a parameter, a gradient or an optimizer's state must be the same on all "
    "ranks: look for a write or a step that only some ranks make, and for a learning rate, a "
    "factor, an index, a plain tensor or a choice of parameter that differs by rank. Make it "
    "equal first, or edit weights inside shardpass.gathered(model, writeback=True)."
)


class Request(NamedTuple):
    kind: str
    #: The outermost thing that the rank is doing: "forward", "backward", "gathered"...
    phase: str = ""
    model: str = ""
    #: A unit, or a bucket of several.
    unit: str = ""
    names: tuple[str, ...] = ()
    #: Lower goes first, so that a rank that skipped a unit waits for the others to catch up.
    order: int = 0
    note: str = ""
    #: The dtype on the wire, as `str` gives it, if the tensors are cast for it.
    wire: str = ""
    #: With END, a digest of all that the user's code has written to shards.
    writes: int = 0
    #: With END, whether a signal is being held.
    is_signalled: bool = False

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.wire.removeprefix("torch.")) if self.wire else None

    @classmethod
    def from_json(cls, fields: list[Any]) -> Request:
        request = cls(*fields)
        return request._replace(names=tuple(request.names))

    def is_like(self, other: Request) -> bool:
        """Whether one collective can serve both."""
        ours, theirs = ((r.kind, r.model, r.unit, r.wire) for r in (self, other))
        return ours == theirs

    def describe(self) -> str:
        if self.kind in (ASK, ABSENT):
            return self.phase or "a collective of the script's own"
        if self.kind in (END, SETTLE):
            return f"the end of {self.phase}"
        phrases = {SCHEDULE: "graph that starts with", VOTE: "all-to-all or the hooks of"}
        action = phrases.get(self.kind, f"{self.kind} of")
        return f"the {action} unit {unit_label(self.unit)!r} in {self.phase}"


def grouped_differently(proposals: Sequence[Request]) -> set[str]:
    """The models with a weight that ranks ask for in different buckets, or in one and in none."""
    asked_as: dict[tuple[str, str], str] = {}
    return {
        proposal.model
        for proposal in proposals
        for name in proposal.names
        if asked_as.setdefault((proposal.model, name), proposal.unit) != proposal.unit
    }


def choose(proposals: Sequence[Request]) -> Request | None:
    """What all ranks do about these proposals; `None` if they only propose again."""
    if len(proposals) == 1:
        return proposals[0]
    if any(proposal.kind == SCHEDULE for proposal in proposals):
        return None
    work = [proposal for proposal in proposals if proposal.kind not in _MEETINGS]
    if work:
        first = min(work, key=lambda p: (p.order, p.kind in _LATE, p.kind, p.model, p.unit, p.wire))
        names = {name for p in work if p.is_like(first) for name in p.names}
        is_shared = all(p.is_like(first) and p.note == first.note for p in proposals)
        return first._replace(names=tuple(sorted(names)), note=first.note if is_shared else "")
    first = min(proposals, key=lambda p: (_MEETINGS.index(p.kind), p.order, p.model, p.unit))
    # A vote that fails tells why: another rank's call has ended with an error.
    telling = [p for p in proposals if p.is_like(first) or (first.kind, p.kind) == (VOTE, END)]
    note = max(proposal.note for proposal in telling)
    if first.kind == END and not note and any(p.writes != first.writes for p in proposals):
        note = WRITES_DIFFER
    return first._replace(note=note, is_signalled=any(p.is_signalled for p in proposals))
