"""The autograd boundary of a rewritten graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast
from zlib import crc32

import torch
from torch import Tensor, fx

from shardpass import compat
from shardpass.capture.compat import checkpoint_region
from shardpass.capture.compiler import Compiler, Graph, not_one_graph
from shardpass.capture.stand_in import Source, StandIn
from shardpass.capture.trace import Trace
from shardpass.errors import ShardpassError
from shardpass.passes.compat import storage_id
from shardpass.passes.ir.recording import GraphCall, Site
from shardpass.passes.ir.region import Region
from shardpass.passes.ir.rng import get_rng_state
from shardpass.passes.ops.compute import Frame
from shardpass.passes.pipeline import bind
from shardpass.passes.transforms.lookups import note_outgrown
from shardpass.runtime.activations import HostCopy
from shardpass.runtime.compat import version_of
from shardpass.runtime.shards import part_name, versions

from .attachment import own_backward
from .positions import Ballot
from .replay import Replay, Snapshot
from .runner import Runner
from .tracker import Tracker

# For each eager checkpoint: whether the graphs in its forward got to send their tokens.
_VOTES: weakref.WeakKeyDictionary[Any, dict[Site, bool]] = weakref.WeakKeyDictionary()


class GraphRunner:
    """What Dynamo calls in place of one graph, for any block whose guards pass."""

    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        self._graph, self._compiler = graph, compiler
        self._sites: dict[tuple[str, ...], Site] = {}

    def __call__(self, *inputs: Any) -> Any:
        graph, trace = self._graph, self._graph.trace
        weights = {i: value for i, value in enumerate(inputs) if isinstance(value, StandIn)}
        sources = {i: weight.source for i, weight in weights.items() if weight.source}
        runner = cast(Runner, next(iter(sources.values())).runner)
        names = {i: source.shard.name for i, source in sources.items()}

        def eagerly(obstacle: str) -> Any:
            if runner.settings.fullgraph:
                raise not_one_graph(obstacle)
            runner.note_eager(names.values(), f"its graph runs eagerly, since {obstacle}")
            return graph.module.forward(*inputs)

        if (obstacle := self._obstacle(list(weights.values()))) or trace is None:
            return eagerly(obstacle)
        if (key := tuple(names.values())) not in self._sites:
            parts = {at: part_name(names[at], count) for at, count in trace.parts.items()}
            if not runner.planner.plan.home.keys() >= set(parts.values()):
                return eagerly("it was traced for experts that can be divided")
            self._sites[key] = Site(trace.captured, names | parts)
        sizes = tuple((at, int(inputs[at])) for at in trace.size_inputs)
        with runner.scope():
            piece = GraphCall(
                self._sites[key],
                is_checkpointed=runner.join() or checkpoint_region()[0] is not None,
                outgrown=note_outgrown(trace.captured, sizes, runner.planner.plan.world_size),
                sizes=sizes,
                then=self._compiler.why_python_runs(after=graph),
            )
            call = _Run(runner, trace, piece, sources, graph.module)
            if trace.captured.halves.backward is not None:
                call.prepare_backward(inputs)
            if not call.begin(inputs):
                return eagerly(
                    "other ranks are not there to take its tokens"
                    if trace.parts
                    else "the other ranks of its group are not at the same graph"
                )
            if trace.captured.halves.backward is None:
                with torch.no_grad():
                    results = call.forward(inputs)
            else:
                results = list(_Graph.apply(call, *inputs))
                if any(trace.upstream.values()):
                    call.expose(results)
            return trace.layout.assemble(inputs, results)

    def _obstacle(self, weights: list[StandIn]) -> str:
        if self._compiler.is_under_inner_checkpoint():
            return "a hook has put it under a checkpoint"
        sources = [weight.source for weight in weights if weight.source]
        if any(weight.steps for weight in weights):
            return "it takes a view of a weight from eager code"
        if [weight.shape for weight in weights] != self._graph.weight_shapes:
            return "it was traced for weights of other shapes"
        if any(source.uses is not sources[0].uses for source in sources):
            return "it takes weights of another call or another model"
        if len({source.shard for source in sources}) < len(sources):
            return "it takes one weight under two names"
        return self._graph.obstacle


class _Run:
    """One run of a captured graph, from its forward to its last backward."""

    def __init__(
        self,
        runner: Runner,
        trace: Trace,
        piece: GraphCall,
        sources: Mapping[int, Source],
        module: fx.GraphModule,
    ) -> None:
        self._module, self._has_votes = module, bool(trace.parts) or trace.captured.ranks > 1
        #: Whether it has let go of inputs with all positions.
        self._keeps_only_shares = False
        self._runner, self.trace, self._piece, self._sources = runner, trace, piece, sources
        self._uses = next(iter(sources.values())).uses
        self._snapshot: Snapshot | None = None
        self._collectors: dict[int, Any] = {}
        self._exposed: dict[int, tuple[weakref.ref[Tensor], int, dict[int, Any]]] = {}
        self._watch: tuple[int, Replay | None] = (-1, None)
        self._replayed: dict[int, Tensor] = {}
        #: The saved values that wait on the host, by index.
        self.moved: dict[int, None] = {}
        self.host_copy: HostCopy | None = None

    def begin(self, inputs: Sequence[Any]) -> bool:
        """Returns whether the graph may run. One that sends tokens needs all ranks."""
        with torch.no_grad():
            self._plan = self._runner.call.begin(self._piece, inputs)
        if not self._has_votes:
            return True
        # A checkpoint's recompute has to save what its forward did.
        region, is_recompute = checkpoint_region()
        earlier = _VOTES.setdefault(region, {}) if region else {}
        expected = earlier.get(self._piece.site) if is_recompute else None
        is_granted = self._vote(self._piece, inputs, is_willing=expected is not False)
        if expected and not is_granted:
            raise ShardpassError(
                f"A checkpoint recomputes {self._piece.site.module!r}, whose work ranks share, and "
                "another rank does not. With expert_parallel or context_parallel, every rank's "
                "loss must use what a checkpointed layer returned. Or replace the checkpoint with "
                "recompute=True."
            )
        earlier[self._piece.site] = is_granted
        self._number = self._runner.votes
        if self._snapshot and self._snapshot.rng is not None:  # a group may just have been seeded
            self._snapshot.rng = get_rng_state(self.trace.device)
        return is_granted

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        half = bind(self._piece, self._plan).half
        values = {node: inputs[node.meta["input"]] for node in half.inputs}
        outputs, call = self._run(self._piece, values), self._runner.call
        if call.tracker:
            call.tracker.note(outputs[: self.trace.result_count])
            if self._snapshot and call.may_offload and self._piece.is_offloaded_by(self._plan):
                self._offload(inputs, outputs, call.tracker)
        if self._snapshot and self.trace.captured.ranks > 1 and self._is_block(inputs):
            self._snapshot, self._keeps_only_shares = None, True
        call.end_piece()
        return outputs

    def _is_block(self, inputs: Sequence[Any]) -> bool:
        """Whether it takes another graph's result, and only `create_graph` would run it again."""
        trace, given = self.trace, (v for at, v in enumerate(inputs) if at not in self._sources)
        may_replay = trace.parts or trace.inexact or any(trace.upstream.values())
        is_made = any(getattr(value, "grad_fn", None) for value in given)
        return bool(self._piece.then) and is_made and not may_replay

    def _run(self, piece: GraphCall, values: dict[fx.Node, Any]) -> list[Any]:
        program, half, *_ = bind(piece, self._plan)
        is_repeating = piece.is_backward and program.repeats

        def run_region(region: Region, arguments: list[Any]) -> Any:
            with self._numerics.restored() if is_repeating else nullcontext():
                return self._runner.run_region(piece, region, arguments)

        frame = Frame(piece, half, values, run_region)
        with compat.without_autocast():
            self._runner.call.run(len(half.regions), frame)
        return frame.outputs()

    def _vote(
        self, piece: GraphCall, values: Iterable[Any], is_willing: bool = True, undoing: int = 0
    ) -> bool:
        """Whether the ranks have begun this graph. A backward names the vote of its forward."""
        runner, trace, call = self._runner, self.trace, self._runner.call
        exchanges = bind(piece, self._plan).claim
        claim: str | Ballot = f"{exchanges} {undoing}"
        if trace.captured.ranks > 1:
            claim = Ballot(
                runner.session.group,
                trace.captured.ranks,
                f"{exchanges} {crc32(self._module.code.encode())}",
                f"{exchanges} {undoing}" if trace.parts else None,
                values,
                None if piece.is_backward else trace.device,
            )
        is_granted = is_willing and call.run(1, claim)
        runner.votes += is_granted and bool(trace.parts)
        if not is_granted:
            call.cancel_piece()
        return is_granted

    def _offload(self, inputs: Sequence[Any], outputs: list[Any], tracker: Tracker) -> None:
        """Results, and inputs without a gradient such as masks, would stay on the device anyway."""
        count = self.trace.result_count
        others = (*outputs[:count], *(v for v in inputs if not getattr(v, "requires_grad", False)))
        staying = {storage_id(value) for value in others if type(value) is Tensor}
        self.moved = {
            index: None
            for index, value in enumerate(outputs[count:])
            if type(value) is Tensor and value.layout == torch.strided
            if value.device == self.trace.device and storage_id(value) not in staying
        }
        if self.moved:
            tensors = [outputs[count + index] for index in self.moved]
            tracker.note_moved(tensors)
            self.host_copy = self._runner.engine.activations.add(self._piece.site.module, tensors)
            self._snapshot = None

    def prepare_backward(self, inputs: Sequence[Any]) -> None:
        self._snapshot = Snapshot(self._module, self.trace, inputs)
        self._numerics = self._snapshot.numerics
        self._collectors = {i: inputs[i].grad_fn for i in self._sources if inputs[i].requires_grad}
        self._uses.graphs.update({self._sources[i].shard.unit for i in self._collectors})

    def backward(self, ctx: Any, tangents: dict[int, Tensor]) -> dict[int, Tensor]:
        """The gradients of the inputs. Those of weights are here only if they are not reduced."""
        self._runner.join_backward()
        grads, self._replayed, self._watch = self._replayed, {}, (-1, None)
        absent = frozenset(self.trace.upstream.keys() - tangents.keys())
        if torch.is_grad_enabled():  # a later backward also reaches the weights through this one
            self._uses.eager.update(self._sources[at].shard.unit for at in self._collectors)
        if tangents and (torch.is_grad_enabled() or not self.trace.is_exact_without(absent)):
            grads = Replay(self._live_snapshot(), {}).gradients(tangents, self._unwanted())[0]
        elif tangents:
            grads = self._run_backward(ctx, tangents, absent)
        if not compat.retains_graph():
            self._snapshot = self.host_copy = None
        return grads

    def _run_backward(
        self, ctx: Any, tangents: dict[int, Tensor], absent: frozenset[int]
    ) -> dict[int, Tensor]:
        shards = (self._sources[index].shard for index in self._collectors)
        piece = replace(
            self._piece,
            is_backward=True,
            absent=absent,
            unwanted=self._unwanted(),
            shared=frozenset(shard.name for shard in shards if self._uses.is_shared(shard.unit)),
        )
        half = bind(piece, self._plan).half
        read = [self._sources[index] for region in half.regions for index in region.reads]
        if [source.version for source in read] != versions(source.shard for source in read):
            for source in read:
                source.check_unchanged()
        if self.moved and not self.host_copy:
            self._live_snapshot()  # raises: this is a second backward
        moved = self._runner.engine.activations.take(self.host_copy) if self.host_copy else []
        values = _backward_arguments(
            ctx, half.inputs, tangents, dict(zip(self.moved, moved, strict=True))
        )
        del moved
        self._runner.call.begin(piece, (), self._plan)
        if self._has_votes and not self._vote(piece, tangents.values(), undoing=self._number):
            return Replay(self._live_snapshot(), {}).gradients(tangents, self._unwanted())[0]
        returned = self._run(piece, values)
        self._runner.call.end_piece()
        return {index: grad for index, grad in enumerate(returned) if grad is not None}

    def _unwanted(self) -> frozenset[int]:
        """The weights that were frozen after forward, or that `autograd.grad` does not ask for."""
        with compat.without_subclasses():
            found = [
                at for at in self._collectors if not self._sources[at].shard.param.requires_grad
            ]
        if not compat.is_plain_backward():
            found += [at for at, node in self._collectors.items() if not compat.will_execute(node)]
        return frozenset(found)

    def _live_snapshot(self) -> Snapshot:
        if self._keeps_only_shares:
            raise ShardpassError(
                "This backward has to run forward again, as for create_graph=True or a loss that "
                "differs within a group, but with context_parallel a block keeps only its share "
                "of its inputs. Leave context_parallel out."
            )
        if self._snapshot is None and self.host_copy:
            raise ShardpassError(
                "This backward has to run forward again, as for create_graph=True, but the budget "
                "has moved its inputs to the host. Raise memory_budget."
            )
        if self._snapshot is None:
            raise ShardpassError(
                "Trying to backward through the graph a second time, after its saved tensors "
                "were freed. Pass retain_graph=True the first time."
            )
        return self._snapshot

    def expose(self, results: list[Any]) -> None:
        """Let autograd see that some results, say a loss, come from others, say logits."""
        upstream = self.trace.upstream
        interior = {position for positions in upstream.values() for position in positions}
        for position, before in upstream.items():
            exposed = _Exposed.apply(
                self, position, results[position], *(results[p] for p in before)
            )
            results[position] = exposed
            if position in interior:
                # This creates the table of hooks, which outlives the tensor if the user drops it.
                exposed.register_hook(_unchanged).remove()
                hooks = compat.tensor_hooks(exposed)
                self._exposed[position] = (weakref.ref(exposed), version_of(exposed), hooks)

    def through_replay(self, position: int, grad: Tensor) -> dict[int, Tensor] | None:
        """If the user watches an interior result: the gradients of those upstream of this one."""
        if self._watch[0] != compat.graph_task_id():
            cuts = self._watched()
            self._runner.join_backward()
            self._replayed = {}
            self._watch = (
                compat.graph_task_id(),
                Replay(self._live_snapshot(), cuts) if cuts else None,
            )
        if self._watch[1] is None:
            return None
        of_inputs, of_cuts = self._watch[1].gradients({position: grad}, self._unwanted())
        for index, part in of_inputs.items():
            self._replayed[index] = (
                self._replayed[index] + part if index in self._replayed else part
            )
        return of_cuts

    def _watched(self) -> dict[int, Tensor | None]:
        # `autograd.grad` does not tell which tensors it was asked about: any that are alive may be.
        may_be_asked = not compat.is_plain_backward()
        watched = {}
        for position, (reference, version, hooks) in self._exposed.items():
            tensor = reference()
            if hooks or (tensor is not None and (may_be_asked or tensor.retains_grad)):
                is_intact = tensor is not None and version_of(tensor) == version
                watched[position] = tensor if is_intact else None
        return watched


