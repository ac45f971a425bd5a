"""What bitsandbytes and PEFT do to a 4-bit weight besides computing with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardpass.sharding.quantized import is_four_bit

from .entries import Entry
from .whole import gathered


def adapt_four_bit_layers(root: nn.Module) -> None:
    for module in root.modules():
        if _has_four_bit_shard(module):
            # In evaluation, some CPUs would give the whole weight another shape for good.
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.register_load_state_dict_pre_hook(_load_scales)
        elif _has_four_bit_shard(getattr(module, "base_layer", None)):
            for entry in (vars(module).get(name) for name in ("merge", "unmerge")):
                if isinstance(entry, Entry):
                    entry.shadowed = partial(_requantize, module, entry.__wrapped__)


def _has_four_bit_shard(module: Any) -> bool:
    own = module.named_parameters(recurse=False) if isinstance(module, nn.Module) else ()
    return any(n == "weight" and isinstance(p, DTensor) and is_four_bit(p) for n, p in own)


def _requantize(layer: Any, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """PEFT makes a new parameter of the merged weight. Its values go into the shards instead."""
    base, shard = layer.base_layer, layer.base_layer.weight
    if not isinstance(shard, DTensor):
        return method(*args, **kwargs)
    with gathered(layer, writeback=True):
        whole = base.weight
        method(*args, **kwargs)
        merged, base.weight = base.weight, whole
        whole.data.copy_(merged.data)
    _set_scales(base, merged.quant_state)


def _load_scales(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """bitsandbytes puts them in a `state_dict()`, but does not take them from one."""
    keys = [key for key in state if key.startswith(f"{prefix}weight.")]
    if keys:
        saved, old = {key: state.pop(key).clone() for key in keys}, module.weight.quant_state
        _set_scales(module, type(old).from_dict(saved, old.absmax.device))


def _set_scales(module: Any, quant_state: Any) -> None:
    module.quant_state = module.weight.quant_state = quant_state
