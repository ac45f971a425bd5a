"""Which rank writes what, so that nothing is written twice.

The leader never sees each rank's part of each tensor. Ranks compare their values with the leader's
themselves, and report one box for all DTensors of a kind: those with one shape and one layout.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import Box

from .coordinator import ByRank, Coordinator
from .index import Item
from .shares import Part, digest_of
from .tree import RANKS, KeyPath, key_of


class Offer(NamedTuple):
    """A `Part` as other ranks learn of it."""

    path: KeyPath
    dtype: str | None
    shape: tuple[int, ...]
    #: A DTensor has a kind, named by the first key in it. Any other value has a digest.
    kind: str | None
    digest: str | None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Offer:
        return cls(tuple(fields[0]), fields[1], tuple(fields[2]), *fields[3:])


@dataclass
class Division:
    #: What this rank writes, under the paths that it is saved at.
    parts: list[Part] = field(default_factory=list)
    # The leader's account of the whole save.
    items: dict[str, Item] = field(default_factory=dict)
    sharded: list[str] = field(default_factory=list)
    absent: dict[str, list[str]] = field(default_factory=dict)

    def assign(self, first: list[Offer], reports: list[Any]) -> list[dict[str, tuple[int, int]]]:
        """For each rank and kind: its place among the ranks with the same box, and their number."""
        self.sharded = [key_of(offer.path) for offer in first if offer.kind]
        self.absent = {str(at): r["absent"] for at, r in enumerate(reports) if r["absent"]}
        turns: list[dict[str, tuple[int, int]]] = [{} for _ in reports]
        boxes: dict[str | None, list[Box]] = {}
        for offer in (offer for offer in first if offer.kind == key_of(offer.path)):
            kind, holders, contents = key_of(offer.path), dict[Box, list[int]](), set()
            for rank, report in enumerate(reports):
                (offsets, sizes), digest = report["kinds"][kind]
                holders.setdefault(box := Box(tuple(offsets), tuple(sizes)), []).append(rank)
                contents.add((box, digest))
            _require_one_tensor(kind, offer.shape, [box for box, _ in contents])
            for ranks in holders.values():
                for place, rank in enumerate(ranks):
                    turns[rank][kind] = place, len(ranks)
            boxes[kind] = _pieces(offer, list(holders))
        for offer in (*first, *(Offer.from_json(o) for r in reports for o in r["differing"])):
            if (key := key_of(offer.path)) in self.items:
                raise ShardpassError(f"Two values would be saved as {key!r}. Rename one.")
            own = boxes[offer.kind] if offer.kind else _pieces(offer, [Box.whole(offer.shape)])
            dtype = vars(torch)[offer.dtype] if offer.dtype else None
            self.items[key] = Item(offer.path, dtype, offer.shape, own)
        return turns


def divide(coordinator: Coordinator, parts: list[Part]) -> Division:
    division, offers = Division(), offers_of(parts, coordinator.size)
    first = list(map(Offer.from_json, coordinator.from_leader(offers)))
    _check_same_shards(first, offers, coordinator.index)
    report = report_of(parts, offers, first, coordinator.index, coordinator.size)
    turns = coordinator.decide(report, lambda reports: ByRank(division.assign(first, reports)))
    numbers = {offer.path: number for number, offer in enumerate(first)}
    differing = {offer.path[2:]: offer.path for offer in report["differing"]}
    for part, offer in zip(parts, offers, strict=True):
        if offer.kind:
            place, replicas = turns[offer.kind]
            if numbers[part.path] % replicas == place:
                division.parts.append(part)
        elif coordinator.is_leader or part.path in differing:
            division.parts.append(part._replace(path=differing.get(part.path, part.path)))
    return division


def offers_of(parts: list[Part], ranks: int) -> list[Offer]:
    def likeness(part: Part) -> Any:
        """Where a mesh lacks some ranks, each tensor's values have to be compared."""
        return part.path if _is_partial(part, ranks) else (part.layout, part.shape, part.dtype)

    kinds: dict[Any, str] = {}
    for part in sorted((p for p in parts if p.layout), key=lambda part: key_of(part.path)):
        kinds.setdefault(likeness(part), key_of(part.path))
    return [
        Offer(part.path, part.dtype, part.shape, kinds[likeness(part)], None)
        if part.layout
        else Offer(part.path, part.dtype, part.shape, None, digest_of(part.value))
        for part in parts
    ]


def report_of(
    parts: list[Part], offers: list[Offer], first: list[Offer], rank: int, ranks: int
) -> dict[str, Any]:
    known, paths = set(first), {offer.path for offer in offers}
    return {
        "absent": sorted(key_of(offer.path) for offer in first if offer.path not in paths),
        "differing": [
            offer._replace(path=(RANKS, str(rank), *offer.path))
            for offer in offers
            if offer not in known
        ],
        "kinds": {
            offer.kind: (part.box, digest_of(part.value) if _is_partial(part, ranks) else None)
            for part, offer in zip(parts, offers, strict=True)
            if offer.kind == key_of(offer.path)
        },
    }


def _is_partial(part: Part, ranks: int) -> bool:
    return part.layout is not None and part.layout[0].size() < ranks


def _pieces(offer: Offer, boxes: list[Box]) -> list[Box]:
    itemsize = vars(torch)[offer.dtype].itemsize if offer.dtype else 1
    return [piece for box in boxes for piece in box.pieces(itemsize)]


def _require_one_tensor(key: str, shape: Sequence[int], boxes: list[Box]) -> None:
    """Ranks in different meshes may hold different tensors under one name, as experts are held."""
    if sum(box.numel for box in boxes) > math.prod(shape):
        raise ShardpassError(
            f"{key!r} differs between groups of ranks, and only one group's values would be kept. "
            "Pass the module that has it in a call of its own, as in save(path, model.experts), "
            "and an nn.ModuleDict of the other modules in another. Or make it one DTensor that "
            "is split over all those groups."
        )


def _check_same_shards(first: list[Offer], other: list[Offer], rank: int) -> None:
    if differing := {o for o in first if o.kind} ^ {o for o in other if o.kind}:
        counts = Counter(offer[:3] for offer in differing)  # twice: only its kind differs
        path, dtype, shape = min(counts, key=lambda each: (counts[each], key_of(each[0])))
        raise ShardpassError(
            f"Only one of ranks 0 and {rank} has {key_of(path)!r} of shape {shape} and {dtype}, "
            "placed as it is. Pass the same model and optimizer on every rank."
        )
