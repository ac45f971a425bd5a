"""The tensors in whatever a model returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from shardpass.compat import without_subclasses

_OPAQUE = (nn.Module, type, ModuleType, FunctionType, MethodType, str, bytes)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Looks through containers and plain objects, whether or not pytree knows them."""
    seen: set[int] = set()
    stack = [value]
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, _OPAQUE):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, Mapping):
            stack += item.values()
        elif isinstance(item, (list, tuple, set, frozenset)):
            stack += item
        else:
            stack += getattr(item, "__dict__", {}).values()
            stack += (getattr(item, slot, None) for slot in getattr(item, "__slots__", ()))


def nodes_of(value: Any) -> set[Any]:
    """Autograd's nodes for those tensors. Lazy logits would take the question for a user's."""
    with without_subclasses():
        return {tensor.grad_fn for tensor in tensors_in(value)} - {None}


def shapes_in(value: Any) -> tuple[int, ...]:
    return tuple(size for t in tensors_in(value) if not t.is_nested for size in t.shape)
