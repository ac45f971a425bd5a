"""The nodes that fetch those rows of a table that a call names, and send their gradients back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from shardpass.errors import unit_label
from shardpass.passes.estimates import timeline, traffic
from shardpass.passes.estimates.footprint import sizes_of
from shardpass.passes.estimates.memory import Ledger
from shardpass.passes.estimates.timeline import Clock
from shardpass.passes.ir.sizes import example
from shardpass.runtime.consensus.agreement import FETCH_ROWS, GATHER, SEND_ROWS, Request
from shardpass.runtime.executor import Executor

from .base import notes_of, stop_of
from .compute import ComputeKind, Frame, Tensors, run_exchange


class _OnRows(ComputeKind):
    """Its arguments are a unit, and the name of that unit's table."""

    kind = ""

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        name = str(node.args[1])
        unit = notes_of(node.graph).plan.home[name]
        return (executor.engine.request(self.kind, unit.agreed_as, [name], unit.sum_in),)

    def run(self, node: fx.Node, executor: Executor) -> Tensors:
        frame, (request,) = cast(Frame, executor.payload), self.requests(node, executor)

        @torch.no_grad()
        def exchange(_: fx.Node, args: Any) -> Sequence[Tensor]:
            return self.exchange(request, executor, *args)

        return frame.run_next({}, partial(run_exchange, exchange))

    def exchange(self, request: Request, executor: Executor, *args: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def text(self, node: fx.Node) -> str:
        return self.line(unit_label(str(node.args[0])), ["only the rows that the call names"])

    @staticmethod
    def message(node: fx.Node, model: Ledger | Clock) -> int:
        """The bytes that a rank sends to each other one."""
        stop = stop_of(node)
        assert stop.call and stop.program and stop.region and stop.region.exchange
        indices = example(stop.region.exchange.args[0])
        count = sizes_of(stop.program, model.sizes_of(stop.call)).numel(indices)
        return count * stop.region.exchange.meta["bytes"]


class FetchRows(_OnRows):
    """Look up an embedding's rows on the ranks that own them."""

    kind = FETCH_ROWS

    def exchange(self, request: Request, executor: Executor, *args: Any) -> Sequence[Tensor]:
        (indices,), engine = args, executor.engine
        shard = engine.shards[request.names[0]]
        # An index that is out of range gets PyTorch's own error.
        torch.embedding(indices.new_zeros(1, 1).expand(shard.shape[0], 1), indices)
        request = executor.session.agree(request)
        if not executor.session.is_alone:
            rows = engine.fetch_rows(request, indices.reshape(-1))
            return [rows.view(*indices.shape, shard.shape[1])]
        gather = engine.gather(request._replace(kind=GATHER, wire=str(shard.dtype)))
        engine.weights.wait(gather)
        rows = torch.embedding(gather.unsharded[shard.name], indices)
        engine.weights.release(gather)
        return [rows]

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        super().memory(node, ledger)
        chunk = self.message(node, ledger)
        ranks, device_type = ledger.plan.world_size, ledger.conditions.device_type
        ledger.borrow(node, [traffic.scratch_bytes(chunk, ranks, device_type)])
        ledger.give_back(node)

    def time(self, node: fx.Node, clock: Clock) -> None:
        chunk = self.message(node, clock)
        clock.spend(timeline.WAIT, str(node.args[0]), clock.hardware.link_latency)  # the indices
        received = (clock.plan.world_size - 1) * chunk
        clock.wait(clock.transfer(timeline.ALL_GATHER, str(node.args[0]), received))


class SendRows(_OnRows):
    """Average the gradients of those rows into the shards. They reach `.grad` as backward ends."""

    kind = SEND_ROWS

    def exchange(self, request: Request, executor: Executor, *args: Any) -> Sequence[Tensor]:
        indices, grads, padding_idx = args
        indices = indices.masked_fill(indices == padding_idx, -1).reshape(-1)
        request = executor.session.agree(request)
        executor.engine.send_rows(request, indices, grads.flatten().view(-1, grads.shape[-1]))
        return []

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        name = str(node.args[1])
        ledger.add_gradients([name])
        super().memory(node, ledger)
        # The sum, beside an earlier `.grad`, a wider dtype or the average across replicas.
        total = traffic.summed_bytes(name, ledger.plan) // ledger.plan.world_size
        is_apart = ledger.conditions.may_have_gradients
        is_cast = ledger.plan.home[name].sum_in is not None
        rows = ledger.plan.world_size * self.message(node, ledger)
        ledger.observe(
            gradients=total * (is_apart or is_cast or ledger.plan.replicas > 1), activations=rows
        )

    def time(self, node: fx.Node, clock: Clock) -> None:
        chunk = self.message(node, clock)
        received = (clock.plan.world_size - 1) * chunk
        clock.wait(clock.transfer(timeline.REDUCE_SCATTER, str(node.args[0]), received))


fetch_rows, send_rows = FetchRows("fetch_rows"), SendRows("send_rows")
