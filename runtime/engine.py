"""One model's shards, weights and gradients on this rank. It runs what ranks have agreed on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .activations import HostStore
from .collectives.gather_reduce import Gather
from .collectives.rows import RowReduce, fetch_rows
from .consensus.agreement import (
    ALL_REDUCE,
    COPY,
    FETCH_ROWS,
    GATHER,
    REDUCE,
    SEND_ROWS,
    WRITE,
    Request,
)
from .consensus.group import Group
from .gradients import GradientAccumulator
from .shards import Shard, split_name
from .waits import Waits
from .weights import UnshardedWeights
from .writes import Written, write_back


class Engine:
    def __init__(self, group: Group, model: str, shards: Iterable[Shard]) -> None:
        self.group, self.model = group, model
        self.shards = {shard.name: shard for shard in shards}
        self.units: dict[str, tuple[str, ...]] = {}
        for shard in self.shards.values():
            self.units[shard.unit] = (*self.units.get(shard.unit, ()), shard.name)
        self.waits = Waits(group.link.pool.device)
        self.weights = UnshardedWeights(group, self.waits)
        self.gradients = GradientAccumulator(group, self.waits, self.shards)
        self.activations = HostStore(group.link.pool.device)
        #: How many `no_sync` contexts are open. FSDP2's `set_requires_gradient_sync` is one more.
        self.no_sync_depth, self.is_sync_off = 0, False
        #: Whether the latest backward has left its weights for the next forward.
        self.is_carrying = False
        #: Whether ranks have ever asked for one weight in different buckets. The same on all.
        self.buckets_differ = False

    @property
    def is_deferring(self) -> bool:
        """Whether a later microbatch will add to the gradients of a backward that starts now."""
        return self.no_sync_depth > 0 or self.is_sync_off

    @cached_property
    def nbytes(self) -> int:
        return sum(shard.numel * shard.dtype.itemsize for shard in self.shards.values())

    @cached_property
    def can_be_read_alone(self) -> bool:
        """Not if the model itself sends tokens to its experts, or all ranks pack its weights."""
        return not any(shard.holders or shard.is_packed for shard in self.shards.values())

    def shard_of(self, name: str) -> Shard:
        """The shard behind a weight's name, or behind that of a part of its experts."""
        return self.shards.get(name) or self.shards[split_name(name)[0]]

    def as_it_travels(self, name: str) -> Shard:
        return self.shards.get(name) or self.shard_of(name).as_part(split_name(name)[1])

    def request(
        self, kind: str, unit: str, names: Iterable[str], wire: torch.dtype | None = None
    ) -> Request:
        """`unit` may be a bucket, which is due when the first of its units is."""
        names, direction = tuple(names), -1 if self.group.phase == "backward" else 1
        order = min((direction * self._place(name)[0] for name in names), default=0)
        return Request(kind, "", self.model, unit, names, order, wire=str(wire or ""))

    def gather(self, request: Request) -> Gather:
        shards = self._travelling(request)
        if request.kind == COPY:
            shards = [shard.as_stored() for shard in shards]
        return self.weights.start(request, shards)

    def reduce(self, request: Request, grads: dict[str, Tensor]) -> None:
        self.gradients.reduce(request, self._travelling(request), grads)

    def fetch_rows(self, request: Request, indices: Tensor | None = None) -> Any:
        own = 0 if indices is None else len(indices)
        (shard,), count = self.shards_in(request), max(1, *self.group.share(own, request))
        with self.waits.at("fetch_rows", request.unit), self.group.awaiting(request) as timeout:
            found = fetch_rows(self.group.link, shard, indices, count, timeout)
        return found if own == count else found[:own].clone()

    def send_rows(
        self, request: Request, indices: Tensor | None = None, grads: Tensor | None = None
    ) -> None:
        counts = self.group.share(-1 if indices is None else len(indices), request)
        if max(counts) >= 0:  # or all ranks only serve, and the table keeps no gradient
            (shard,), count = self.shards_in(request), max(1, *counts)
            start = partial(RowReduce, self.group.link, shard, indices, grads, count, request.dtype)
            self.gradients.start_reduce(request, start, request.names if grads is not None else ())

    def all_reduce(self, request: Request) -> None:
        self.gradients.all_reduce(request, self.shards_in(request))

    def write(self, request: Request, unsharded: Mapping[str, Tensor]) -> None:
        """Carry changes to unsharded weights over to the shards. All other copies are outdated."""
        sources = {
            name: gather
            for gather in self.weights.roles
            for name, full in unsharded.items()
            if gather.unsharded.get(name) is full
        }
        written = {name: Written(full, full.dtype) for name, full in unsharded.items()}
        for name, gather in sources.items():
            written[name] = Written(unsharded[name], self.shards[name].on_the_wire(gather.cast_to))
        with self.weights.writing(request.names, but=list(sources.values())):
            write_back(self.group, request, self.shards_in(request), written)

    def by_unit(self, names: Iterable[str]) -> dict[str, list[str]]:
        units: dict[str, list[str]] = {}
        for name in self._in_order(names):
            units.setdefault(self.shards[name].unit, []).append(name)
        return units

    def shards_in(self, request: Request) -> list[Shard]:
        """By their names alone, since this rank may not know another's bucket."""
        return list(map(self.shard_of, self._in_order(request.names)))

    def _travelling(self, request: Request) -> list[Shard]:
        return list(map(self.as_it_travels, self._in_order(request.names)))

    def _in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=self._place)

    def _place(self, name: str) -> tuple[int, int]:
        return self._places.get(name) or self._places[split_name(name)[0]]

    @cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        """For each weight, the position of its unit and its own."""
        units = {unit: index for index, unit in enumerate(self.units)}
        return {s.name: (units[s.unit], index) for index, s in enumerate(self.shards.values())}


def _serve_gather(engine: Engine, request: Request) -> None:
    engine.weights.release(engine.gather(request))


#: How a rank takes part in a collective that only others need, by the kind of request.
SERVERS: dict[str, Callable[[Engine, Request], Any]] = {
    GATHER: _serve_gather,
    COPY: _serve_gather,
    REDUCE: lambda engine, request: engine.reduce(request, {}),
    ALL_REDUCE: Engine.all_reduce,
    FETCH_ROWS: Engine.fetch_rows,
    SEND_ROWS: Engine.send_rows,
    WRITE: lambda engine, request: engine.write(request, {}),
}
