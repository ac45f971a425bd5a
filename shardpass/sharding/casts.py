"""Casts of a module's inputs and outputs. Dynamo traces them into the graph with the module.

Lists, dicts and dataclasses are changed in place, so that what the module adds to them reaches
the caller. Inputs get their own tensors back when the call ends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardpass import compat

_CASTS = "_shardpass_casts"
_Change = tuple[Any, Any, Any]  # a container, what it held, and what it holds now


class Casting(Enum):
    ALWAYS = auto()
    #: Inputs alone, and only if the first floating-point one is of another dtype.
    ON_MISMATCH = auto()
    #: The same, but not when the model's own forward calls the module.
    FROM_OUTSIDE = auto()


class CastingForward:
    """Stands in a module's `__dict__` for its `forward`."""

    def __init__(self, module: nn.Module, policy: MixedPrecisionPolicy, when: Casting) -> None:
        self.module, self.shadowed, self.when = module, vars(module).get("forward"), when
        self.param_dtype, self.output_dtype = policy.param_dtype, policy.output_dtype
        self.input_dtype = policy.param_dtype if policy.cast_forward_inputs else None
        self.is_paused = self.was_cast_from_outside = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. `inspect.signature` follows this."""
        return self.shadowed or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused or not (self.when is Casting.ALWAYS or self.is_mismatch(args, kwargs)):
            return self._forward(args, kwargs)
        output = self.with_inputs_cast(self._forward_with_statistics, args, kwargs)
        if self.output_dtype is None or self.when is not Casting.ALWAYS:
            return output
        return _cast(output, self.output_dtype, [])

    def is_mismatch(self, args: Any, kwargs: Any) -> bool:
        return _first_dtype((args, kwargs)) not in (None, self.input_dtype)

    def with_inputs_cast(self, call: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        changes: list[_Change] = []
        try:
            if self.input_dtype is not None:
                args, kwargs = _cast((args, kwargs), self.input_dtype, changes)
            return call(args, kwargs)
        finally:
            for container, before, after in changes:
                for key, item in _entries(container):
                    if _is_same(item, after):
                        _put(container, key, before)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if self.shadowed is not None:
            return self.shadowed(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _forward_with_statistics(self, args: Any, kwargs: Any) -> Any:
        """BatchNorm's kernels want running statistics in the dtype of the weights."""
        norm = self.module
        if not isinstance(norm, compat.BatchNorm) or self.param_dtype is None:
            return self._forward(args, kwargs)
        mean, variance = norm.running_mean, norm.running_var
        if mean is None or variance is None or mean.dtype == self.param_dtype:
            return self._forward(args, kwargs)
        narrow = mean.to(self.param_dtype), variance.to(self.param_dtype)
        norm.running_mean, norm.running_var = narrow
        try:
            output = self._forward(args, kwargs)
        finally:
            norm.running_mean, norm.running_var = mean, variance
        if norm.training:
            mean.copy_(narrow[0])
            variance.copy_(narrow[1])
        return output


def add_casts(module: nn.Module, choice: tuple[MixedPrecisionPolicy, Casting]) -> None:
    policy, when = choice
    if policy.param_dtype is not None or policy.output_dtype is not None:
        vars(module)[_CASTS] = casts = CastingForward(module, policy, when)
        if when is not Casting.FROM_OUTSIDE:
            vars(module)["forward"] = casts


def remove_casts(module: nn.Module) -> None:
    casts = vars(module).pop(_CASTS, None)
    if isinstance(casts, CastingForward) and casts == vars(module).get("forward"):
        del vars(module)["forward"]
        if casts.shadowed:
            vars(module)["forward"] = casts.shadowed


def call_from_outside(
    module: nn.Module, call: Callable[[Any, Any], Any], args: Any, kwargs: Any
) -> Any:
    """A submodule that is called directly does not get its inputs through the root's casts."""
    casts = vars(module).get(_CASTS)
    if casts and casts.when is Casting.FROM_OUTSIDE and casts.is_mismatch(args, kwargs):
        # A checkpoint's recompute comes from outside too, and must do as its forward did.
        casts.was_cast_from_outside |= compat.graph_task_id() == -1
        if casts.was_cast_from_outside:
            return casts.with_inputs_cast(call, args, kwargs)
    return call(args, kwargs)


@contextmanager
def without_casts(root: nn.Module) -> Iterator[None]:
    """For a module that holds its parameters in their own dtype."""
    found = [vars(module)[_CASTS] for module in root.modules() if _CASTS in vars(module)]
    active = [casts for casts in found if not casts.is_paused]
    for casts in active:
        casts.is_paused = True
    try:
        yield
    finally:
        for casts in active:
            casts.is_paused = False


def _first_dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, Tensor):
        return value.dtype if value.is_floating_point() else None
    for _, item in _entries(value):
        if (dtype := _first_dtype(item)) is not None:
            return dtype
    return None


def _cast(value: Any, dtype: torch.dtype, changes: list[_Change]) -> Any:
    replacement = _replacement(value, dtype, changes)
    return value if replacement is None else replacement


def _replacement(value: Any, dtype: torch.dtype, changes: list[_Change]) -> Any:
    """What takes a value's place, or `None` if it stays. Dynamo cannot ask `is` of containers."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else None
    replaced = {}
    for key, item in _entries(value):
        replacement = _replacement(item, dtype, changes)
        if replacement is not None:
            replaced[key] = item, replacement
    if not replaced:
        return None
    if isinstance(value, tuple):
        items = [replaced[i][1] if i in replaced else item for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, (list, MutableMapping)) and value.__dataclass_params__.frozen:
        return dataclasses.replace(value, **{key: new for key, (_, new) in replaced.items()})
    for key, (item, replacement) in replaced.items():
        _put(value, key, replacement)
        changes.append((value, item, replacement))
    return None


def _is_same(item: Any, replacement: Any) -> bool:
    """Whether two values hold the very same tensors. A replacement has at least one."""
    if isinstance(item, Tensor) or isinstance(replacement, Tensor):
        return isinstance(item, Tensor) and isinstance(replacement, Tensor) and item is replacement
    ours, theirs = _entries(item), _entries(replacement)
    return len(ours) == len(theirs) and all(
        _is_same(first, second) for (_, first), (_, second) in zip(ours, theirs, strict=True)
    )


def _entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if isinstance(value, MutableMapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def _put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, (list, MutableMapping)):
        container[key] = item
    else:
        setattr(container, key, item)
