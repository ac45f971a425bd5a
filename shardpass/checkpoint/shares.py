"""What each rank has to save, and which of it each writes, so that nothing is written twice."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from shardpass.passes.errors import ShardpassError
from shardpass.sharding.boxes import Box, local_box, local_part

from .index import Item
from .meta import refuse_meta
from .names import plain_name
from .objects import to_bytes
from .optimizers import Optimizers, state_by_name
from .tree import EXTRA, MODEL, OPTIMIZER, RANKS, KeyPath, flatten, key_of


class Offer(NamedTuple):
    """A `Part` as the leader learns of it."""

    path: KeyPath
    dtype: str | None
    shape: tuple[int, ...]
    box: Box
    is_sharded: bool
    #: `None` where a mesh of all the ranks says who has the same values.
    digest: str | None


class Part(NamedTuple):
    """What this rank holds of one value."""

    path: KeyPath
    value: Tensor | bytes
    shape: tuple[int, ...]
    box: Box
    #: Of a DTensor; 0 for a value that each rank holds for itself.
    mesh_size: int = 0

    def offer(self, ranks: int) -> Offer:
        value = self.value
        dtype = str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None
        digest = digest_of(value) if self.mesh_size < ranks else None
        return Offer(self.path, dtype, self.shape, self.box, self.mesh_size > 0, digest)

    def snapshot(self) -> Part:
        if isinstance(self.value, Tensor):
            return self._replace(value=host_copy(self.value))
        return self


def parts_of(model: nn.Module, optimizer: Optimizers, extra: Any) -> list[Part]:
    weights = {plain_name(name): value for name, value in model.state_dict().items()}
    refuse_meta(weights)
    leaves = list(flatten(weights, (MODEL,)))
    if optimizer is not None:
        leaves += flatten(state_by_name(model, optimizer), (OPTIMIZER,))
    parts = [part_of(path, value) for path, value in leaves]
    if extra is not None:
        parts.append(object_part((EXTRA,), extra))
    return parts


def part_of(path: KeyPath, value: Any) -> Part:
    if isinstance(value, DTensor):
        if any(placement.is_partial() for placement in value.placements):
            settled = [Replicate() if p.is_partial() else p for p in value.placements]
            value = value.redistribute(placements=settled)
        ranks = value.device_mesh.size()
        return Part(path, local_part(value), tuple(value.shape), local_box(value), ranks)
    is_plain = type(value) in (Tensor, nn.Parameter)
    if is_plain and value.layout == torch.strided and not value.is_quantized:
        return Part(path, value.detach(), tuple(value.shape), Box.whole(value.shape))
    return object_part(path, value)


def object_part(path: KeyPath, value: Any) -> Part:
    return Part(path, to_bytes(value, key_of(path)), (), Box.whole(()))


def host_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def digest_of(value: Tensor | bytes) -> str:
    raw: Any = (
        host_copy(value).view(-1).view(torch.uint8).numpy() if isinstance(value, Tensor) else value
    )
    return hashlib.sha256(raw).hexdigest()


def require_one_tensor(key: str, shape: Sequence[int], parts: set[tuple[Box, str | None]]) -> None:
    """Ranks in different meshes may hold different tensors under one name, as experts are held."""
    if sum(box.numel for box, _ in parts) > math.prod(shape):
        raise ShardpassError(
            f"{key!r} differs between groups of ranks, and only one group's values would be kept. "
            "Pass the module that has it in a call of its own, as in save(path, model.experts), "
            "and an nn.ModuleDict of the other modules in another. Or make it one DTensor that "
            "is split over all those groups."
        )


class Division:
    """The leader's account of a save."""

    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self.sharded: list[str] = []
        self.absent: dict[str, list[str]] = {}

    def divide(self, reports: list[Any]) -> list[list[tuple[int, KeyPath]]]:
        """For each rank, the numbers of the offers that it writes, and under which paths."""
        offers = [
            [Offer(tuple(p), t, tuple(shape), Box.of(*box), *rest) for p, t, shape, box, *rest in r]
            for r in reports
        ]
        first = {offer.path: offer for offer in offers[0]}
        self.sharded = [key_of(offer.path) for offer in offers[0] if offer.is_sharded]
        shares: list[list[tuple[int, KeyPath]]] = [[] for _ in offers]
        holders: dict[tuple[KeyPath, Box], list[tuple[int, int]]] = {}
        contents: dict[KeyPath, set[tuple[Box, str | None]]] = {}
        for rank, own in enumerate(offers):
            _check_same_shards(offers[0], own, rank)
            if lacking := first.keys() - {offer.path for offer in own}:
                self.absent[str(rank)] = sorted(map(key_of, lacking))
            for number, offer in enumerate(own):
                if offer.is_sharded:
                    holders.setdefault((offer.path, offer.box), []).append((rank, number))
                    contents.setdefault(offer.path, set()).add((offer.box, offer.digest))
                    if not rank:
                        self._add(offer.path, offer)
                elif not rank or offer != first.get(offer.path):
                    path = (RANKS, str(rank), *offer.path) if rank else offer.path
                    self._add(path, offer)
                    shares[rank].append((number, path))
        for path, parts in contents.items():
            require_one_tensor(key_of(path), first[path].shape, parts)
        written = [0] * len(offers)
        for (path, box), replicas in holders.items():
            rank, number = min(replicas, key=lambda replica: written[replica[0]])
            written[rank] += box.numel
            shares[rank].append((number, path))
        return shares

    def _add(self, path: KeyPath, offer: Offer) -> None:
        key = key_of(path)
        if key in self.items:
            raise ShardpassError(f"Two values would be saved as {key!r}. Rename one.")
        self.items[key] = Item(path, vars(torch)[offer.dtype] if offer.dtype else None, offer.shape)


def _check_same_shards(first: list[Offer], other: list[Offer], rank: int) -> None:
    ours, theirs = (
        {(key_of(o.path), o.dtype, o.shape) for o in offers if o.is_sharded}
        for offers in (first, other)
    )
    if ours != theirs:
        key, dtype, shape = min(ours ^ theirs)
        raise ShardpassError(
            f"Only one of ranks 0 and {rank} has {key!r} of shape {shape} and {dtype}. Pass the "
            "same model and optimizer on every rank."
        )
