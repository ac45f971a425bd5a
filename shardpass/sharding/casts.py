"""Casts of a module's inputs and outputs. Dynamo traces them into the graph with the module.

Lists, dicts and dataclasses are changed in place, so that what the module adds to them reaches
the caller. Inputs get their own tensors back when the call ends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardpass import compat

_CASTS = "_shardpass_casts"
_Change = tuple[Any, Any, Any]  # a container, what it held, and what it holds now


class CastingForward:
    """Stands in a module's `__dict__` for its `forward`."""

    def __init__(self, module: nn.Module, policy: MixedPrecisionPolicy) -> None:
        self.module, self.shadowed = module, vars(module).get("forward")
        self.param_dtype, self.output_dtype = policy.param_dtype, policy.output_dtype
        self.casts_inputs = policy.cast_forward_inputs
        self.is_paused = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. `inspect.signature` follows this."""
        return self.shadowed or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return self._forward(args, kwargs)
        changes: list[_Change] = []
        try:
            if self.casts_inputs and self.param_dtype is not None:
                args, kwargs = _cast((args, kwargs), self.param_dtype, changes)
            output = self._forward_with_statistics(args, kwargs)
        finally:
            for container, before, after in changes:
                for key, item in _entries(container):
                    if _is_same(item, after):
                        _put(container, key, before)
        return output if self.output_dtype is None else _cast(output, self.output_dtype, [])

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


def add_casts(module: nn.Module, policy: MixedPrecisionPolicy) -> None:
    if policy.param_dtype is not None or policy.output_dtype is not None:
        casts = CastingForward(module, policy)
        vars(module).update({"forward": casts, _CASTS: casts})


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
