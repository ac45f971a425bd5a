"""Meshes over four ranks, made once in each rank's process."""

from functools import cache

from ranks import DEVICE
from torch.distributed.device_mesh import init_device_mesh


@cache
def hybrid_mesh(replicas=2):
    return init_device_mesh(
        DEVICE, (replicas, 4 // replicas), mesh_dim_names=("replicate", "shard")
    )


@cache
def dp_tp_mesh():
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
