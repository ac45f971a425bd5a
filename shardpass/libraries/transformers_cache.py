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

_INDEX = "layer_idx"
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
            # In place of the layer's copies, since backward keeps these anyway.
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
def filled_afterwards(block: nn.Module, kwargs: dict[str, Any]) -> Iterator[None]:
    dynamic = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
    names = [name for name, value in kwargs.items() if type(value) is dynamic]
    indices = {vars(m)[_INDEX] for m in block.modules() if _INDEX in vars(m)} if names else ()
    # A checkpoint's recompute would find the layer full.
    is_plain = len(names) == len(indices) == 1 and not compat.checkpoint_region()[0]
    if not (is_plain and _is_empty(kwargs[names[0]], *indices)):
        yield
        return
    kwargs[names[0]] = pending = _pending_class(dynamic)(kwargs[names[0]], *indices)
    yield
    pending.filled()


def _is_empty(real: Any, index: Any) -> bool:
    if getattr(real, "offloading", True) or index not in range(len(real.layers)):
        return False
    return type(real.layers[index]).__name__ in _PLAIN_LAYERS and not real.get_seq_length(index)
