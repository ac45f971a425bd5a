"""Lets transformers' blocks share a trace although each fills its own layer of a cache.

An empty layer only gives back the keys and values that it is handed. So a block gets a cache that
does the same without a look at the index, and the real one is filled when the block has returned.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.capture import compat

_MODULE, _INDEX = "transformers.cache_utils", "layer_idx"
_HARMLESS = ("transformers.", "shardpass.")
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class _Pending:
    """Any other use than one `update` of the block's own layer goes to the real cache."""

    def __init__(self, real: Any, index: int) -> None:
        vars(self).update(real=real, index=index, updates=[], uses=[])

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        is_own = torch.compiler.is_dynamo_compiling() and compat.is_attribute("layer_idx", _INDEX)
        if self.uses or not is_own:
            return self.filled().update(keys, values, layer_idx, *args, **kwargs)
        self.uses.append(True)
        self.updates.append((keys, values, args, kwargs))
        return keys, values

    def filled(self) -> Any:
        self.uses.append(True)
        if self.updates:
            keys, values, args, kwargs = self.updates.pop()
            self.real.update(keys, values, self.index, *args, **kwargs)
            if keys.requires_grad:  # then backward keeps these, and the layer's copies can go
                layer = self.real.layers[self.index]
                start = keys.shape[-2] - layer.keys.shape[-2]
                layer.keys, layer.values = keys[..., start:, :], values[..., start:, :]
        return self.real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.filled(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.filled(), name, value)


@cache
def _pending_class(real: type) -> type:
    return type(real.__name__, (_Pending, real), {})


@contextmanager
def filled_afterwards(block: nn.Module, given: dict[Any, Any]) -> Iterator[None]:
    dynamic = getattr(sys.modules.get(_MODULE), "DynamicCache", None)
    places = [place for place, value in given.items() if type(value) is dynamic]
    # A checkpoint's recompute would find the layer full.
    index = _index_of(block) if len(places) == 1 and not compat.checkpoint_region()[0] else None
    if index is None or not _gives_back(given[places[0]], index):
        yield
        return
    given[places[0]] = pending = _pending_class(dynamic)(given[places[0]], index)
    yield
    # The block may have returned or kept it, so it becomes an ordinary cache with the same state.
    object.__setattr__(pending, "__dict__", vars(pending.filled()))
    object.__setattr__(pending, "__class__", dynamic)


def _index_of(block: nn.Module) -> Any:
    """`None` if it has several, or a hook that might look at the real cache too early."""
    modules = list(block.modules())
    hooks = (hook for module in modules for hook in compat.call_hooks(module))
    if not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS) for hook in hooks):
        return None
    indices = {vars(module)[_INDEX] for module in modules if _INDEX in vars(module)}
    return indices.pop() if len(indices) == 1 else None


def _gives_back(real: Any, index: Any) -> bool:
    """Whether the layer is empty, and no patch, say to quantize, has replaced an `update`."""
    if getattr(real, "offloading", True) or index not in range(len(real.layers)):
        return False
    layer = real.layers[index]
    if type(layer).__name__ not in _PLAIN_LAYERS or real.get_seq_length(index):
        return False
    homes = (getattr(each.update, "__globals__", {}).get("__name__") for each in (real, layer))
    return all(home == _MODULE for home in homes)
