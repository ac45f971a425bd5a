"""Arguments with which the Trainer would go wrong on shards."""

from __future__ import annotations

import os
import re
from typing import Any

import torch.distributed as dist

from shardpass.errors import ShardpassError

# They project unsharded gradients, or step on them during backward.
_UNSHARDABLE_OPTIMIZERS = re.compile("galore|apollo|lomo")


def check_arguments(args: Any) -> None:
    for name in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(args, name, None):
            raise ShardpassError(
                f"ShardpassTrainer shards the model itself. Leave out {name}=. Under shardpass run "
                "or exec, fsdp= and deepspeed= may stay."
            )
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
        if os.environ.get(variable, "").lower() == "true":
            raise ShardpassError(
                f"ShardpassTrainer shards the model itself, and {variable} is set. Launch with "
                "shardpass run or exec, which take that configuration as options."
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
            f"optim={optimizer!r} needs unsharded, plain parameters. Use one that takes DTensors, "
            'such as "adamw_torch_fused".'
        )
