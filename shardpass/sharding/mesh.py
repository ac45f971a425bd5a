"""The mesh to shard over: the user's, checked, or one over all ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import backend_of

from .launch import start_process_group


def resolve_mesh(mesh: Any, model: nn.Module) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            start_process_group()
        return init_device_mesh(default_device_type(model), (dist.get_world_size(),))
    if not isinstance(mesh, DeviceMesh):
        raise ShardpassError(
            f"mesh is a {type(mesh).__name__}. Pass a DeviceMesh, as init_device_mesh makes it, "
            "or None for all ranks."
        )
    if mesh.ndim > 2:
        raise ShardpassError(
            f"mesh has {mesh.ndim} dimensions. Pass only the data-parallel part: one to shard "
            'over, as in mesh["dp"], or two, as in mesh["replicate", "shard"].'
        )
    if any(bool((mesh.mesh.diff(dim=dim) < 0).any()) for dim in range(mesh.ndim)):
        # A process group sorts its ranks, and DTensor would then disagree with it about rows.
        raise ShardpassError(
            f"mesh has the ranks {mesh.mesh.tolist()}. They must ascend along each dimension."
        )
    if mesh.get_coordinate() is None:
        raise ShardpassError(
            f"Rank {dist.get_rank()} is not in the mesh, which has ranks {mesh.mesh.tolist()}. "
            "Call shard_compile only on those."
        )
    return mesh


def shard_dim(mesh: DeviceMesh) -> int:
    """The dimension that splits parameters. One before it replicates them."""
    return mesh.ndim - 1


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(
        mesh.device_type, torch.get_device_module(mesh.device_type).current_device()
    )


def default_device_type(model: nn.Module) -> str:
    """Where the model is, if that is an accelerator; else the one that the ranks can talk on."""
    for param in model.parameters():
        if param.device.type not in ("cpu", "meta"):
            return param.device.type
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    world = dist.group.WORLD
    if accelerator and world and backend_of(world, accelerator.type) not in ("", "gloo"):
        return accelerator.type
    return "cpu"
