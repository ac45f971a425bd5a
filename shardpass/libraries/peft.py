"""What PEFT does to a quantized weight besides computing with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from shardpass.errors import ShardpassError
from shardpass.execution.entries import Entry
from shardpass.execution.unsharded import gathered
from shardpass.passes.ir.plan import Plan
from shardpass.sharding.quantized import Assembly

from .bitsandbytes import has_four_bit_shard, is_four_bit, set_scales


def check(model: nn.Module, plan: Plan) -> None:
    params = dict(model.named_parameters())
    for path, module in model.named_modules():
        name, uses = f"{path}.base_layer.weight", vars(module).get("use_dora")
        # It dequantizes for DoRA in each forward, and only a weight of bitsandbytes' own class.
        has_dora = isinstance(uses, dict) and any(uses.values())
        if has_dora and name in plan.owner and is_four_bit(params[name]):
            raise ShardpassError(
                f"DoRA cannot read the sharded 4-bit weight {name!r}. Set use_dora=False, or pass "
                "the base layers in ignore=."
            )


def adapt(module: nn.Module) -> None:
    base = getattr(module, "base_layer", None)
    merge = _requantize if has_four_bit_shard(base) else _assembly_of(base) and _reassemble
    for entry in (vars(module).get(name) for name in ("merge", "unmerge")):
        if merge and isinstance(entry, Entry) and getattr(entry.shadowed, "func", 0) is not merge:
            entry.shadowed = partial(merge, module, entry.__wrapped__)


def _assembly_of(module: Any) -> Assembly | None:
    if isinstance(module, nn.Module) and parametrize.is_parametrized(module, "weight"):
        first = module.parametrizations.weight[0]  # type: ignore[union-attr, index]
        return first if isinstance(first, Assembly) else None
    return None


def _requantize(layer: Any, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """PEFT makes a new parameter of the merged weight. Its values go into the shards instead."""
    base, shard = layer.base_layer, layer.base_layer.weight
    if not isinstance(shard, DTensor):
        return method(*args, **kwargs)
    with gathered(layer, writeback=True):
        full = base.weight
        method(*args, **kwargs)
        merged, base.weight = base.weight, full
        full.data.copy_(merged.data)
    set_scales(base, merged.quant_state)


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
