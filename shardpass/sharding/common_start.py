"""Under tensor parallelism, the ranks of a group hold copies of all that it has not split.

Those copies get the same gradients and are never compared again, so they must start alike.
"""

from __future__ import annotations

import operator
import zlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of

from .mesh import device_of
from .subclasses import plain_parts
from .tensor_parallel import own_part

#: For each model with tensor parallelism: its data-parallel mesh, and those that split it.
_models: WeakKeyDictionary[nn.Module, tuple[DeviceMesh, list[DeviceMesh]]] = WeakKeyDictionary()


def start_alike(
    model: nn.Module, mesh: DeviceMesh, tensors: Mapping[str, tuple[Tensor, Tensor]]
) -> None:
    """`tensors` has each parameter and buffer as it was, and the new tensor to overwrite."""
    # By name, since ranks with uneven parts may have other units, in another order.
    pairs = dict(sorted(tensors.items()))
    split = (old for old, _ in pairs.values() if isinstance(old, DTensor))
    meshes = list(dict.fromkeys(old.device_mesh for old in split))
    if not meshes:
        return
    _models[model] = mesh, meshes
    pairs = {name: (old, new) for name, (old, new) in pairs.items() if not old.is_meta}
    if not pairs:
        return
    groups, device = [group for each in meshes for group in each.get_all_groups()], device_of(mesh)
    plain = {name: old for name, (old, _) in pairs.items() if not isinstance(old, DTensor)}
    for group in groups:
        _check_same(repr([(name, t.shape, t.dtype) for name, t in plain.items()]), group, mesh)
    _refuse_own_splits(plain, groups, mesh)
    for old, new in pairs.values():
        for group in _replicating(old) if isinstance(old, DTensor) else groups:
            for part in plain_parts(own_part(new)):
                _broadcast(part, group, device)


def meshes_of_copies(tensor: DTensor) -> list[DeviceMesh]:
    """Beside its own mesh, where the parameter with this memory has copies."""
    for model, (mesh, meshes) in _models.items():
        if tensor.device_mesh == mesh:
            shards = (param for param in model.parameters() if isinstance(param, DTensor))
            if any(compat.share_memory(local_of(shard), local_of(tensor)) for shard in shards):
                return meshes
    return []


def _refuse_own_splits(
    plain: Mapping[str, Tensor], groups: list[dist.ProcessGroup], mesh: DeviceMesh
) -> None:
    """Only other seeds explain values that differ, and then no drawn parameter is the same."""
    sums, is_drawn = [], []
    for tensor in plain.values():
        part = next(plain_parts(tensor.detach())).flatten()
        sums.append(zlib.crc32(part.cpu().contiguous().view(torch.uint8).numpy().data))
        is_drawn.append(isinstance(tensor, nn.Parameter) and bool((part != part[:1]).any()))
    ours = [torch.initial_seed() % 2**48, *sums]
    extremes = torch.tensor([ours, [-each for each in ours]])
    seeds_differ, *differs = (_largest(extremes, groups, mesh).sum(0) > 0).tolist()
    is_built_alike = not seeds_differ or any(map(operator.gt, is_drawn, differs))
    suspects = torch.tensor([is_built_alike and each for each in differs], dtype=torch.int32)
    for name, is_suspect in zip(
        plain, _largest(suspects, [*groups, *mesh.get_all_groups()], mesh).tolist(), strict=True
    ):
        if is_suspect:
            raise ShardpassError(
                f"The plain tensor {name!r} differs among tensor-parallel ranks that were "
                "otherwise built alike. If it is a copy, build it with the same seed on all. "
                "If you have split it yourself, make it a DTensor, or pass it in ignore=."
            )


def _largest(values: Tensor, groups: list[dist.ProcessGroup], mesh: DeviceMesh) -> Tensor:
    values = values.to(device_of(mesh))
    for group in groups:
        dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values


def _replicating(tensor: DTensor) -> list[dist.ProcessGroup]:
    pairs = zip(tensor.device_mesh.get_all_groups(), tensor.placements, strict=True)
    return [group for group, placement in pairs if placement.is_replicate()]


def _broadcast(part: Tensor, group: dist.ProcessGroup, device: torch.device) -> None:
    if part.numel():
        value = part.to(device)  # an offloaded shard is not there
        dist.broadcast(value.view(-1).view(torch.uint8), group=group, group_src=0)
        part.copy_(value)


def _check_same(description: str, group: dist.ProcessGroup, mesh: DeviceMesh) -> None:
    fingerprint = zlib.crc32(description.encode())
    if _largest(torch.tensor([fingerprint, -fingerprint]), [group], mesh).sum():
        raise ShardpassError(
            f"The tensor-parallel ranks {dist.get_process_group_ranks(group)} differ in the names, "
            "shapes or dtypes of their plain parameters and buffers, which are copies of each "
            "other. Make a tensor that you have split yourself a DTensor, or pass it in ignore=."
        )
