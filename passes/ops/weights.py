"""The nodes that gather unsharded weights, and that let go of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from shardpass.passes.estimates import traffic
from shardpass.passes.estimates.memory import Ledger
from shardpass.passes.estimates.timeline import ALL_GATHER, Clock
from shardpass.passes.ir.plan import PackedWeight, Plan, Unit
from shardpass.runtime.consensus.agreement import GATHER, Request
from shardpass.runtime.executor import Executor
from shardpass.runtime.weights import Role

from .base import Collective, OnCollective, start_of, unit_of, users


class Gather(Collective):
    """Start to gather these weights of a unit or a bucket, unless they are at hand and current.

    They travel as `cast_to`, or else as they are stored, and arrive in the dtype of compute.
    `from_host` and `packed_by` show what the way in which they are stored implies.
    """

    keywords = {"cast_to": torch.dtype, "from_host": bool, "packed_by": str}  # noqa: RUF012

    @staticmethod
    def defaults(unit: Unit, names: Sequence[str]) -> dict[str, Any]:
        """A cast, or a copy from the host, is the same copy that fills the collective's buffer."""
        weights = [weight for weight in unit.weights if weight.name in names]
        casts = (unit.dtype_of(w) for w in weights if unit.dtype_of(w) != w.dtype)
        packers = sorted({w.subclass for w in weights if isinstance(w, PackedWeight)})
        return {
            "from_host": unit.options.offload,
            "cast_to": next(casts, None),
            "packed_by": ", ".join(packers),
        }

    def problems(self, node: fx.Node, plan: Plan) -> Iterator[str]:
        if found := list(super().problems(node, plan)):
            yield from found
            return
        defaults = self.defaults(self.unit(node), self.weights(node))
        if not defaults["packed_by"]:  # a tensor subclass chooses its own form on the wire
            del defaults["cast_to"]
        for key, value in defaults.items():
            if (node.kwargs.get(key) or None) != (value or None):
                yield f"{node} cannot change {key}, which follows from how its weights are stored"

    def requests(self, node: fx.Node, executor: Executor) -> Sequence[Request]:
        request = self.request(node, executor, GATHER, node.kwargs.get("cast_to"))
        taken = executor.values.setdefault(node.graph.output_node(), set())
        if cached := executor.engine.weights.find(request.names, request.dtype, but=taken):
            taken.add(cached)
            return ()
        return (request,)

    def run(self, node: fx.Node, executor: Executor) -> Any:
        request = self.request(node, executor, GATHER, node.kwargs.get("cast_to"))
        weights = executor.engine.weights
        if cached := weights.find(request.names, request.dtype):
            weights.assign(cached, Role.IN_USE)
            return cached
        return executor.engine.gather(executor.session.agree(request))

    def finish(self, node: fx.Node, executor: Executor) -> Any:
        executor.engine.weights.wait(gather := executor.values[node])
        return gather.unsharded


class AllGather(Gather):
    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        sent = self._traffic(node, ledger.plan)
        ledger.borrow(_owner(node), sent.buffers)
        ledger.borrow((node, "wire"), sent.wire)
        ledger.notes[node] = sent.late

    def finish_memory(self, node: fx.Node, ledger: Ledger) -> None:
        ledger.borrow(_owner(node), [ledger.notes.pop(node)])
        ledger.give_back((node, "wire"))

    def time(self, node: fx.Node, clock: Clock) -> None:
        sent, unit = self._traffic(node, clock.plan), unit_of(node)
        if sent.scales:
            clock.wait(clock.transfer(ALL_GATHER, unit, sent.scales))
        clock.notes[node] = clock.transfer(ALL_GATHER, unit, sent.received, sent.chunk)

    def _traffic(self, node: fx.Node, plan: Plan) -> traffic.Traffic:
        cast_to: Any = node.kwargs.get("cast_to")
        return traffic.of_gather(self.unit(node), self.weights(node), plan.world_size, cast_to)


class Free(OnCollective):
    """Give a gather's buffer back.

    With `unless_accumulating`, a backward under `no_sync` leaves the weights for the next forward.
    With `unless_read_next`, they stay until the next piece of the call shows that it needs others.
    """

    takes = Gather
    keywords = {"unless_accumulating": bool, "unless_read_next": bool}  # noqa: RUF012

    def run(self, node: fx.Node, executor: Executor) -> None:
        gather, engine = executor.values.pop(start_of(node)), executor.engine
        if node.kwargs.get("unless_accumulating") and engine.is_carrying:
            engine.weights.assign(gather, Role.CARRIED)
        elif node.kwargs.get("unless_read_next"):
            engine.weights.assign(gather, Role.RECENT)
        else:
            engine.weights.release(gather)

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        # Carried weights matter to the pool only where a reduce needs a buffer beside them.
        is_carried = node.kwargs.get("unless_accumulating") and ledger.conditions.has_gradients
        if not is_carried or ledger.unsharded_sums:
            ledger.give_back(_owner(start_of(node)))


class Keep(OnCollective):
    """Like `free` for this graph, but the weights stay gathered for backward."""

    takes = Gather

    def run(self, node: fx.Node, executor: Executor) -> None:
        executor.engine.weights.assign(executor.values.pop(start_of(node)), Role.KEPT)


def _owner(gather: fx.Node) -> Any:
    """Backward frees a kept unit under another node than the one that gathered it."""
    return unit_of(gather) if gather.target is reclaim or users(gather, keep) else gather


all_gather = AllGather("all_gather")
#: A gather that expects to find what forward has kept, and so takes no time and no buffer.
reclaim = Gather("reclaim")
free, keep = Free("free"), Keep("keep")
