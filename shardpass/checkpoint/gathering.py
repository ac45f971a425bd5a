"""Whole tensors from shards of any placement, on the host."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.sharding.boxes import Box, local_box, local_part

from .coordinator import Coordinator, operation
from .meta import refuse_meta
from .names import plain_name
from .shares import digest_of, require_one_tensor


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's state as plain CPU tensors on the first rank, and `{}` on the others.

    Every rank calls this. The tensors are copies; tied weights share one.
    """
    with operation(model, "full_state_dict") as coordinator:
        entries = model.state_dict(keep_vars=True)
        refuse_meta(entries)
        wholes: dict[int, Any] = {}
        for name, value in entries.items():
            if id(value) in wholes:
                continue
            if isinstance(value, DTensor):
                wholes[id(value)] = gather(coordinator, name, local_part(value), value)
            elif coordinator.is_leader and isinstance(value, Tensor):
                wholes[id(value)] = value.detach().to("cpu", copy=True)
            elif coordinator.is_leader:
                wholes[id(value)] = copy.deepcopy(value)
    if not coordinator.is_leader:
        return {}
    return {plain_name(name): wholes[id(value)] for name, value in entries.items()}


def gather(
    coordinator: Coordinator, name: str, local: Tensor, layout: DTensor, to_all: bool = False
) -> Tensor:
    """The whole of a tensor that is split like `layout`. Empty but on the leader, or `to_all`."""
    box = local_box(layout)
    # Whatever can fail comes before the round, after which the ranks count on each other.
    shape = layout.shape if coordinator.is_leader or to_all else (0,)
    whole = torch.empty(shape, dtype=local.dtype, device="cpu")
    part = torch.empty(box.sizes, dtype=local.dtype, device="cpu").copy_(local)
    digest = digest_of(part) if layout.device_mesh.size() < coordinator.size else None
    senders: dict[Box, int] = {}

    def choose_senders(reports: list[Any]) -> list[bool]:
        require_one_tensor(name, layout.shape, {(Box.of(*box), of) for box, of in reports})
        for peer, (theirs, _) in enumerate(reports):
            senders.setdefault(Box.of(*theirs), peer)
        return [peer in senders.values() for peer in range(coordinator.size)]

    coordinator.require_same([name, list(layout.shape), str(local.dtype)], "the tensor to gather")
    is_sender = coordinator.decide((box, digest), choose_senders)
    if coordinator.is_leader:
        for theirs, peer in senders.items():
            if peer:
                part = whole.new_empty(theirs.sizes)
                coordinator.receive(part, peer)
            theirs.view(whole).copy_(part)
        for peer in range(1, coordinator.size) if to_all else ():
            coordinator.send(whole, peer)
    else:
        if is_sender:
            coordinator.send(part, 0)
        if to_all:
            coordinator.receive(whole, 0)
    coordinator.check()
    return whole
