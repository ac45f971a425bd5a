"""What Dynamo calls in place of one of its graphs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardpass.capture.compat import checkpoint_region
from shardpass.capture.compiler import Compiler, DynamoGraph, not_one_graph
from shardpass.capture.stand_in import Source, StandIn
from shardpass.passes.ir.recording import GraphCall, Site
from shardpass.passes.transforms.lookups import note_outgrown
from shardpass.runtime.shards import part_name

from .boundary import GraphRun
from .runner import Runner


class GraphRunner:
    """It serves any block whose guards pass, and runs the graph eagerly if the trace cannot."""

    def __init__(self, graph: DynamoGraph, compiler: Compiler) -> None:
        self._graph, self._compiler = graph, compiler
        self._sites: dict[tuple[str, ...], Site] = {}

    def __call__(self, *inputs: Any) -> Any:
        graph, trace = self._graph, self._graph.trace
        weights = [inputs[at] for at in graph.weight_shapes]
        sources: dict[int, Source] = {at: inputs[at].source for at in graph.weight_shapes}
        runner: Runner = weights[0].source.runner
        names = tuple([source.shard.name for source in sources.values()])

        def eagerly(obstacle: str) -> Any:
            if runner.settings.fullgraph:
                raise not_one_graph(obstacle)
            runner.note_eager(names, f"its graph runs eagerly, since {obstacle}")
            return graph.module.forward(*inputs)

        if (obstacle := self._obstacle(weights, sources, names)) or trace is None:
            return eagerly(obstacle)
        if names not in self._sites:
            by_input = dict(zip(sources, names, strict=True))
            parts = {at: part_name(by_input[at], count) for at, count in trace.parts.items()}
            if not runner.planner.plan.home.keys() >= set(parts.values()):
                return eagerly("it was traced for experts that can be divided")
            self._sites[names] = Site(trace.captured, by_input | parts)
        sizes = tuple([(at, int(inputs[at])) for at in trace.size_inputs])
        with runner.scope():
            piece = GraphCall(
                self._sites[names],
                is_checkpointed=runner.join() or checkpoint_region()[0] is not None,
                outgrown=note_outgrown(trace.captured, sizes, runner.planner.plan.world_size),
                sizes=sizes,
                then=self._compiler.why_python_runs(after=graph),
            )
            run = GraphRun(runner, trace, piece, sources, graph.module)
            if run.begin(inputs):
                return trace.layout.assemble(inputs, run.results(inputs))
            return eagerly(
                "other ranks are not there to take its tokens"
                if trace.parts
                else "the other ranks of its group are not at the same graph"
            )

    def _obstacle(
        self, weights: list[StandIn], sources: Mapping[int, Source], names: tuple[str, ...]
    ) -> str:
        if self._compiler.is_under_inner_checkpoint():
            return "a hook has put it under a checkpoint"
        for weight, shape in zip(weights, self._graph.weight_shapes.values(), strict=True):
            if weight.steps:
                return "it takes a view of a weight from eager code"
            if weight.shape != shape:
                return "it was traced for weights of other shapes"
        if len({id(source.uses) for source in sources.values()}) > 1:
            return "it takes weights of another call or another model"
        if len(set(names)) < len(names):
            return "it takes one weight under two names"
        return self._graph.obstacle
