"""A captured graph, bound to the weights of one call and rewritten by the passes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import fx

from shardpass.passes.estimates.memory import Run
from shardpass.passes.ir.partition import Halves, copy_of
from shardpass.passes.ir.plan import Context, Plan
from shardpass.passes.ir.sizes import Sizes
from shardpass.passes.pipeline import (
    Observer,
    bind,
    choose_kept,
    draft_passes,
    names_read,
    run_passes,
)
from shardpass.passes.transforms.prune import prune_backward
from shardpass.passes.transforms.recompute import RandomState, recompute
from shardpass.passes.verify import verify_pair
from shardpass.runtime.graph_run import Collective, schedule_of

from . import compat
from .inductor import Stretches
from .trace import Trace

DUMP_VARIABLE = "SHARDPASS_DUMP"
_dump_numbers = itertools.count()
# The operators are registered with the tracer, for activation checkpointing.
_RANDOM_STATE = RandomState(
    torch.ops.shardpass.rng_state.default,
    torch.ops.shardpass.swap_rng_state.default,
    torch.get_rng_state().nbytes,
)


@dataclass(frozen=True)
class Scheduled:
    """A graph that is ready to run."""

    module: fx.GraphModule
    schedule: list[Collective]
    #: What to pass after the runtime: ("input" | "saved" | "tangent", position, is it read).
    arguments: list[tuple[str, int, bool]]
    #: The graph before a backend took over its compute. With "eager", the module's own.
    operators: fx.Graph


class Program:
    def __init__(
        self, trace: Trace, names: Mapping[int, str], plan: Plan, stretches: Stretches | None = None
    ) -> None:
        """`names` has the weights among the trace's inputs, by position.

        With `stretches`, the compute between communication nodes is compiled.
        """
        self.trace, self.names, self.plan = trace, names, plan
        self._stretches = stretches
        self._halves, forward, self.kept = _prepare(trace, names, plan)
        self.forward = self._schedule(forward, is_backward=False)
        self._backwards: dict[tuple[frozenset[int], frozenset[int]], Scheduled] = {}

    def backward(self, absent: frozenset[int], unwanted: frozenset[int]) -> Scheduled:
        """Backward for a loss that leaves out the `absent` results, minus `unwanted` inputs."""
        if (absent, unwanted) not in self._backwards:
            assert self._halves.backward is not None
            graph = bind(self._halves.backward, self.names, is_backward=True)
            prune_backward(graph, absent, unwanted)
            scheduled = self._schedule(graph, is_backward=True)
            verify_pair(self.forward.operators, scheduled.operators)
            self._backwards[absent, unwanted] = scheduled
        return self._backwards[absent, unwanted]

    def likely_backward(self) -> Scheduled | None:
        """The backward to expect, before any has run."""
        if self._halves.backward is None:
            return None
        return self.backward(_likely_absent(self.trace), frozenset())

    def run(self, sizes: Sizes, backward: Scheduled | None = None) -> Run:
        """This program as the memory model takes it."""
        backward = backward or self.likely_backward()
        operators = backward.operators if backward else None
        return Run(self.forward.operators, operators, self.trace.result_count, sizes)

    def _schedule(self, graph: fx.Graph, is_backward: bool) -> Scheduled:
        kind = "backward" if is_backward else "forward"
        observe = _dump_observer(kind)
        run_passes(graph, Context(self.plan, is_backward, self.kept), observe)
        arguments = [
            (key, node.meta[key], bool(node.users))
            for node in graph.find_nodes(op="placeholder")[1:]
            for key in [next(k for k in ("saved", "tangent", "input") if k in node.meta)]
        ]
        outer = graph
        if self._stretches:
            outer = copy_of(graph)
            self._stretches.outline(outer, self.trace.root)
            if observe:
                observe("outline_stretches", outer)
        module = compat.boxed_module(self.trace.root, outer, kind.capitalize())
        return Scheduled(module, schedule_of(graph, self.plan), arguments, graph)


def draft(trace: Trace, names: Mapping[int, str], plan: Plan, sizes: Sizes) -> Run:
    """The graphs that a `Program` would have under a plan, without the work to make them run."""
    halves, forward, kept = _prepare(trace, names, plan)
    draft_passes(forward, Context(plan, False, kept))
    backward = None
    if halves.backward is not None:
        backward = bind(halves.backward, names, is_backward=True)
        prune_backward(backward, _likely_absent(trace), ())
        draft_passes(backward, Context(plan, True, kept))
    return Run(forward, backward, trace.result_count, sizes)


def _prepare(
    trace: Trace, names: Mapping[int, str], plan: Plan
) -> tuple[Halves, fx.Graph, frozenset[str]]:
    """What concerns both graphs: the halves after `recompute`, bound forward, and kept units."""
    halves = recompute(trace.halves, names, plan, _RANDOM_STATE)
    kept = choose_kept(names_read(halves.forward, names), names_read(halves.backward, names), plan)
    return halves, bind(halves.forward, names), kept


def _likely_absent(trace: Trace) -> frozenset[int]:
    """Scalar results are losses. Where there is one, the others are expected to get no gradient."""
    results = trace.halves.results
    ranks = {position: results[position].meta["val"].ndim for position in trace.upstream}
    return frozenset(p for p, ndim in ranks.items() if ndim and 0 in ranks.values())


def _dump_observer(kind: str) -> Observer | None:
    if not (root := os.environ.get(DUMP_VARIABLE)):
        return None
    folder = Path(root, f"rank{dist.get_rank()}", f"{next(_dump_numbers):03}_{kind}")
    folder.mkdir(parents=True, exist_ok=True)
    steps = itertools.count()

    def write(name: str, graph: fx.Graph) -> None:
        code = graph.python_code("self").src
        (folder / f"{next(steps)}_{name}.py").write_text(code, encoding="utf-8")

    return write
