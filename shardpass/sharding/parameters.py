"""Replace a model's parameters with DTensor shards of the first rank's values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as Split

from shardpass import compat
from shardpass.passes.estimates.traffic import shard_bytes
from shardpass.passes.ir.plan import Plan, Unit, Weight
from shardpass.runtime.consensus.agreement import WRITE, Request
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.pinned import PinnedArena
from shardpass.runtime.shards import Shard, own_slice

from . import unread
from .common_start import start_alike
from .experts import own_part_index
from .mesh import shard_dim
from .subclasses import plain_parts
from .tensor_parallel import own_part, placement_over

#: Each gives the tensors that a parameter of this name carries and that all ranks need, by name.
ATTACHED_TENSORS: list[Callable[[str, Any], dict[str, Tensor]]] = []
#: By id, the parameters that are shards already, and that stay so in a new sharded model.
KEPT: dict[int, tuple[Weight, Shard]] = {}
Slot = tuple[Any, Any]  # a dict or a list, and the key under which it holds a parameter


def shard_of(full: Tensor, dim: int, mesh: DeviceMesh, pinned: PinnedArena | None) -> DTensor:
    """This rank's shard of a plain tensor, or of one that tensor parallelism has split."""
    over = shard_dim(mesh)
    part = own_slice(own_part(full).detach(), dim, mesh.get_local_rank(over), mesh.size(over))
    local = part.to(part.device, copy=True, memory_format=torch.contiguous_format)
    if pinned and not local.is_meta:
        local = pinned.copy_of(local)
    placements: list[Placement] = [*[Replicate()] * over, Split(dim) if full.ndim else Replicate()]
    if isinstance(full, DTensor):
        placements[-1] = placement_over(full, dim) if full.ndim else Replicate()
        placements += full.placements
        mesh = compat.joined_mesh(mesh, full.device_mesh)
    # Laid out on the meta device, since `from_local` would move an offloaded shard to the mesh's.
    like = torch.empty(full.shape, dtype=local.dtype, device="meta")
    hollow = like.new_empty(local.shape)
    layout = DTensor.from_local(hollow, mesh, placements, shape=like.shape, stride=like.stride())
    return compat.dtensor_like(local, layout)


def slots_of(module: nn.Module) -> Iterator[Slot]:
    """Where a module itself holds parameters: its table, and plain lists such as an RNN's."""
    table = compat.parameter_table(module)
    yield from ((table, key) for key in table)
    for value in vars(module).values():
        if type(value) is list:
            yield from (
                (value, i) for i, item in enumerate(value) if isinstance(item, nn.Parameter)
            )


@torch.no_grad()
def shard_parameters(
    model: nn.Module,
    plan: Plan,
    mesh: DeviceMesh,
    group: Group,
    ignored: Collection[int],
) -> dict[nn.Parameter, Shard]:
    """Shard in place, and return each shard by the parameter that it replaced.

    The model changes only after the last collective, so a failure leaves it as it was.
    """
    device = group.link.pool.device

    def from_first_rank(tensor: Tensor, unit: str, source: int = 0) -> Tensor:
        if tensor.is_meta:
            return tensor
        if id(tensor) in staged:
            value = staging[: staged[id(tensor)]].view(tensor.dtype).view(tensor.shape)
            if group.position == source:
                value.copy_(unread.reader_of(tensor)())
        else:
            value = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
        for plain in plain_parts(value):
            group.broadcast(plain, source, Request(WRITE, unit=unit))
        return value

    params = dict(model.named_parameters())
    shards = {}
    planned = [(unit, weight) for unit in plan.units for weight in unit.weights]
    weights = [(unit, weight) for unit, weight in planned if id(params[weight.name]) not in KEPT]
    placed = {w.name: own_part_index(params[w.name]) for _, w in weights if w.parts > 1}  # type: ignore[arg-type]
    report = group.ranks[group.position], placed
    of_rank = dict(group.share(report, Request(WRITE))) if placed else {}
    offloaded = (weight for unit, weight in weights if unit.options.offload)
    pinned = PinnedArena(sum(shard_bytes(weight, plan.world_size) for weight in offloaded))
    # One weight after another passes here. A copy of each would leave holes between the shards.
    olds = (params[weight.name] for _, weight in weights)
    staged = {id(old): old.nbytes for old in olds if _is_plain(old)}
    staging = torch.empty(max(staged.values(), default=0), dtype=torch.uint8, device=device)
    for unit, weight in weights:
        name, holders = weight.name, tuple[int, ...]()
        old, part = params[name], own_part(params[name])
        spec = compat.spec_of(old) if isinstance(old, DTensor) else None
        if name in placed:
            holders = tuple(of_rank[rank][name] for rank in group.shard_ranks)
            firsts = [of_rank[rank][name] for rank in group.ranks].index
            full = torch.cat(
                [from_first_rank(part, unit.name, firsts(n)) for n in range(weight.parts)]
            )
        else:
            full = from_first_rank(part, unit.name)
            full = full if spec is None else compat.dtensor_with(full, spec)
        home = pinned if unit.options.offload and device.type != "cpu" else None
        new = nn.Parameter(shard_of(full, weight.dim, mesh, home), old.requires_grad)
        carry_over(old, new)
        shards[old] = Shard(
            name,
            unit.name,
            new,
            group.link.size,
            spec,
            tuple(part.shape),
            dim=weight.dim,
            holders=holders,
        )
    buffers = {n: (b, from_first_rank(b, "")) for n, b in shared_buffers(model, ignored).items()}
    unplaced = {s.name: (old, s.param) for old, s in shards.items() if s.name not in placed}
    start_alike(model, mesh, unplaced | buffers)

    _replace(model, {id(old): shard.param for old, shard in shards.items()})
    for buffer, value in buffers.values():
        buffer.data = value
    for param in model.parameters():  # the ignored ones, which Dynamo would meet
        unread.read(param)

    def in_unit(unit: Unit, name: str) -> Shard:
        return replace(
            shards.get(params[name]) or KEPT[id(params[name])][1],
            name=name,
            unit=unit.name,
            precision=unit.options.mixed_precision or MixedPrecisionPolicy(),
            holder=weakref.ref(model.get_submodule(name.rpartition(".")[0])),
        )

    return {params[weight.name]: in_unit(unit, weight.name) for unit, weight in planned}


def _is_plain(param: nn.Parameter) -> bool:
    return not param.is_meta and type(unread.hollow_if_unread(param).data) is Tensor


def shared_buffers(model: nn.Module, ignored: Collection[int]) -> dict[str, Tensor]:
    """The buffers that start from the first rank's values."""
    buffers = dict(model.named_buffers())
    for name, param in model.named_parameters():
        if id(param) not in ignored:
            for attached in ATTACHED_TENSORS:
                buffers |= attached(name, param)
    return {
        name: buffer
        for name, buffer in buffers.items()
        if id(buffer) not in ignored and type(buffer) is Tensor and buffer.layout == torch.strided
    }


def carry_over(old: nn.Parameter, new: nn.Parameter) -> None:
    """Keep what users attached to a parameter."""
    # A tensor subclass keeps its own state, the unsharded weight included, in the same place.
    own = vars(unread.hollow_if_unread(old).detach())
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    for hook in compat.tensor_hooks(old).values():
        new.register_hook(hook)
    for hook in compat.accumulation_hooks(old).values():
        new.register_post_accumulate_grad_hook(hook)


def _replace(model: nn.Module, replacements: Mapping[int, nn.Parameter]) -> None:
    for module in model.modules():
        for holder, key in slots_of(module):
            holder[key] = replacements.get(id(holder[key]), holder[key])
