"""safetensors writes a tensor from its address, and a sharded tensor has none."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from shardpass.torch_patches.pickling import plain_copy
from shardpass.torch_patches.shard_tensor import ShardTensor


@cache
def adapt() -> None:
    """Scripts import `save_file` by name, so this is a private helper of it. Else it raises."""
    from safetensors import torch as library

    if stock := getattr(library, "_flatten_as_ptr", None):

        @wraps(stock)
        def flatten(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(tensors, dict):
                items = tensors.items()
                tensors = {k: plain_copy(v) if isinstance(v, ShardTensor) else v for k, v in items}
            return stock(tensors, *args, **kwargs)

        library._flatten_as_ptr = flatten
