"""Deep models are captured block by block, so that one trace serves all like blocks.

Only the module that loops over the blocks runs eagerly. Dynamo captures what is around it, such as
the head and the loss, and each child that it calls is the start of a capture of its own.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shardpass.passes.ir.plan import Plan

from . import compat
from .breaks import ON_PURPOSE, Break, BreakLog
from .shadowing import CALL, shadowed

#: A call that is one graph is planned and checked before it runs, which a budget or a user's pass
#: makes worth a trace of this many blocks.
MAX_BLOCKS_IN_ONE_GRAPH = 16
# Without either, the limit is a stack with more than both. Weights tell how much there is to trace.
_FEW_BLOCKS, _FEW_WEIGHTS = 4, 64
# Single layers are quick to trace, and a graph for each would cost more at each call.
_FEW_LAYERS = 128
_LISTS = (nn.ModuleList, nn.ModuleDict)
#: Each keeps a library's state from breaking the graph of a block, or from tying it to that block.
#: It is given the block and its arguments by position or name, which it may change.
AROUND_BLOCKS: list[Callable[[nn.Module, dict[Any, Any]], AbstractContextManager[None]]] = []

Call = Callable[[nn.Module, str, tuple[Any, ...], dict[str, Any]], Any]


def find_loops(root: nn.Module, plan: Plan, is_checked: bool) -> dict[nn.Module, int]:
    """The modules that call a deep stack, each with the number of its blocks."""
    modules = dict(root.named_modules())
    stacks: dict[tuple[str, type], list[int]] = {}
    for unit in plan.units:
        if unit.name and unit.name in modules:
            key = unit.name.rpartition(".")[0], type(modules[unit.name])
            stacks.setdefault(key, []).append(len(list(modules[unit.name].parameters())))
    leaves = {type(m) for m in modules.values()} - {
        type(m) for m in modules.values() if any(True for _ in m.children())
    }
    loops: Counter[nn.Module] = Counter()
    for (name, kind), weights in stacks.items():
        if kind in leaves and len(weights) <= _FEW_LAYERS:
            continue
        while name and isinstance(modules[name], _LISTS):
            name = name.rpartition(".")[0]
        is_long = len(weights) > _FEW_BLOCKS and sum(weights) > _FEW_WEIGHTS
        if len(weights) > MAX_BLOCKS_IN_ONE_GRAPH or (is_long and not is_checked):
            loops[modules[name]] += len(weights)
    return loops


class Loops:
    def __init__(self, sizes: dict[nn.Module, int], capture: Call, log: BreakLog) -> None:
        self.sizes, self._capture, self._log = sizes, capture, log
        self._children = {loop: list(_children_with_weights(loop)) for loop in sizes}
        #: The modules that the loops call. Each is captured when it is called.
        self.children = {child for children in self._children.values() for child in children}
        #: Why Python runs in each loop that is running, the innermost last.
        self.running: list[str] = []
        #: For each eager checkpoint under which a route was taken, all routes as they were.
        self._routes_in: WeakKeyDictionary[Any, dict[nn.Module, Any]] = WeakKeyDictionary()

        # One object each for all calls, since Dynamo guards on them.
        @torch.compiler.disable(reason=ON_PURPOSE)
        def outside_graphs(loop: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._note_routes()
            with _unrouted(loop):
                return self._run(loop, CALL, args, kwargs)

        @torch.compiler.disable(reason=ON_PURPOSE)
        def captured(child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._note_routes()
            with _unrouted(child), ExitStack() as stack:
                given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
                for scope in AROUND_BLOCKS:
                    stack.enter_context(scope(child, given))
                args = tuple(given.pop(at) for at in range(len(args)))
                return self._capture(child, CALL, args, given)

        self._outside_graphs, self._captured = outside_graphs, captured

    def call(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        others = (loop for loop in self.sizes if loop is not module)
        with _routed(others, partial(MethodType, self._outside_graphs)):
            run = self._run if module in self.sizes else self._capture
            return run(module, name, args, kwargs)

    def routed_as_in(self, region: Any) -> AbstractContextManager[None]:
        """For a checkpoint's recompute, which has to capture just what its forward did."""
        routes = self._routes_in.get(region, {})
        return _routed(routes, routes.__getitem__)

    def _note_routes(self) -> None:
        region, _ = compat.checkpoint_region()
        if region is not None and region not in self._routes_in:
            routed = (m for m in (*self.sizes, *self.children) if CALL in vars(m))
            self._routes_in[region] = {module: vars(module)[CALL] for module in routed}

    def _run(self, loop: nn.Module, name: str, args: Any, kwargs: Any) -> Any:
        self._log.note(place := _break_at(loop, self.sizes[loop]))
        self.running.append(str(place))
        try:
            with _routed(self._children[loop], partial(MethodType, self._captured)):
                return getattr(loop, name)(*args, **kwargs)
        finally:
            self.running.pop()


def _children_with_weights(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _LISTS):
            yield from _children_with_weights(child)
        elif any(True for _ in child.parameters()):
            yield child


def _break_at(loop: nn.Module, count: int) -> Break:
    code = getattr(inspect.unwrap(type(loop).forward), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else (type(loop).__name__, 0)
    return Break(file, line, f"the loop over {count} blocks, which share their traces")


def _routed(
    modules: Iterable[nn.Module], route: Callable[[nn.Module], Any]
) -> AbstractContextManager[None]:
    return shadowed((module, CALL, route(module)) for module in modules if CALL not in vars(module))


def _unrouted(module: nn.Module) -> AbstractContextManager[None]:
    return shadowed([(module, CALL, None)])