def _unchanged(grad: Tensor) -> None:
    """A hook that does nothing."""


def _backward_arguments(
    ctx: Any, inputs: list[fx.Node], tangents: dict[int, Tensor], moved: dict[int, Tensor]
) -> dict[fx.Node, Any]:
    tensors = iter(ctx.saved_tensors)
    saved = {
        at: next(tensors) if v is Tensor else v for at, v in enumerate(ctx.saved_values)
    } | moved
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained

    def tangent(position: int) -> Tensor:
        if position in tangents:
            return tangents[position].contiguous()
        shape, dtype, device = ctx.result_types[position]
        return torch.zeros(shape, dtype=dtype, device=device)

    return {
        node: saved[node.meta["saved"]] if "saved" in node.meta else tangent(node.meta["tangent"])
        for node in inputs
    }


class _Graph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Run, *inputs: Any) -> tuple[Any, ...]:
        trace = call.trace
        values = call.forward(inputs)
        saved = [
            None if at in call.moved else v for at, v in enumerate(values[trace.result_count :])
        ]
        # Autograd forbids writes to views that a Function returns. Shared ones are made outside.
        results = [v.detach() if isinstance(v, Tensor) else v for v in values[: trace.result_count]]
        ctx.call, ctx.input_count = call, len(inputs)
        ctx.save_for_backward(*(value for value in saved if isinstance(value, Tensor)))
        ctx.saved_values = [Tensor if isinstance(value, Tensor) else value for value in saved]
        ctx.result_types = {
            p: (results[p].shape, results[p].dtype, results[p].device) for p in trace.upstream
        }
        ctx.mark_non_differentiable(
            *(v for p, v in enumerate(results) if isinstance(v, Tensor) and p not in trace.upstream)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @own_backward
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = ctx.call.backward(ctx, {p: t for p, t in enumerate(tangents) if t is not None})
        return None, *(grads.get(index) for index in range(ctx.input_count))


class _Exposed(torch.autograd.Function):
    """A result, with edges to the results that it came from. They are idle unless watched."""

    @staticmethod
    def forward(ctx: Any, call: _Run, position: int, result: Tensor, *upstream: Tensor) -> Tensor:
        ctx.call, ctx.position = call, position
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    @own_backward
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = ctx.call.trace.upstream[ctx.position]
        routed = None if grad is None else ctx.call.through_replay(ctx.position, grad)
        if routed is None:
            return None, None, grad, *(None for _ in upstream)
        return None, None, None, *(routed.get(position) for position in upstream)
