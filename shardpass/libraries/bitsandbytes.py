"""bitsandbytes holds a weight's integers as a parameter, with the scales in its `quant_state`."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass.errors import ShardpassError
from shardpass.passes.ir.plan import Plan
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard
from shardpass.torch_patches.unsharded_steps import step_unsharded
from shardpass.torch_patches.unsharded_values import unsharded_of


def check(model: nn.Module, plan: Plan) -> None:
    params = dict(model.named_parameters())
    for unit in plan.units:
        cast = getattr(unit.options.mixed_precision, "param_dtype", None)
        for name in unit.params:
            stored = params[name].dtype
            if cast and is_four_bit(params[name]) and stored.is_floating_point and stored != cast:
                raise ShardpassError(
                    f"{name!r} keeps its 4-bit codes as {stored}, and mixed_precision would round "
                    f"those to {cast}. Leave out bnb_4bit_quant_storage: any dtype can be sharded."
                )


def adapt(module: nn.Module) -> None:
    if has_four_bit_shard(module):
        # In evaluation, some CPUs would give the unsharded weight another shape for good.
        vars(module)["support_avx512bf16_for_cpu"] = False
        module.register_load_state_dict_pre_hook(_load_scales)
    if hasattr(module, "init_8bit_state") and isinstance(module.weight, DTensor):
        module.register_load_state_dict_pre_hook(_load_eight_bit_copy)


def step(optimizer: Optimizer, session: Session, shards: list[Shard]) -> None:
    # It finds the parameters that keep 32-bit state by their identity.
    optimizer.check_overrides()  # type: ignore[attr-defined]
    step_unsharded(optimizer, session, shards)


def is_four_bit(param: Any) -> bool:
    """Also true of the shard of one, which has its attributes."""
    return getattr(param, "quant_state", None) is not None and hasattr(param, "bnb_quantized")


def four_bit_scales(name: str, param: Any) -> dict[str, Tensor]:
    if not is_four_bit(param):
        return {}
    state = param.quant_state
    inner = vars(state.state2) if state.state2 else {}
    fields = {**vars(state), **{f"nested_{key}": value for key, value in inner.items()}}
    return {f"{name}.{key}": value for key, value in fields.items() if isinstance(value, Tensor)}


def four_bit_parameter(full: Tensor, shard: Any) -> nn.Parameter | None:
    """PEFT knows a 4-bit weight by its class."""
    if not is_four_bit(shard):
        return None
    param = sys.modules["bitsandbytes"].nn.Params4bit(full)
    vars(param).update(vars(shard))
    return param


def has_four_bit_shard(module: Any) -> bool:
    own = module.named_parameters(recurse=False) if isinstance(module, nn.Module) else ()
    return any(n == "weight" and isinstance(p, DTensor) and is_four_bit(p) for n, p in own)


def _load_scales(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """bitsandbytes puts them in a `state_dict()`, but does not take them from one."""
    keys = [key for key in state if key.startswith(f"{prefix}weight.")]
    if keys:
        saved, old = {key: state.pop(key).clone() for key in keys}, module.weight.quant_state
        set_scales(module, type(old).from_dict(saved, old.absmax.device))


def _load_eight_bit_copy(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """An 8-bit layer computes with an unsharded copy, which its first call moves to `state`."""
    weight, values = module.weight, state.get(f"{prefix}weight")
    if values is not None and not module.state.has_fp16_weights:
        values = unsharded_of(values) if isinstance(values, DTensor) else values
        weight.SCB = module.state.SCB if weight.SCB is None else weight.SCB
        weight.CB = values.detach().to(weight.SCB.device, copy=True)


def set_scales(module: Any, quant_state: Any) -> None:
    module.quant_state = module.weight.quant_state = quant_state
