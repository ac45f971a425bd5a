"""All that capture, sharding and the runtime know of other libraries.

None of those is imported here. `integrations` has the training frameworks, and `checkpoint` the
file formats.
"""

from __future__ import annotations

from torch import nn

from shardpass.capture.blockwise import AROUND_BLOCKS
from shardpass.capture.compiler import AROUND_CALLS
from shardpass.execution.entries import DECODING_METHODS
from shardpass.execution.unsharded import PARAMETER_CLASSES
from shardpass.passes.ir.plan import Plan
from shardpass.runtime.collectives.packed import FLOAT8_FORMATS
from shardpass.sharding.parameters import ATTACHED_TENSORS
from shardpass.torch_patches.unsharded_steps import QUANTIZING, STEPS, step_unsharded

from . import (
    bitsandbytes,
    peft,
    safetensors,
    torchao_float8,
    torchao_optimizers,
    transformers,
    transformers_cache,
    trl,
)

AROUND_BLOCKS += [transformers.collected_apart, transformers_cache.filled_afterwards]
AROUND_CALLS.append(trl.eager_head)
DECODING_METHODS.add("generate")
STEPS["transformers", "Adafactor.step"] = step_unsharded

ATTACHED_TENSORS.append(bitsandbytes.four_bit_scales)
PARAMETER_CLASSES.append(bitsandbytes.four_bit_parameter)
STEPS["bitsandbytes", "Optimizer8bit.step"] = bitsandbytes.step

FLOAT8_FORMATS.append(torchao_float8)
STEPS["torchao", "_AdamBase.step"] = torchao_optimizers.step
QUANTIZING.add(torchao_optimizers.step)


def check(model: nn.Module, plan: Plan) -> None:
    """Raise before anything is sharded, if a library could not work with this plan."""
    peft.check(model, plan)
    bitsandbytes.check(model, plan)


def adapt(model: nn.Module) -> None:
    safetensors.adapt()
    for module in model.modules():
        bitsandbytes.adapt(module)
        peft.adapt(module)
