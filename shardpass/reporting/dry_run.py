"""A call on fake tensors: the real capture and passes, with no data and no collective."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardpass import compat
from shardpass.capture.breaks import Break
from shardpass.capture.compat import NO_ADDRESS, without_dispatch_modes
from shardpass.capture.compiler import Compiler
from shardpass.capture.shadowing import CALL
from shardpass.capture.stand_in import Source, StandIn, Uses
from shardpass.errors import ShardpassError
from shardpass.execution.call import Call, Phase
from shardpass.execution.entries import lifted
from shardpass.execution.graph_runner import GraphRunner
from shardpass.execution.model import ShardedModel, kind_of
from shardpass.execution.neighbours import EVERYONE
from shardpass.execution.outputs import shapes_in
from shardpass.execution.runner import Runner
from shardpass.passes.ir import experts, positions
from shardpass.passes.ir.lookups import LOOKUPS
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import GraphCall, Piece, Recording
from shardpass.passes.ir.region import Region
from shardpass.passes.ops.compute import Frame, run_exchange
from shardpass.passes.pipeline import bind
from shardpass.sharding.tensor_parallel import as_module_sees

from .fake_mode import MostlyFakeMode
from .region_shapes import RegionShapes
from .restoring import containers_of_inputs, restoring


class ModelRaised(ShardpassError):
    """The model's own code failed on the example inputs, with the error that is the cause."""


