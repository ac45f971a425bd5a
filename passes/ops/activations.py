"""The nodes that move what a graph has saved to the host, and back."""

from __future__ import annotations

from torch import fx

from shardpass.passes.estimates.footprint import footprint_of
from shardpass.passes.estimates.memory import Ledger
from shardpass.passes.estimates.timeline import WAIT, Clock
from shardpass.runtime.executor import Executor

from .base import NodeKind, unit_of


class _Copy(NodeKind):
    """`meta["of"]` has the `Stop` of the graph whose activations move, if a built-in pass knew."""

    def notes(self, node: fx.Node) -> list[str]:
        return ["activations"]

    def memory(self, node: fx.Node, ledger: Ledger) -> None:
        if (leaving := ledger.notes.pop(to_host, None)) is not None:
            ledger.on_host[leaving] = ledger.movable.get(leaving, 0)
        if stop := node.meta.get("of"):
            ledger.on_host.pop(stop.call.site, None)
            if self is to_host:
                ledger.notes[to_host] = stop.call.site


class ToHost(_Copy):
    """Start to copy what a module's graph has saved. The copy before it frees its device memory."""

    def run(self, node: fx.Node, executor: Executor) -> None:
        executor.engine.activations.send()

    def time(self, node: fx.Node, clock: Clock) -> None:
        if stop := node.meta.get("of"):
            saved = footprint_of(stop.program, clock.sizes_of(stop.call)).saved
            inputs = clock.recording.outside.private_inputs.get(2 * stop.piece + 1, 0)
            seconds = (saved + inputs) / clock.hardware.host_bytes_per_second
            clock.spend(WAIT, unit_of(node), clock.notes.get("host", 0.0) - clock.now)
            clock.notes.update({(self, stop.call.site): seconds, "host": clock.now + seconds})


class FromHost(_Copy):
    """Start to copy that back. The module's backward waits for it."""

    def run(self, node: fx.Node, executor: Executor) -> None:
        executor.engine.activations.fetch(unit_of(node))

    def time(self, node: fx.Node, clock: Clock) -> None:
        if stop := node.meta.get("of"):
            start = max(clock.notes.get("host", 0.0), clock.now)
            end = start + clock.notes.get((to_host, stop.call.site), 0.0)
            clock.notes.update({stop.call.site: end, "host": end})


to_host, from_host = ToHost("to_host"), FromHost("from_host")
