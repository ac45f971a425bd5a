"""Runs a model's calls under Dynamo, which finds the graphs and guards the Python around them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from shardpass.errors import ShardpassError
from shardpass.options import Settings
from shardpass.passes.ir.plan import Plan
from shardpass.torch_patches.dynamo import mended, prefer_oldest_graphs
from shardpass.torch_patches.own_compiles import BACKEND

from . import compat
from .blockwise import Loops, find_loops
from .breaks import ON_PURPOSE, Break, BreakLog, gist
from .causal_masks import masks_allowed
from .expert_tracing import CannotSendTokens
from .experts import send_tokens
from .progress import Progress
from .results import CannotCapture
from .rewrites import ROUNDS, SEND_TOKENS, with_rewrites
from .stand_in import StandIn
from .trace import Trace, trace

_frame_numbers = itertools.count()
#: Each keeps some code of a library out of the graphs, unless the user wants one graph.
AROUND_CALLS: list[Callable[[], AbstractContextManager[Any]]] = []


def _call(module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo skips a frame of torch.nn's own, such as a Sequential's, unless ours calls it.
    return getattr(module, name)(*args, **kwargs)


class DynamoGraph(NamedTuple):
    """One of Dynamo's graphs that reads weights."""

    module: fx.GraphModule
    #: By the weights' positions among its inputs.
    weight_shapes: dict[int, torch.Size]
    #: `None` if it has to run eagerly, for the reason in `obstacle`.
    trace: Trace | None
    obstacle: str
    #: Why Python runs after it. Empty if it spans all that Dynamo was asked to capture.
    then: str


