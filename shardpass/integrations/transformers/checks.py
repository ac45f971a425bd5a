"""Arguments and models with which the Trainer would go wrong on shards."""

from __future__ import annotations

import os
import re
from typing import Any

import torch.distributed as dist
from torch import nn

from shardpass.passes.errors import ShardpassError

# Their kernels read a parameter's memory, they step on whole gradients during backward, or they
# keep plain tensors as state.
_UNSHARDABLE_OPTIMIZERS = re.compile(
    r"bnb|^paged_|^lion_|^ademamix|^adamw_8bit|galore|apollo|lomo|adafactor"
)


def check_arguments(args: Any) -> None:
    for name in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(args, name, None):
            raise ShardpassError(f"ShardpassTrainer shards the model itself. Leave out {name}=.")
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
        if os.environ.get(variable, "").lower() == "true":
            raise ShardpassError(
                f"ShardpassTrainer shards the model itself, and {variable} is set. Launch with "
                "torchrun, or with an Accelerate configuration for plain multi-device training."
            )
    launched = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    if int(launched) != args.world_size:
        raise ShardpassError(
            f"{launched} processes were launched, and the Trainer counts {args.world_size}, so "
            "each would train on all the data. On CPUs, set use_cpu=True."
        )
    if args.n_gpu > 1:
        raise ShardpassError(
            f"One process sees {args.n_gpu} GPUs, which the Trainer would use through "
            "DataParallel. Launch one process for each with torchrun, or make only one visible."
        )
    if args.save_on_each_node:
        raise ShardpassError(
            "save_on_each_node=True would leave each node a part of the checkpoint. Leave it out, "
            "and give all nodes an output_dir that they share."
        )
    optimizer = getattr(args.optim, "value", args.optim)
    if _UNSHARDABLE_OPTIMIZERS.search(optimizer):
        raise ShardpassError(
            f"optim={optimizer!r} needs whole, plain parameters. Use one that takes DTensors, "
            'such as "adamw_torch_fused".'
        )


def check_model(model: nn.Module) -> None:
    if getattr(model, "is_quantized", False):
        raise ShardpassError(
            "The model is quantized, and its packed weights cannot be split by rows. Load it "
            "without quantization_config."
        )
    is_spread = len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1
    if is_spread or getattr(model, "is_distributed_loading_by_transformers", False):
        raise ShardpassError(
            "transformers has already spread the model over devices. Load it without device_map "
            "or distributed_config; ShardpassTrainer places it."
        )