class _DryCall(Call):
    """Hands out fake weights, and runs no step graph."""

    may_offload = False
    mode: MostlyFakeMode

    def run(self, stops: int, payload: Any = None) -> Any:
        piece = self.pieces[-1]
        if not isinstance(piece, GraphCall):
            return self._weights(piece.weights)
        if not isinstance(payload, Frame):
            return True  # a vote
        for region, compute in bind(piece, self.planner.fallback).regions:
            exchange = partial(run_exchange, self._exchange) if region.exchange else None
            payload.run_next(self._weights(compute.reads), exchange)

    def _follow_plan(self, first: Piece, plan: Plan | None) -> None:
        if self.recording and self.recording.is_one_graph:
            self.planner.step_for(self.recording)  # which raises if the budget is too small

    def _fall_back(self, piece: Piece, plan: Plan) -> None:
        """No collective runs."""

    def _weights(self, names: Sequence[str]) -> dict[str, Tensor]:
        shards = map(self.engine.as_it_travels, names)
        return {shard.name: self._hollow(shard.shape, shard.dtype) for shard in shards}

    def _exchange(self, node: fx.Node, args: Any) -> Any:
        """As if each rank got as many rows as it sent."""
        if node.target is positions.trade:
            rank, _, moves, *tensors = args
            return [move.allocate(each, rank) for move, each in zip(moves, tensors, strict=True)]
        if node.target in LOOKUPS:
            return [
                self._hollow((*args[0].shape, each.shape[-1]), each.dtype)
                for each in node.meta["val"]
            ]
        if node.target is experts.count_tokens:
            offsets, parts, count = args[:3]
            each = -(-len(offsets) // parts)
            shapes = [(2, parts, each + 2), (count,), (each,), (count,)]
            dtypes = [value.dtype for value in node.meta["val"]]
            return [self._hollow(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        rows = args[3 if node.target is experts.combine else 2 :][: len(node.meta["val"])]
        return [self._hollow(each.shape, each.dtype) for each in rows]

    def _hollow(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with without_dispatch_modes():
            return self.mode.hollow(torch.empty(tuple(shape), dtype=dtype, device="meta"))


class _DryRunner(Runner):
    """Has a planner of its own, and meets no other rank."""

    is_dry = True

    def __init__(self, model: ShardedModel) -> None:
        real, settings = model.runner, model.settings
        engine, hardware = model.engine, real.planner.hardware
        root, ignored, session = model.root, model.ignored, model.session
        super().__init__(root, ignored, engine, session, model.plan, settings, hardware)
        EVERYONE.discard(self.neighbours)
        self.neighbours = real.neighbours
        self.assumed, self.lowering.may_compile = real.assumed, False
        self.mode = MostlyFakeMode(engine.group.link.pool.device)
        self._shapes = RegionShapes(self.mode)

    def new_call(self, phase: Phase) -> Call:
        call = _DryCall(phase, self.planner, self.session, self.engine, nullcontext)
        call.mode = self.mode
        return call

    def join(self, drops_weights: bool = False) -> bool:
        return False

    def measures_eager_code(self, recording: Recording) -> bool:
        return True

    def run_region(self, call: GraphCall, region: Region, arguments: list[Any]) -> Any:
        lowered = self.lowering.lower(region, call.site.captured.constants)
        return self._shapes.run(lowered, arguments, call.is_backward)

    def write(self, unsharded: dict[str, Tensor]) -> None:
        """There are no values to carry over."""

    def uninstall(self) -> None:
        """`dry_run` puts back what it has changed."""


def dry_run(
    model: ShardedModel, module: nn.Module, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[Runner, Compiler, list[Break]]:
    args = () if args is None else tuple(args) if isinstance(args, (tuple, list)) else (args,)
    dry, uses = _DryRunner(model), Uses()
    compiler: Compiler = Compiler(
        model.root, model.plan, model.settings, lambda graph: GraphRunner(graph, compiler)
    )
    anchor = torch.empty(0, device=model.engine.group.link.pool.device)
    stand_ins = {}
    for shard in model.engine.shards.values():
        hollow = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
        stand_in = StandIn.make(hollow, anchor, Source(dry, shard, uses, shard.version))
        stand_ins[shard] = stand_in.requires_grad_(shard.param.requires_grad)
    model.slots.refresh()
    inputs, stopped = (args, dict(kwargs or {})), []
    modules = model.slots.modules
    model.payoff.promise(kind_of(module), shapes_in(inputs), torch.is_grad_enabled())

    def run(call: Recording) -> Any:
        try:
            return compiler.call(module, CALL, *inputs)
        except RuntimeError as error:
            is_kernel = str(error).startswith(NO_ADDRESS)
            if not (is_kernel or isinstance(error, compat.NEEDS_VALUES)):
                raise
            call.has_stopped, what = True, "a kernel" if is_kernel else error
            stopped.append(
                Break(*_place_of(error), f"the trace ends here: {what} needs real values")
            )
        finally:
            call.opening = compiler.why_python_runs(after=None)

    with lifted(model.entries, modules), restoring(modules, inputs, anchor.device):
        model.slots.fill({s: as_module_sees(s, stand_in) for s, stand_in in stand_ins.items()})
        try:
            with dry.mode as mode:
                inputs = compat.tree_map_only(Tensor, mode.copy_of, inputs)
                _copy_inside_objects(inputs, mode.copy_of)
                _make_state_fake(modules, mode.fake_of)
                dry.forward(None, inputs, run)
        except ShardpassError:
            raise
        except Exception as error:
            raise ModelRaised(
                f"The model raised {type(error).__name__} on these example inputs: {error}. Pass "
                "what a real call takes, as explain(model, args=(x,), kwargs={...})."
            ) from error
        finally:
            model.slots.fill(model.slots.installed)
    return dry, compiler, [*compiler.log.breaks.values(), *stopped]


def _place_of(error: Exception) -> tuple[str, int]:
    """The innermost line of the model's own code."""
    libraries = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, compat.__file__))
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(libraries)), frames[-1])
    return frame.filename, frame.lineno or 0


def _copy_inside_objects(inputs: Any, copy_of: Callable[[Tensor], Tensor]) -> None:
    """In place, since objects cannot be rebuilt as a tree can. `restoring` undoes it."""
    for leaf in compat.tree_leaves(inputs):
        for table in containers_of_inputs(leaf):
            if type(table) in (dict, list):
                for key, value in list(table.items() if type(table) is dict else enumerate(table)):
                    if isinstance(value, Tensor):
                        table[key] = copy_of(value)


def _make_state_fake(modules: Sequence[nn.Module], to_fake: Callable[[Tensor], Tensor]) -> None:
    for module in modules:
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if type(value) is Tensor:
                setattr(module, name, to_fake(value))
        table = compat.parameter_table(module)
        for name, param in table.items():
            if type(param) is nn.Parameter and param.is_meta:  # an ignored one
                table[name] = to_fake(param)
