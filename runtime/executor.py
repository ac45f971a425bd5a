"""Runs a step graph, as a cursor that the model's own code moves.

Python drives a call. When it reaches a piece of compute, the executor runs the graph up to and
including that piece's nodes. It knows no kind of node: each brings its own `run`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import fx

from .collectives.gather_reduce import Gather
from .consensus.agreement import Request
from .engine import Engine
from .session import Session


class Instruction:
    """What the executor needs of a kind of node."""

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        """The collectives that `run` will ask for, so that ranks can agree on all at once."""
        return ()

    def run(self, node: fx.Node, executor: Executor) -> Any:
        """Returns the node's value."""
        return None


@dataclass(eq=False)
class Executable:
    """A step graph that is ready to run."""

    nodes: list[tuple[Instruction, fx.Node]]
    #: The nodes that the model's code announces: their places, and what they compute.
    stops: list[int]
    computes: list[Hashable]
    #: For each stop, how far the graph runs on before the model's code does.
    pauses: list[int]
    #: Whether other requests have come between its own, so that a schedule would be in vain.
    is_interrupted: bool = False


class Executor:
    def __init__(
        self,
        graph: Executable,
        session: Session,
        engine: Engine,
        for_hooks: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """The hooks of parameters run within `for_hooks()`."""
        self.graph, self.session, self.engine = graph, session, engine
        self.for_hooks = for_hooks
        self.values: dict[fx.Node, Any] = {}
        #: What the model's code has handed to the nodes of the piece that is running.
        self.payload: Any = None
        self._next = self._stop = 0
        self._interruptions: int | None = None

    @property
    def has_stops_left(self) -> bool:
        return self._stop < len(self.graph.stops)

    def expects(self, computes: list[Any]) -> bool:
        return self.graph.computes[self._stop : self._stop + len(computes)] == computes

    def agree_on_schedule(self, first: Request) -> bool:
        """Returns whether every rank has a graph. `first` names the place, for messages."""
        requests = []
        if not self.graph.is_interrupted:
            requests = [r for kind, node in self.graph.nodes for r in kind.requests(node, self)]
            self.values.clear()  # where nodes have noted what they will take from the cache
        has_agreed = self.session.agree_on_schedule(first, requests)
        self._interruptions = self.session.interruptions
        return has_agreed

    def run(self, stops: int, payload: Any = None) -> Any:
        """Run the graph up to the last of the next `stops` stops, and return that one's value."""
        self._stop, self.payload = self._stop + stops, payload
        try:
            return self._run_to(self.graph.stops[self._stop - 1] + 1)
        finally:
            self.payload = None

    def run_ahead(self) -> None:
        """Run what needs nothing of the model's code."""
        self._run_to(self.graph.pauses[self._stop - 1])

    def finish(self) -> None:
        assert not self.has_stops_left
        self._run_to(len(self.graph.nodes))
        self.values.clear()

    def leave(self) -> None:
        """Nothing more of the graph will run. What it has gathered may serve the next."""
        if self._interruptions not in (None, self.session.interruptions):
            self.graph.is_interrupted = True
        self.engine.weights.set_aside(v for v in self.values.values() if isinstance(v, Gather))

    def _run_to(self, end: int) -> Any:
        value = None
        while self._next < end:
            kind, node = self.graph.nodes[self._next]
            self._next += 1
            self.values[node] = value = kind.run(node, self)
        return value
