"""What a kind of node is, and the questions that passes ask of any node.

A step graph's edges carry weights and their gradients. Activations pass from one compute node to
the next, whose order is the model's own.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import fx
from torch.fx.node import has_side_effect

from shardpass.errors import ShardpassError, unit_label
from shardpass.passes.estimates.memory import Ledger
from shardpass.passes.estimates.timeline import Clock
from shardpass.passes.ir.plan import Plan, Unit
from shardpass.passes.ir.recording import Stop
from shardpass.runtime.consensus.agreement import Request
from shardpass.runtime.executor import Executor, Instruction


class NodeKind(Instruction):
    """All that there is to say of one kind of node. An instance is the target of such nodes.

    Beside `run` and `requests`, a subclass overrides what applies to it.
    """

    #: The keywords that it obeys, with their types. The verifier refuses all others.
    keywords: dict[str, type] = {}  # noqa: RUF012

    def __init__(self, name: str) -> None:
        self.__name__ = name
        has_side_effect(self)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardpassError(f"{self.__name__} is a node of a step graph. Only a step can run it.")

    def __repr__(self) -> str:
        return self.__name__

    def weights(self, node: fx.Node) -> tuple[str, ...]:
        """The names of the parameters that it moves or reads."""
        return ()

    def problems(self, node: fx.Node, plan: Plan) -> Iterator[str]:
        """What is wrong with its arguments."""
        yield from ()

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        """Enter what it allocates and frees."""

    def time(self, node: fx.Node, clock: Clock) -> None:
        """Move the clock on by what it takes."""

    def text(self, node: fx.Node) -> str:
        """Its line in the dump."""
        subject = unit_label(str(node.args[0])) if node.args else ""
        return self.line(subject, self.notes(node))

    def line(self, subject: str, notes: Sequence[str]) -> str:
        text = f"{self.__name__:<14} {subject}"
        return f"{text}  [{', '.join(notes)}]" if notes else text

    def notes(self, node: fx.Node) -> list[str]:
        words = {key.replace("_", " "): value for key, value in node.kwargs.items() if value}
        return [
            key if value is True else f"{key} {str(value).removeprefix('torch.')}"
            for key, value in words.items()
        ]


class OnWeights(NodeKind):
    """A node whose first arguments are a unit or a bucket, and the names of weights of that."""

    def weights(self, node: fx.Node) -> tuple[str, ...]:
        names: Any = node.args[1]
        return tuple(names)

    def problems(self, node: fx.Node, plan: Plan) -> Iterator[str]:
        unit = plan.by_name.get(str(node.args[0])) if len(node.args) > 1 else None
        if unit is None or not set(self.weights(node)) <= set(unit.params):
            yield f"{node} does not name a unit of the plan and weights of that unit"

    def notes(self, node: fx.Node) -> list[str]:
        count = len(self.weights(node))
        return ["1 weight" if count == 1 else f"{count} weights", *super().notes(node)]

    def unit(self, node: fx.Node) -> Unit:
        return notes_of(node.graph).plan.by_name[str(node.args[0])]

    def request(self, node: fx.Node, executor: Executor, kind: str, wire: Any = None) -> Request:
        """The same in every step, so it is made once."""
        if "request" not in node.meta:
            unit, names = self.unit(node).agreed_as, self.weights(node)
            node.meta["request"] = executor.engine.request(kind, unit, names, wire)
        return node.meta["request"]


class Collective(OnWeights):
    """A node that starts something which a `wait` finishes. These methods run at that `wait`."""

    def finish(self, node: fx.Node, executor: Executor) -> Any:
        """Returns the value of the `wait`."""
        return None

    def finish_memory(self, node: fx.Node, ledger: Ledger) -> None:
        """Enter what its end allocates and frees."""


class OnCollective(NodeKind):
    """A node whose argument is the node that started a collective."""

    #: The class of the kinds that it takes.
    takes: type[Collective] = Collective

    def weights(self, node: fx.Node) -> tuple[str, ...]:
        start: Any = node.args[0]
        return start.target.weights(start)

    def problems(self, node: fx.Node, plan: Plan) -> Iterator[str]:
        if not node.args or not isinstance(getattr(node.args[0], "target", None), self.takes):
            yield f"{node} does not take the node that started its collective"

    def text(self, node: fx.Node) -> str:
        return self.line(unit_label(unit_of(node)), self.notes(node))


class Wait(OnCollective):
    """Finish a collective. A gather's value is its unsharded weights, in a dict by name."""

    def run(self, node: fx.Node, executor: Executor) -> Any:
        start: Any = node.args[0]
        return start.target.finish(start, executor)

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        start: Any = node.args[0]
        start.target.finish_memory(start, ledger)

    def time(self, node: fx.Node, clock: Clock) -> None:
        clock.wait(clock.notes.get(start_of(node)))

    def notes(self, node: fx.Node) -> list[str]:
        return [str(start_of(node).target)]


wait = Wait("wait")


@dataclass
class GraphNotes:
    plan: Plan
    #: The compute nodes, in the model's order.
    order: list[fx.Node]


def notes_of(graph: fx.Graph) -> GraphNotes:
    return graph.output_node().meta["notes"]


def stop_of(node: fx.Node) -> Stop:
    return node.meta["stop"]


def is_compute(node: fx.Node) -> bool:
    return "stop" in node.meta


def find(graph: fx.Graph, *targets: NodeKind) -> list[fx.Node]:
    """The nodes of these kinds, in the order in which they run."""
    return [node for node in graph.nodes if node.target in targets]


def compute_nodes(graph: fx.Graph) -> list[fx.Node]:
    return list(filter(is_compute, graph.nodes))


def users(node: fx.Node, *targets: NodeKind) -> list[fx.Node]:
    return [user for user in node.users if user.target in targets]


def start_of(node: fx.Node) -> fx.Node:
    """The node that started the collective that a node belongs to."""
    start: Any = node.args[0] if isinstance(node.target, OnCollective) else node
    return start


def unit_of(node: fx.Node) -> str:
    """The unit or bucket of a collective."""
    return str(start_of(node).args[0])


def insert(graph: fx.Graph, target: NodeKind, unit: str, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node at the graph's insertion point, named after its unit, with the keywords set."""
    given = {key: value for key, value in kwargs.items() if value}
    return graph.create_node("call_function", target, args, given, node_name(str(target), unit))


def node_name(action: str, unit: str) -> str:
    return f"{action}_{re.sub(r'[^0-9a-zA-Z]+', '_', unit) or 'root'}"
