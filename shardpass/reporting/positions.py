"""In words: what the ranks of a group share under `context_parallel`, and what they cannot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from shardpass.errors import unit_label
from shardpass.passes.estimates.memory import format_bytes
from shardpass.passes.ir.positions import trade
from shardpass.passes.ir.recording import GraphCall, Recording
from shardpass.passes.ir.sizes import Sizes, tensors_of
from shardpass.passes.pipeline import bind
from shardpass.passes.step import Step


def sharing_in(step: Step, recording: Recording, ranks: int) -> Iterator[str]:
    calls = [piece for piece in recording.pieces if isinstance(piece, GraphCall)]
    shared = sum(call.site.captured.ranks > 1 for call in calls)
    yield f"{ranks} ranks share the positions in {shared} of {len(calls)} graphs:"
    for reason, call in {call.site.captured.unshared: call for call in calls}.items():
        if reason:
            yield f"  {unit_label(call.site.module)} runs whole on each rank, after {reason}"
    if recording.eager_reads:
        yield "  eager code runs whole on each rank"
    nbytes, places = Counter[str](), dict[str, dict[str, None]]()
    for call in calls:
        graphs = bind(call, step.plan).program.graphs
        sizes = Sizes(graphs.forward, dict(call.sizes))
        for graph in graphs:
            for node in graph.find_nodes(op="call_function", target=trade):
                if cause := node.meta["cause"]:
                    nbytes[cause] += sum(map(sizes.allocated, tensors_of(node)))
                    module = f"{call.site.module}.{node.meta.get('module', '')}".strip(".")
                    places.setdefault(cause, {})[unit_label(module)] = None
    for cause, size in nbytes.most_common():
        first, *others = places[cause]
        where = f"{first} and {len(others)} more" if others else first
        yield f"  {cause} in {where} needs all positions: gathers {format_bytes(size)} a step"
