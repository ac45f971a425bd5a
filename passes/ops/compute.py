"""The nodes that the model's own code announces: regions, eager code, and exchanges of tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from shardpass.errors import ShardpassError, unit_label
from shardpass.passes.estimates.memory import Ledger
from shardpass.passes.estimates.timeline import ALL_TO_ALL, WAIT, Clock
from shardpass.passes.ir.experts import Rounds, count_tokens
from shardpass.passes.ir.listing import op_name, summary_of
from shardpass.passes.ir.positions import trade
from shardpass.passes.ir.recording import GraphCall
from shardpass.passes.ir.region import CutGraph, Region
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.runtime import positions
from shardpass.runtime.consensus.agreement import VOTE, Request
from shardpass.runtime.executor import Executor
from shardpass.runtime.tokens import Tokens

from .base import NodeKind, stop_of

Tensors = dict[str, Tensor]
#: Runs a region on its inputs, and empties their list.
RegionRunner = Callable[[Region, list[Any]], Sequence[Any]]


class Frame:
    """The values of one run of a captured graph, on their way from region to region."""

    def __init__(
        self, call: GraphCall, cut: CutGraph, values: dict[fx.Node, Any], run: RegionRunner
    ) -> None:
        """This empties `values`, so that each dies when it can."""
        self._call, self._cut, self._values, self._run = call, cut, values, run
        self._regions = iter(cut.regions)
        self._shared: dict[int, Tensor] = {}

    def run_next(self, weights: Tensors, run: RegionRunner | None = None) -> Tensors:
        """Run the next region. Returns the unsharded gradients that it has completed."""
        region, values, names = next(self._regions), self._values, self._call.site.names
        arguments = [
            weights[names[node.meta["input"]]] if "weight" in node.meta else values[node]
            for node in region.inputs
        ]
        for node in region.dead.difference(region.gradients.values()):
            values.pop(node, None)
        values.update(zip(region.outputs, (run or self._run)(region, arguments), strict=True))
        gradients = {}
        for at, node in region.gradients.items():
            if names[at] in self._call.shared:
                self._shared[at] = values[node]
            else:
                gradients[names[at]] = values[node]
        for node in region.dead.intersection(values):
            del values[node]
        return gradients

    def outputs(self) -> list[Any]:
        """With the gradients that autograd is to sum before their reduce."""
        outputs: list[Any] = list(fx.map_arg(self._cut.outputs, self._values.__getitem__))
        self._values.clear()
        for at, gradient in self._shared.items():
            outputs[at] = gradient
        self._shared.clear()
        return outputs


class ComputeKind(NodeKind):
    def weights(self, node: fx.Node) -> tuple[str, ...]:
        return stop_of(node).compute.reads

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        ledger.compute(node, stop_of(node))

    def text(self, node: fx.Node) -> str:
        return f"    {op_name(node):<10} {self.work(node, unit_label(stop_of(node).unit))}"

    def work(self, node: fx.Node, unit: str) -> str:
        return unit

    @staticmethod
    def gathered(node: fx.Node, executor: Executor) -> Tensors:
        """The weights that its arguments, which are waits for gathers, have for it."""
        given = [executor.values[source] for source in node.all_input_nodes]
        return given[0] if len(given) == 1 else {k: v for each in given for k, v in each.items()}


class RunRegion(ComputeKind):
    """A `call_module` node: a part of a captured graph. Its value is the gradients that it made."""

    def run(self, node: fx.Node, executor: Executor) -> Tensors:
        frame: Frame = executor.payload
        return frame.run_next(self.gathered(node, executor))

    def time(self, node: fx.Node, clock: Clock) -> None:
        stop = stop_of(node)
        assert stop.call is not None
        # Its activations may be on their way back from the host.
        clock.spend(WAIT, stop.call.site.module, clock.notes.pop(stop.call.site, 0.0) - clock.now)
        clock.run_region(stop)

    def work(self, node: fx.Node, unit: str) -> str:
        return f"{unit}: {summary_of(cast(Region, stop_of(node).region))}"


class Eager(ComputeKind):
    """Code that no graph holds. Python runs it, on the weights that are this node's value."""

    def run(self, node: fx.Node, executor: Executor) -> Tensors:
        return self.gathered(node, executor)

    def work(self, node: fx.Node, unit: str) -> str:
        return f"{unit}: {node.args[0]}" if self.weights(node) else str(node.args[0])


class SumGradients(ComputeKind):
    """Autograd adds up a unit's gradients from eager code and from several graphs."""

    def run(self, node: fx.Node, executor: Executor) -> Tensors:
        return executor.payload


