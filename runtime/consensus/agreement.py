"""How ranks that want different things settle on the next collective.

In each round every rank proposes one request, and all apply `choose` to the same proposals. All
take part in the chosen one, wanted or not; those who wanted another propose it again. So the
order of collectives never depends on what only one rank knows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardpass.passes.ir.plan import unit_label

# Requests that move a unit's data, in the order in which a step needs them.
GATHER, WRITE, REDUCE = "gather", "write", "reduce"
ALL_REDUCE = "all-reduce"
#: A gather of the values as they are stored, whatever the dtype that modules compute in.
COPY = "copy"
#: "Are all ranks here?", before tokens travel. It waits for all requests that move a unit's data.
VOTE = "all-to-all"
#: "May I run this whole step graph without asking again?" Granted only if all ask the same.
SCHEDULE = "schedule"
#: "I have all of a model's gradients on their way." Granted when no rank has work left.
SETTLE = "settle"
#: "My call is over", with the exception in `note` if it failed. Granted when all are there.
END = "end"

_MOVES_DATA = (GATHER, COPY, WRITE, REDUCE, ALL_REDUCE)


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

    @classmethod
    def from_json(cls, fields: list[Any]) -> Request:
        request = cls(*fields)
        return request._replace(names=tuple(request.names))

    def is_like(self, other: Request) -> bool:
        """Whether one collective can serve both."""
        return (self.kind, self.model, self.unit) == (other.kind, other.model, other.unit)

    def describe(self) -> str:
        if self.kind in (END, SETTLE):
            return f"the end of {self.phase}"
        action = "graph that starts with" if self.kind == SCHEDULE else f"{self.kind} of"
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
    work = [proposal for proposal in proposals if proposal.kind in _MOVES_DATA]
    if work:
        first = min(work, key=lambda p: (p.order, _MOVES_DATA.index(p.kind), p.model, p.unit))
        names = {name for p in work if p.is_like(first) for name in p.names}
        return first._replace(names=tuple(sorted(names)))
    if votes := [proposal for proposal in proposals if proposal.kind == VOTE]:
        first = min(votes, key=lambda p: (p.order, p.model, p.unit))
        return first._replace(note=max(proposal.note for proposal in proposals))
    settling = [proposal for proposal in proposals if proposal.kind == SETTLE]
    return min(settling) if settling else max(proposals, key=lambda p: p.note)
