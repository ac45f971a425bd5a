"""Keeps a block in one graph while transformers collects outputs from it, such as router logits.

Its hooks find their lists through a `ContextVar`, which Dynamo cannot read, and each block would
find them at another length. So a block gets empty lists, in the place that transformers itself uses
under `torch.compile`. These are its private names; without them the graph only breaks at the hook.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardpass.capture import compat


@contextmanager
def collected_apart(block: nn.Module, given: dict[Any, Any]) -> Iterator[None]:
    module = sys.modules.get("transformers.utils.output_capturing")
    collector: Any = getattr(module, "_active_collector", None)
    collected = collector.get() if hasattr(collector, "global_var") else None
    # The hook for hidden states counts them, and a checkpoint's recompute would collect nothing.
    if not collected or "hidden_states" in collected or compat.checkpoint_region()[0]:
        yield
        return
    own: Any = {key: [] if type(each) is list else each for key, each in collected.items()}
    before = collector.global_var, collector.compiling
    collector.global_var, collector.compiling = own, True
    try:
        yield
    finally:
        collector.global_var, collector.compiling = before
        for key, value in collected.items():
            if type(value) is list:
                value += own[key]
