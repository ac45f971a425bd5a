"""The nodes that average gradients over the ranks, and that hand them to the parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from shardpass.passes.estimates import timeline, traffic
from shardpass.passes.estimates.memory import Ledger
from shardpass.passes.estimates.timeline import Clock, Span
from shardpass.passes.ir.plan import Plan
from shardpass.runtime.collectives import gather_reduce
from shardpass.runtime.consensus.agreement import ALL_REDUCE, REDUCE, VOTE, Request
from shardpass.runtime.executor import Executor
from shardpass.runtime.gradients import Mode

from .base import Collective, OnWeights, unit_of
from .compute import sum_gradients

#: The note on a reduce after which this rank would like to run hooks. It stays if all ranks would.
_HOOKS = "hooks"


class ReduceScatter(Collective):
    """Start to average the unsharded gradients that its sources made into each rank's shards.

    They are summed as `sum_in`, or else in the dtype of compute. With `unless_accumulating`, a
    backward under `no_sync` only adds them up. `to_host` shows that the shards are offloaded.
    """

    keywords = {"sum_in": torch.dtype, "to_host": bool, "unless_accumulating": bool}  # noqa: RUF012

    def problems(self, node: fx.Node, plan: Plan) -> Iterator[str]:
        if found := list(super().problems(node, plan)):
            yield from found
        elif bool(node.kwargs.get("to_host")) != self.unit(node).options.offload:
            yield f"{node} cannot change to_host, which follows from how its weights are stored"

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        return () if self._adds_up(node, executor) else (self._request(node, executor),)

    def run(self, node: fx.Node, executor: Executor) -> None:
        request, gradients = self._request(node, executor), executor.engine.gradients
        sources = [executor.values[source] for source in node.all_input_nodes]
        grads = {name: made.pop(name) for name in request.names for made in sources if name in made}
        if self._adds_up(node, executor):
            gradients.add_unsharded(request, grads)
            return
        agreed = executor.session.agree(request)
        executor.engine.reduce(agreed, grads)
        if agreed.note == _HOOKS:
            gradients.hooked_everywhere.update(request.names)

    def finish(self, node: fx.Node, executor: Executor) -> None:
        executor.engine.gradients.wait(gather_reduce.Reduce, self.weights(node))

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        made = {name: ledger.unreduced.pop(name, (0, True)) for name in self.weights(node)}
        strided = [name for name, (_, is_contiguous) in made.items() if not is_contiguous]
        sent = self._traffic(node, ledger.plan, strided, ledger.conditions.device_type)
        ledger.borrow(node, sent.buffers)
        ledger.now["gradients"] += sent.chunk
        if any(weight.parts > 1 for weight in self.unit(node).weights):
            ledger.observe()  # experts' gradients are copied straight into their sums
        in_place = sum(made[name][0] for name in sent.sent_in_place)
        self._release(node, ledger, sum(nbytes for nbytes, _ in made.values()) - in_place)
        ledger.notes[node] = sent, in_place

    def finish_memory(self, node: fx.Node, ledger: Ledger) -> None:
        sent, in_place = ledger.notes.pop(node)
        ledger.give_back(node)
        self._release(node, ledger, in_place)
        ledger.notes.setdefault(self.weights(node), []).append(sent.chunk)

    def time(self, node: fx.Node, clock: Clock) -> None:
        sent, kind = self._traffic(node, clock.plan), timeline.REDUCE_SCATTER
        clock.notes[node] = clock.transfer(kind, unit_of(node), sent.received, sent.chunk)
        clock.notes[self.weights(node)] = sent.chunk

    def _request(self, node: fx.Node, executor: Executor) -> Request:
        request = self.request(node, executor, REDUCE, node.kwargs.get("sum_in"))
        return request._replace(note=_HOOKS) if _may_run_hooks(request, executor) else request

    def _adds_up(self, node: fx.Node, executor: Executor) -> bool:
        is_held = executor.engine.gradients.mode is Mode.HOLD_UNSHARDED
        return is_held and bool(node.kwargs.get("unless_accumulating"))

    def _traffic(self, node: fx.Node, plan: Plan, *details: Any) -> traffic.Traffic:
        unit, sum_in = self.unit(node), node.kwargs.get("sum_in")
        assert sum_in is None or isinstance(sum_in, torch.dtype)
        return traffic.of_reduce(unit, self.weights(node), plan.world_size, sum_in, *details)

    def _release(self, node: fx.Node, ledger: Ledger, nbytes: int) -> None:
        """Autograd holds the gradients that it has summed until the next compute begins."""
        running = ledger.running
        if running is not None and running.target is sum_gradients and node in running.users:
            ledger.with_autograd += nbytes
        else:
            ledger.now["gradients"] -= nbytes


class AllReduce(Collective):
    """Start to average reduced shards across replicas, unless `no_sync` holds them back."""

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        is_held = executor.engine.gradients.is_holding
        return () if is_held else (self.request(node, executor, ALL_REDUCE),)

    def run(self, node: fx.Node, executor: Executor) -> None:
        engine, session = executor.engine, executor.session
        for request in self.requests(node, executor):
            # Another rank may have asked first, while this one was waiting for something else.
            if session.due or engine.gradients.awaits_all_reduce(engine.shards_in(request)):
                engine.all_reduce(session.agree(request))

    def finish(self, node: fx.Node, executor: Executor) -> None:
        executor.engine.gradients.wait(gather_reduce.AllReduce, self.weights(node))

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        chunk = ledger.notes[node] = ledger.notes[self.weights(node)][-1]
        ledger.now["gradients"] += chunk
        replicas, device_type = ledger.plan.replicas, ledger.conditions.device_type
        ledger.borrow(node, [traffic.scratch_bytes(chunk, replicas, device_type)])

    def finish_memory(self, node: fx.Node, ledger: Ledger) -> None:
        ledger.observe()
        ledger.give_back(node)
        ledger.now["gradients"] -= ledger.notes.pop(node)

    def time(self, node: fx.Node, clock: Clock) -> None:
        hardware, replicas = clock.hardware, clock.plan.replicas
        received = 2 * clock.notes[self.weights(node)] * (replicas - 1) // replicas
        rate = hardware.replica_bytes_per_second or hardware.link_bytes_per_second
        end = clock.now + (hardware.replica_latency or hardware.link_latency) + received / rate
        span = Span(timeline.ALL_REDUCE, clock.phase, unit_of(node), clock.now, end, received)
        clock.notes[node] = clock.add(span)


class AccumulateGrad(OnWeights):
    """Hand a unit's averaged gradient shards to its parameters. Their hooks run here.

    A hook may step an optimizer. So it runs only if all ranks are here with nothing more to add,
    and otherwise at the end of backward.
    """

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        request = self.request(node, executor, VOTE)
        return (request._replace(names=()),) if _may_run_hooks(request, executor) else ()

    def run(self, node: fx.Node, executor: Executor) -> None:
        engine, names = executor.engine, self.weights(node)
        gradients = engine.gradients
        if not gradients.fills_grad:
            return
        hooked = gradients.accumulate_unhooked(gradients.due(map(engine.shard_of, names)))
        if gradients.hooked_everywhere.isdisjoint(names):
            return
        gradients.hooked_everywhere.difference_update(names)
        complete = list(filter(gradients.is_complete, hooked))
        claim = " ".join(shard.name for shard in complete)
        (request,) = self.requests(node, executor)
        if executor.session.objection(request, claim) is None and complete:
            with executor.for_hooks(), engine.weights.writing({shard.name for shard in complete}):
                gradients.run_hooks_early(complete)

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        chunk = ledger.notes[self.weights(node)].pop(0)
        if ledger.conditions.device_type != "cpu" and self.unit(node).options.offload:
            # The copy to the host reads it until the next one starts.
            chunk, ledger.notes[self] = ledger.notes.get(self, 0), chunk
        ledger.now["gradients"] -= chunk
        if not ledger.unsharded_sums:
            ledger.add_gradients(self.weights(node))


def _may_run_hooks(request: Request, executor: Executor) -> bool:
    expected = executor.engine.gradients.expected
    return bool(expected) and not expected.keys().isdisjoint(request.names)


reduce_scatter = ReduceScatter("reduce_scatter")
all_reduce = AllReduce("all_reduce")
accumulate_grad = AccumulateGrad("accumulate_grad")
