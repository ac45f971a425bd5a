"""The autograd boundary of a rewritten graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, fx

from shardpass import compat
from shardpass.capture.compat import checkpoint_region
from shardpass.capture.stand_in import Source
from shardpass.capture.state import Numerics
from shardpass.capture.trace import Trace
from shardpass.errors import ShardpassError
from shardpass.passes.compat import storage_id
from shardpass.passes.ir.recording import GraphCall, Site
from shardpass.passes.ir.rng import get_rng_state
from shardpass.passes.ops.compute import Frame
from shardpass.passes.pipeline import Bound, bind
from shardpass.runtime.activations import HostCopy
from shardpass.runtime.shards import versions

from .attachment import own_backward
from .interior import InteriorResults
from .positions import Ballot
from .replay import Replay, Snapshot
from .runner import Runner
from .tracker import Tracker

# For each eager checkpoint: whether the graphs in its forward got to send their tokens.
_VOTES: weakref.WeakKeyDictionary[Any, dict[Site, bool]] = weakref.WeakKeyDictionary()


class GraphRun:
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
        self._interior: InteriorResults | None = None
        #: The saved values that wait on the host, by index.
        self.moved: dict[int, None] = {}
        self.host_copy: HostCopy | None = None

    def begin(self, inputs: Sequence[Any]) -> bool:
        """Returns whether the graph may run. One that sends tokens needs all ranks."""
        if self.trace.captured.graphs.backward is not None:
            self._snapshot = Snapshot(self._module, self.trace, inputs)
            self._numerics = self._snapshot.numerics
            self._collectors = {
                i: inputs[i].grad_fn for i in self._sources if inputs[i].requires_grad
            }
            self._uses.graphs.update({self._sources[at].shard.unit for at in self._collectors})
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

    def results(self, inputs: Sequence[Any]) -> list[Any]:
        """Run forward, as a node of autograd if it has a backward."""
        if self.trace.captured.graphs.backward is None:
            with torch.no_grad():
                return self.forward(inputs)
        results = list(_GraphNode.apply(self, *inputs))
        if any(self.trace.upstream.values()):
            self._interior = InteriorResults(self.trace.upstream)
            self._interior.expose(results, self._replay)
        return results

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        bound = bind(self._piece, self._plan)
        values = {node: inputs[node.meta["input"]] for node in bound.cut.inputs}
        outputs, call = self._run(self._piece, bound, values), self._runner.call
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

    def _run(self, piece: GraphCall, bound: Bound, values: dict[fx.Node, Any]) -> list[Any]:
        run_region = partial(self._runner.run_region, piece)
        if piece.is_backward and bound.program.repeats:
            run_region = partial(_as_in_forward, self._numerics, run_region)
        frame = Frame(piece, bound.cut, values, run_region)
        with compat.without_autocast():
            self._runner.call.run(len(bound.regions), frame)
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

    def backward(self, ctx: Any, tangents: dict[int, Tensor]) -> dict[int, Tensor]:
        """The gradients of the inputs. Those of weights are here only if they are not reduced."""
        self._runner.join_backward()
        grads = self._interior.take_gradients() if self._interior else {}
        absent = frozenset(self.trace.upstream.keys() - tangents.keys())
        if torch.is_grad_enabled():  # a later backward also reaches the weights through this one
            self._uses.eager.update(self._sources[at].shard.unit for at in self._collectors)
        if tangents and (torch.is_grad_enabled() or not self.trace.is_exact_without(absent)):
            grads = self._replay({}).gradients(tangents)[0]
        elif tangents:
            grads = self._run_backward(ctx, tangents, absent)
        if not compat.retains_graph():
            self._snapshot = self.host_copy = None
        return grads

    def _run_backward(
        self, ctx: Any, tangents: dict[int, Tensor], absent: frozenset[int]
    ) -> dict[int, Tensor]:
        shards = [self._sources[at].shard for at in self._collectors]
        shared = set(filter(self._uses.is_shared, {shard.unit for shard in shards}))
        piece = replace(
            self._piece,
            is_backward=True,
            absent=absent,
            unwanted=self._unwanted(),
            shared=frozenset([shard.name for shard in shards if shard.unit in shared]),
        )
        bound = bind(piece, self._plan)
        read = [self._sources[at] for region in bound.cut.regions for at in region.reads]
        if [source.version for source in read] != versions(source.shard for source in read):
            for source in read:
                source.check_unchanged()
        if self.moved and not self.host_copy:
            self._live_snapshot()  # raises: this is a second backward
        moved = self._runner.engine.activations.take(self.host_copy) if self.host_copy else []
        values = _backward_arguments(
            ctx, bound.cut.inputs, tangents, dict(zip(self.moved, moved, strict=True))
        )
        del moved
        self._runner.call.begin(piece, (), self._plan)
        if self._has_votes and not self._vote(piece, tangents.values(), undoing=self._number):
            return self._replay({}).gradients(tangents)[0]
        returned = self._run(piece, bound, values)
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

    def _replay(self, cuts: Mapping[int, Tensor | None]) -> Replay:
        self._runner.join_backward()
        return Replay(self._live_snapshot(), cuts, self._unwanted())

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


def _as_in_forward(numerics: Numerics, run: Callable[..., Any], *args: Any) -> Any:
    with numerics.restored():
        return run(*args)


def _backward_arguments(
    ctx: Any, inputs: list[fx.Node], tangents: dict[int, Tensor], moved: dict[int, Tensor]
) -> dict[fx.Node, Any]:
    saved = dict(enumerate(ctx.saved_tensors)) | ctx.saved_numbers | moved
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


class _GraphNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: GraphRun, *inputs: Any) -> tuple[Any, ...]:
        trace, values = run.trace, run.forward(inputs)
        saved = values[trace.result_count :]
        ctx.saved_numbers = {at: v for at, v in enumerate(saved) if not isinstance(v, Tensor)}
        for at in (*ctx.saved_numbers, *run.moved):
            saved[at] = None
        ctx.save_for_backward(*saved)
        # Autograd forbids writes to views that a Function returns. Shared ones are made outside.
        results = [v.detach() if isinstance(v, Tensor) else v for v in values[: trace.result_count]]
        ctx.run, ctx.input_count = run, len(inputs)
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
        grads = ctx.run.backward(ctx, {p: t for p, t in enumerate(tangents) if t is not None})
        return None, *map(grads.get, range(ctx.input_count))
