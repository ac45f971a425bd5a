"""What one call of the model ran."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardpass.passes.estimates.memory import Conditions
    from shardpass.passes.ir.plan import Plan

    from .program import Program, Scheduled


@dataclass
class CallRecord:
    #: The programs in the order of their first run, each with the backward that followed.
    programs: dict[Program, Scheduled | None] = field(default_factory=dict)
    #: Weights that eager code read, with the reason if it is known for that weight.
    eager_reads: dict[str, str] = field(default_factory=dict)
    #: Every forward graph that ran, with the values of its symbolic sizes by input position.
    runs: list[tuple[Program, dict[int, int]]] = field(default_factory=list)
    #: The plan with the planner's decisions, and the state of the model that it was made for.
    plan: Plan | None = None
    conditions: Conditions | None = None
    #: A call on fake tensors ended early, where the model needed values.
    has_stopped: bool = False

    def note_eager_read(self, name: str, reason: str = "") -> None:
        self.eager_reads.setdefault(name, reason)