class Vote(ComputeKind):
    """Ask whether all ranks run the graph that follows. If not, its experts are gathered."""

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        stop = stop_of(node)
        assert stop.call is not None
        request = executor.engine.request(VOTE, stop.compute.experts, stop.call.weights)
        return (request._replace(names=()),)

    def run(self, node: fx.Node, executor: Executor) -> Any:
        (request,) = self.requests(node, executor)
        objection, claim = partial(executor.session.objection, request), executor.payload
        return claim(objection) if callable(claim) else objection(claim) is None

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        """It is a message on the host."""

    def text(self, node: fx.Node) -> str:
        call = stop_of(node).call
        aim = "share positions" if call and call.site.captured.ranks > 1 else "send tokens"
        return self.line(unit_label(str(node.args[0])), [f"to {aim}"])


class AllToAll(RunRegion):
    """Exchange counts, tokens or their gradients among the ranks that divide a layer's experts."""

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        return vote.requests(node, executor)

    def run(self, node: fx.Node, executor: Executor) -> Tensors:
        frame: Frame = executor.payload
        (request,) = self.requests(node, executor)
        exchange = partial(self._exchange, request, executor)
        return frame.run_next(self.gathered(node, executor), partial(run_exchange, exchange))

    @torch.no_grad()
    def _exchange(self, request: Request, executor: Executor, node: fx.Node, args: Any) -> Any:
        """All ranks have voted for the graph that this is in, so only an error keeps one away."""
        group, name = executor.session.group, op_name(node)
        if node.target is trade:
            with executor.engine.waits.at("all_to_all", request.unit):
                return positions.trade_in_step(executor.session, request, *args)
        with executor.engine.waits.at("all_to_all", request.unit):
            if (note := executor.session.objection(request, name)) is not None:
                left = f"another rank left it before the all-to-all of {request.unit!r}."
                raise ShardpassError(f"This {group.phase} is void, since {note or left}")
            with group.awaiting(request) as timeout:
                tokens = Tokens(group.link, timeout)
                if "rounds" in node.meta:
                    return _combine_in_rounds(tokens, node.meta["rounds"], *args)
                return getattr(tokens, name)(*args)

    def time(self, node: fx.Node, clock: Clock) -> None:
        """If the router spreads the tokens evenly."""
        super().time(node, clock)
        stop = stop_of(node)
        assert stop.call and stop.program and stop.region and stop.region.exchange
        exchange = stop.region.exchange
        sizes = Sizes(stop.program.graphs.forward, dict(clock.sizes_of(stop.call)))
        results = tensors_of(exchange)[: 1 if exchange.target is count_tokens else None]
        if "rounds" in exchange.meta:
            del results[exchange.meta["rounds"].rows :]
        parts = exchange.meta["parts"]
        received = sum(map(sizes.allocated, results)) * (parts - 1) // parts
        clock.wait(clock.transfer(ALL_TO_ALL, stop.unit, received))

    def text(self, node: fx.Node) -> str:
        exchange = cast(Region, stop_of(node).region).exchange
        more = ["and any later rounds"] if exchange and "rounds" in exchange.meta else []
        return self.line(unit_label(str(node.args[0])), [str(node.args[1]), *more])


def _combine_in_rounds(
    tokens: Tokens, rounds: Rounds, route: Tensor, order: Tensor, count: int, *values: Any
) -> list[Tensor]:
    """The sums are added to in place. Nothing else reads them as they were."""
    rows, sums, sent, constants = rounds.split(values)
    results = tokens.combine(route, order, count, *rows)

    def experts(*arrived: Tensor) -> Sequence[Tensor]:
        return rounds.body.forward(*arrived, *constants)

    tokens.later_rounds(route, experts, rounds.offsets_dtype, sent, results, sums)
    return [*results, *sums]


def run_exchange(
    exchange: Callable[[fx.Node, Any], Sequence[Any]], region: Region, arguments: list[Any]
) -> list[Any]:
    """Such a region has only the exchange, and the nodes that pick its results."""
    assert region.exchange is not None
    given = dict(zip(region.inputs, arguments, strict=True))
    arguments.clear()
    results = exchange(region.exchange, fx.map_arg(region.exchange.args, given.__getitem__))
    return [results[cast(int, picked.args[1])] for picked in region.outputs]


def unreduced_gradients(executor: Executor) -> list[Tensors]:
    """What the compute so far has made, and no reduce has taken yet."""
    made = (value for node, value in executor.values.items() if _makes_gradients(node))
    return [gradients for gradients in made if gradients]


def _makes_gradients(node: fx.Node) -> bool:
    return "stop" in node.meta and bool(stop_of(node).compute.gradients)


region = RunRegion("region")
eager, sum_gradients = Eager("eager"), SumGradients("sum_gradients")
vote, all_to_all = Vote("vote"), AllToAll("all_to_all")