class Compiler:
    def __init__(
        self,
        root: nn.Module,
        plan: Plan,
        settings: Settings,
        runner: Callable[[DynamoGraph], Callable[..., Any]],
    ) -> None:
        """`runner` makes what Dynamo calls in place of a graph."""
        self._root, self._plan, self._settings, self._runner = root, plan, settings, runner
        self._compiled: dict[tuple[type, str], Callable[..., Any]] = {}
        self._entered: set[nn.Module] = set()
        self._regions_around_calls: weakref.WeakSet[Any] = weakref.WeakSet()
        #: For each compiled call that is under way, the eager checkpoint around it, if any.
        self._checkpoints: list[Any] = []
        self.log = BreakLog()
        #: How many graphs with weights have been traced.
        self.captures = 0
        #: Whether one of them sends tokens, and why these modules' experts are gathered instead.
        self.sends_tokens, self.gathered_experts = False, dict[str, str]()
        # Dynamo keeps a backend and what it returns for good, so it gets only weak references.
        self._runners: list[Callable[..., Any]] = []
        self._codes: list[CodeType] = []
        weakref.finalize(self, compat.forget, self._codes).atexit = False
        backend = weakref.WeakMethod(self._backend)
        self._weak_backend = lambda module, inputs: backend()(module, inputs)  # type: ignore[misc]
        self._weak_backend.__name__ = BACKEND

    @cached_property
    def _loops(self) -> Loops:
        settings = self._settings
        is_checked = settings.memory_budget is not None or bool(settings.passes)
        sizes = {} if settings.fullgraph else find_loops(self._root, self._plan, is_checked)
        return Loops(sizes, self._call_compiled, self.log)

    def why_python_runs(self, after: DynamoGraph | None) -> str:
        """After a graph, or with `None` before the first."""
        if after is None:
            return str(next(iter(self.log.breaks.values()), "code that Dynamo did not capture"))
        return after.then or (self._loops.running[-1] if self._loops.running else "")

    def is_under_inner_checkpoint(self) -> bool:
        """Whether a hook has begun one within compiled code. Its recompute will be eager."""
        region = compat.checkpoint_region()[0]
        return region is not None and self._checkpoints[-1:] != [region]

    def call(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._entered.add(module)
        if (region := compat.checkpoint_region()[0]) is not None:
            self._regions_around_calls.add(region)
        with self._capturing(), Progress(type(module).__name__).watching():
            return self._loops.call(module, name, args, kwargs)

    def call_in_backward(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A recompute has to save the same tensors as its forward, so it takes the same path."""
        region, is_recomputing = compat.checkpoint_region()
        if region is None:  # reentrant checkpointing has saved nothing, so either path will do
            is_captured = module in self._entered or module in self._loops.children
        else:
            is_captured = is_recomputing and region in self._regions_around_calls
        if is_captured:
            return self.call(module, name, args, kwargs)
        if region is None:
            return getattr(module, name)(*args, **kwargs)
        with self._capturing(), self._loops.routed_as_in(region):
            return getattr(module, name)(*args, **kwargs)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        fullgraph, blocks = self._settings.fullgraph, sum(self._loops.sizes.values())
        try:
            settings = compat.dynamo_settings(fullgraph, blocks)
            with settings, mended(), masks_allowed(), self.log.listening(), ExitStack() as stack:
                for scope in () if fullgraph else AROUND_CALLS:
                    stack.enter_context(scope())
                yield
        except compat.TorchDynamoException as error:
            if not fullgraph:
                raise
            raise not_one_graph(str(error)) from error

    def _call_compiled(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (region := compat.checkpoint_region()[0]) is not None:
            # A newer graph in the recompute could save like tensors in another order, unnoticed.
            prefer_oldest_graphs()
        key = (type(module), name)
        if key not in self._compiled:
            # Dynamo keeps what it learns on the code object, so each kind of call gets its own.
            code = _call.__code__.replace(co_name=f"call_{next(_frame_numbers)}")
            self._codes.append(code)
            self._compiled[key] = compat.compile_apart(
                FunctionType(code, dict(globals())), self._weak_backend, self._settings.fullgraph
            )
        self._checkpoints.append(region)
        try:
            return self._compiled[key](module, name, args, kwargs)
        finally:
            self._checkpoints.pop()

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        capture = partial(self._capture, then=_ending(module, self.log))
        return with_rewrites(capture, self._settings, self._plan.disabled)(module, inputs)

    def _capture(
        self, module: fx.GraphModule, inputs: Sequence[Any], then: str
    ) -> Callable[..., Any]:
        if not any(isinstance(value, StandIn) for value in inputs):
            return module.forward
        self.captures += 1
        traced, obstacle = None, ""
        try:
            with torch.autograd.set_detect_anomaly(False):  # fake tensors have no NaN to look for
                traced = self._trace(module, inputs)
        except CannotCapture as error:
            obstacle = str(error)
        except Exception as error:  # eager code can do whatever failed, or raises the real error
            obstacle = f"tracing it raised {type(error).__name__}: {error}"
        shapes = {at: v.shape for at, v in enumerate(inputs) if isinstance(v, StandIn)}
        self._runners.append(self._runner(DynamoGraph(module, shapes, traced, obstacle, then)))
        runner: Any = weakref.ref(self._runners[-1])
        return lambda *inputs: runner()(*inputs)

    def _trace(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Trace:
        is_compiled = self._settings.backend != "eager"
        group = self._settings.context_rank, self._settings.context_parallel
        try:
            may_send = self._plan.expert_parallel != 1 and SEND_TOKENS not in self._plan.disabled
            if may_send and (found := send_tokens(module, inputs, self._plan)):
                in_rounds = bool(self._settings.memory_budget) and ROUNDS not in self._plan.disabled
                try:
                    traced = trace(found.module, inputs, is_compiled, found.parts, in_rounds, group)
                except CannotSendTokens:
                    raise
                except Exception as error:
                    reason = f"tracing it for any number of tokens raised {gist(repr(error))}"
                    raise CannotSendTokens(found.first, reason) from error
                self.sends_tokens = True
                return traced
        except CannotSendTokens as refusal:
            self.gathered_experts[refusal.module] = refusal.reason
        return trace(module, inputs, is_compiled, {}, group=group)


def _ending(module: fx.GraphModule, log: BreakLog) -> str:
    code, found = compat.ending_of(module)
    if found and found.user_stack and ON_PURPOSE not in found.reason:
        place = found.user_stack[-1]
        logged = log.breaks.get((place.filename, place.lineno))  # which is in better words
        return str(logged or Break(place.filename, place.lineno, gist(found.reason)))
    if found or code.co_filename != __file__ or not code.co_name.startswith("call_"):
        return str(Break(code.co_filename, code.co_firstlineno, "the code around this function"))
    return ""


def not_one_graph(reason: str) -> ShardpassError:
    return ShardpassError(
        "fullgraph=True, but a part of the model cannot be captured. Change that part, or leave "
        f"fullgraph out to run it eagerly. The cause: {reason}"
    )
