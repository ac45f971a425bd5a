"""The ways to train on several ranks that the benchmark compares."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy

from shardpass import shard_compile
from shardpass.demo.baseline import blocks_of, fsdp2
from shardpass.demo.training import Parallelize

from . import ablations

BASELINE = "fsdp2"
#: The limit of speed. Each rank learns only its own data, so its losses are not compared.
LIMIT = "no-communication"


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _fsdp1(model: nn.Module) -> nn.Module:
    # It would list every weight of every block that is partly frozen.
    warnings.filterwarnings("ignore", ".* has both parameters with requires_grad")
    blocks = set(blocks_of(model))
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=CustomPolicy(blocks.__contains__),
        device_id=_device_of(model),
        # Its default refuses a block in which only some weights are frozen.
        use_orig_params=not all(param.requires_grad for param in model.parameters()),
    )


def _fsdp2_compiled(model: nn.Module) -> nn.Module:
    for block in blocks_of(model):
        block.compile()
    return fsdp2(model)


def simplefsdp_source() -> Path | None:
    try:
        distribution = importlib.metadata.distribution("torchtitan")
    except importlib.metadata.PackageNotFoundError:
        return None
    path = Path(str(distribution.locate_file("torchtitan/experiments/simple_fsdp/simple_fsdp.py")))
    return path if path.exists() else None


def _simplefsdp(model: nn.Module) -> nn.Module:
    # This one file needs only torch, while importing its package needs all of torchtitan's stack.
    spec = importlib.util.spec_from_file_location("simple_fsdp", simplefsdp_source())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    mesh = init_device_mesh(_device_of(model).type, (dist.get_world_size(),))
    module.data_parallel(model, mesh, mode="fully_shard")
    for param in model.parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(_average_summed_gradient)
    return model


def _average_summed_gradient(param: Tensor) -> None:
    assert param.grad is not None
    param.grad.div_(dist.get_world_size())


CONTENDERS: dict[str, Parallelize] = {
    "shardpass": shard_compile,
    "shardpass-ample": partial(shard_compile, memory_budget="1024GiB"),
    "shardpass-inductor": partial(shard_compile, backend="inductor"),
    "shardpass-experts": lambda model: shard_compile(model, expert_parallel=dist.get_world_size()),
    BASELINE: fsdp2,
    "fsdp2-keep": partial(fsdp2, reshard_after_forward=False),
    "fsdp2-compiled": _fsdp2_compiled,
    "fsdp1": _fsdp1,
    "ddp": nn.parallel.DistributedDataParallel,
    "simplefsdp": _simplefsdp,
    LIMIT: lambda model: model,
    "without-transport": ablations.without_transport,
    "without-shared-memory": ablations.without_shared_memory,
    "without-buffer-reuse": ablations.without_buffer_reuse,
    "without-bucketing": ablations.without_bucketing,
    "without-prefetch": ablations.without_prefetch,
}
