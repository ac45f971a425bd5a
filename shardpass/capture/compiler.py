"""Runs a model's calls under Dynamo, which finds the graphs and guards the Python around them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from shardpass.execution.boundary import run_program
from shardpass.passes.errors import ShardpassError
from shardpass.torch_patches.dynamo import mended, prefer_oldest_graphs

from . import compat
from .blockwise import Loops, find_loops
from .breaks import BreakLog
from .causal_masks import capture_with_causal_attention
from .checkpointing import rewrite_checkpoints
from .planning import Programs
from .results import CannotCapture
from .split_weights import compile_on_parts, has_split_weights
from .stand_in import StandIn
from .trace import Trace, trace

if TYPE_CHECKING:
    from shardpass.execution.entries import Entry
    from shardpass.execution.model import ShardedModel

_frame_numbers = itertools.count()


def _call(module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo skips a frame of torch.nn's own, such as a Sequential's, unless ours calls it.
    return getattr(module, name)(*args, **kwargs)


class Compiler:
    def __init__(self, model: ShardedModel, root: nn.Module) -> None:
        self._model, self._root = model, root
        self._compiled: dict[tuple[type, str], Callable[..., Any]] = {}
        self._entered: set[nn.Module] = set()
        self._regions_around_calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self.log = BreakLog()
        #: How many graphs with weights have been traced.
        self.captures = 0
        # Dynamo's caches keep a backend for good, which must not keep the model's shards alive.
        backend = weakref.WeakMethod(self._backend)
        self._weak_backend = lambda module, inputs: backend()(module, inputs)  # type: ignore[misc]

    @cached_property
    def _loops(self) -> Loops:
        settings = self._model.settings
        needs_one_graph = settings.fullgraph or settings.memory_budget is not None
        sizes = {} if needs_one_graph else find_loops(self._root, self._model.plan)
        return Loops(sizes, self._call_compiled, self.log)

    def call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._entered.add(entry.module)
        if (region := compat.checkpoint_region()[0]) is not None:
            self._regions_around_calls.add(region)
        with self._capturing():
            return self._loops.call(entry.module, entry.name, args, kwargs)

    def call_in_backward(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A recompute has to save the same tensors as its forward, so it takes the same path."""
        module = entry.module
        region, is_recomputing = compat.checkpoint_region()
        if region is None:  # reentrant checkpointing has saved nothing, so either path will do
            is_captured = module in self._entered or module in self._loops.children
        else:
            is_captured = is_recomputing and region in self._regions_around_calls
        if is_captured:
            return self.call(entry, args, kwargs)
        if region is None:
            return getattr(module, entry.name)(*args, **kwargs)
        with self._capturing(), self._loops.routed_as_in(region):
            return getattr(module, entry.name)(*args, **kwargs)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        fullgraph, blocks = self._model.settings.fullgraph, sum(self._loops.sizes.values())
        try:
            with compat.dynamo_settings(fullgraph, blocks), mended(), self.log.listening():
                yield
        except compat.TorchDynamoException as error:
            if not fullgraph:
                raise
            raise not_one_graph(str(error)) from error

    def _call_compiled(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if compat.checkpoint_region()[0] is not None:
            # A newer graph in the recompute could save like tensors in another order, unnoticed.
            prefer_oldest_graphs()
        key = (type(module), name)
        if key not in self._compiled:
            # Dynamo keeps what it learns on the code object, so each kind of call gets its own.
            code = _call.__code__.replace(co_name=f"call_{next(_frame_numbers)}")
            self._compiled[key] = compat.compile_apart(
                FunctionType(code, globals()), self._weak_backend, self._model.settings.fullgraph
            )
        return self._compiled[key](module, name, args, kwargs)

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if has_split_weights(inputs):
            return compile_on_parts(self._backend, module, inputs)
        rewrite_checkpoints(module)
        if not any(isinstance(value, StandIn) for value in inputs):
            return module.forward
        weights = [i for i, value in enumerate(inputs) if isinstance(value, StandIn)]
        compat.expose_data_assignments(module, weights)
        # A budget is checked before the first step, for one graph and one plan.
        may_guard = self._model.settings.memory_budget is None
        capture = partial(self._capture, inputs=inputs)
        return capture_with_causal_attention(capture, module, inputs, may_guard)

    def _capture(self, module: fx.GraphModule, inputs: Sequence[Any]) -> _Captured:
        self.captures += 1
        try:
            with torch.autograd.set_detect_anomaly(False):  # fake tensors have no NaN to look for
                return _Captured(module, inputs, trace(module, inputs), "")
        except CannotCapture as error:
            return _Captured(module, inputs, None, str(error))
        except Exception as error:  # eager code can do whatever failed, or raises the real error
            return _Captured(
                module, inputs, None, f"tracing it raised {type(error).__name__}: {error}"
            )


class _Captured:
    """What Dynamo calls in place of one graph, for any block whose guards pass."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], traced: Trace | None, obstacle: str
    ) -> None:
        self._shapes = [value.shape for value in inputs if isinstance(value, StandIn)]
        self._module, self._trace, self._obstacle = module, traced, obstacle
        self._programs: dict[tuple[Any, ...], Programs] = {}

    def __call__(self, *inputs: Any) -> Any:
        weights = {i: value for i, value in enumerate(inputs) if isinstance(value, StandIn)}
        sources = {i: weight.source for i, weight in weights.items() if weight.source}
        first = next(iter(sources.values()))
        model = first.model
        names = {i: source.shard.name for i, source in sources.items()}
        obstacle = self._obstacle
        if any(weight.steps for weight in weights.values()):
            obstacle = "it takes a view of a weight from eager code"
        elif [weight.shape for weight in weights.values()] != self._shapes:
            obstacle = "it was traced for weights of other shapes"
        elif any(source.uses is not first.uses for source in sources.values()):
            obstacle = "it takes weights of another call or another model"
        elif len(set(names.values())) < len(names):
            obstacle = "it takes one weight under two names"
        if obstacle or self._trace is None:
            if model.settings.fullgraph:
                raise not_one_graph(obstacle)
            if model.record:
                for name in names.values():
                    model.record.note_eager_read(name, f"its graph runs eagerly, since {obstacle}")
            return self._module.forward(*inputs)
        key = (id(model.plan), *names.values())
        if key not in self._programs:
            self._programs[key] = Programs(self._trace, names, model)
        program = self._programs[key].choose(model, inputs)
        return run_program(program, self._module, sources, inputs)


def not_one_graph(reason: str) -> ShardpassError:
    return ShardpassError(
        "fullgraph=True, but a part of the model cannot be captured. Change that part, or leave "
        f"fullgraph out to run it eagerly. The cause: {reason}"
    )
