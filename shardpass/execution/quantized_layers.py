"""What bitsandbytes and PEFT do to a quantized weight besides computing with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from shardpass.errors import ShardpassError
from shardpass.sharding.quantized import Assembly, is_four_bit
from shardpass.torch_patches.whole_values import whole_of

from .entries import Entry
from .whole import gathered


def adapt_quantized_layers(root: nn.Module) -> None:
    for module in root.modules():
        if _has_four_bit_shard(module):
            # In evaluation, some CPUs would give the whole weight another shape for good.
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.register_load_state_dict_pre_hook(_load_scales)
        if hasattr(module, "init_8bit_state") and isinstance(module.weight, DTensor):
            module.register_load_state_dict_pre_hook(_load_eight_bit_copy)
        base = getattr(module, "base_layer", None)
        merge = _requantize if _has_four_bit_shard(base) else _assembly_of(base) and _reassemble
        for entry in (vars(module).get(name) for name in ("merge", "unmerge")):
            if merge and isinstance(entry, Entry):
                entry.shadowed = partial(merge, module, entry.__wrapped__)


def _assembly_of(module: Any) -> Assembly | None:
    if isinstance(module, nn.Module) and parametrize.is_parametrized(module, "weight"):
        first = module.parametrizations.weight[0]  # type: ignore[union-attr, index]
        return first if isinstance(first, Assembly) else None
    return None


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


def _reassemble(layer: Any, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The same for a tensor subclass. PEFT works on a copy of the layer as it was before."""
    base = layer.base_layer
    parts = base.parametrizations.weight
    if not isinstance(parts.original0, DTensor):
        raise ShardpassError(
            "Adapters cannot be merged into quantized parts inside gathered(). Do it outside, on "
            "every rank."
        )
    with gathered(layer, writeback=True), torch.no_grad():
        plain: Any = object.__new__(parametrize.type_before_parametrizations(base))
        nn.Module.__init__(plain)
        vars(plain).update({k: v for k, v in vars(base).items() if type(v) in (int, bool, str)})
        plain.weight, plain.bias = nn.Parameter(base.weight, requires_grad=False), base.bias
        layer.base_layer = plain
        try:
            method(*args, **kwargs)
        finally:
            layer.base_layer = base
        for name, part in (
            *zip(parts[0].sharded, parts.parameters(), strict=True),
            *parts[0].named_buffers(),
        ):
            part.copy_(getattr(plain.weight, name))


def _load_scales(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """bitsandbytes puts them in a `state_dict()`, but does not take them from one."""
    keys = [key for key in state if key.startswith(f"{prefix}weight.")]
    if keys:
        saved, old = {key: state.pop(key).clone() for key in keys}, module.weight.quant_state
        _set_scales(module, type(old).from_dict(saved, old.absmax.device))


def _load_eight_bit_copy(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """An 8-bit layer computes with an unsharded copy, which its first call moves to `state`."""
    weight, values = module.weight, state.get(f"{prefix}weight")
    if values is not None and not module.state.has_fp16_weights:
        values = whole_of(values) if isinstance(values, DTensor) else values
        weight.SCB = module.state.SCB if weight.SCB is None else weight.SCB
        weight.CB = values.detach().to(weight.SCB.device, copy=True)


def _set_scales(module: Any, quant_state: Any) -> None:
    module.quant_state = module.weight.quant_state = quant_state
