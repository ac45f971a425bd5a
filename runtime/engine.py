"""The collectives of one model, each agreed with the other ranks before it starts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardpass.passes.errors import ShardpassError
from shardpass.passes.ir.experts import split_name

from .collectives.gather_reduce import AllReduce, Gather, Reduce
from .collectives.packed import PackedGather
from .compat import local_of
from .consensus.agreement import ALL_REDUCE, COPY, GATHER, REDUCE, SETTLE, VOTE, WRITE, Request
from .consensus.group import Group
from .held import HeldGradients
from .shards import Shard
from .tokens import Tokens
from .waits import Waits, labelled
from .writes import write_back


class _ByWeight(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if (weight := split_name(name)[0]) == name:
            raise KeyError(name)
        return self.setdefault(name, self[weight])


class Engine:
    def __init__(self, group: Group, model: str, shards: Iterable[Shard]) -> None:
        self.group, self.model = group, model
        self.shards = {shard.name: shard for shard in shards}
        self.units: dict[str, tuple[str, ...]] = {}
        for shard in self.shards.values():
            self.units[shard.unit] = (*self.units.get(shard.unit, ()), shard.name)
        positions = {unit: index for index, unit in enumerate(self.units)}
        #: For each weight, the position of its unit and its own.
        self._place = _ByWeight(
            {s.name: (positions[s.unit], i) for i, s in enumerate(self.shards.values())}
        )
        #: The shard behind a weight's name, or behind that of a part of its experts.
        self.shard_of: Callable[[str], Shard] = _ByWeight(self.shards).__getitem__
        #: Averaged gradient shards that autograd has not been given yet.
        self.gradients: dict[Shard, Tensor] = {}
        #: Shards whose `.grad` takes new gradients directly, which saves holding both.
        self.accumulating: set[Shard] = set()
        #: How many `no_sync` contexts are open.
        self.no_sync_depth = 0
        #: Set by FSDP2's methods. `None` keeps the weights that a plan carries while deferring.
        self.is_sync_off = False
        self.keeps_after_backward: bool | None = None
        #: Whether the latest backward has left its weights for the next forward.
        self.is_carrying = False
        #: Whether this backward returns its gradients, as `autograd.grad` does.
        self.returns_gradients = False
        #: Whether this backward may leave gradients whole, and whether an earlier one may have.
        #: Both are the same on all ranks, whatever their plans.
        self.may_add_up = self.has_whole_sums = False
        #: Whole gradients of earlier microbatches, each with its unit or bucket.
        self._whole_sums: dict[str, tuple[str, Tensor]] = {}
        self.unasked: set[str] = set()
        self.buckets_differ = False
        self.waits = Waits(group.link.pool.device)
        self._held = HeldGradients()
        # Averaged within this replica, and waiting for their all-reduce.
        self._arrived: dict[Shard, Tensor] = {}
        # The unit or bucket of each weight's latest reduce, which its all-reduce follows.
        self._reduced_in: dict[str, str] = {}
        self._owes_all_reduces = False
        self._all_reduces: list[AllReduce] = []
        self._reduces: list[Reduce] = []
        self._gathers: list[Gather] = []
        group.servers[model] = self

    @property
    def is_deferring(self) -> bool:
        """Whether a later microbatch will add to the gradients of this backward."""
        return (self.no_sync_depth > 0 or self.is_sync_off) and not self.returns_gradients

    @property
    def adds_up(self) -> bool:
        return bool(self._whole_sums)

    def request(self, kind: str, unit: str, names: Iterable[str]) -> Request:
        """`unit` may be a bucket, which is due when the first of its units is."""
        names, direction = tuple(names), -1 if self.group.phase == "backward" else 1
        order = min((direction * self._place[name][0] for name in names), default=0)
        return Request(kind, model=self.model, unit=unit, names=names, order=order)

    def gather(self, unit: str, names: Iterable[str]) -> Gather:
        return self._gather(self.group.agree(self.request(GATHER, unit, names)))

    def gather_stored(self, unit: str, names: Iterable[str]) -> Gather:
        """Like `gather`, but with the exact values of the shards, in their own dtype."""
        return self._gather(self.group.agree(self.request(COPY, unit, names)))

    def is_unanimous(self, unit: str, weights: Iterable[str], claim: str) -> bool:
        return self.group.dissent(self.ballot(unit, weights), claim) is None

    def ballot(self, unit: str, weights: Iterable[str]) -> Request:
        return self.request(VOTE, unit, weights)._replace(names=())

    @torch.no_grad()
    def all_to_all(
        self, unit: str, weights: Iterable[str], target: Callable[..., Any], args: Sequence[Any]
    ) -> Sequence[Tensor]:
        """All ranks have voted for the graph that this is in, so only an error keeps one away."""
        request = self.ballot(unit, weights)
        with self.waits.at("all_to_all", unit):
            if (note := self.group.dissent(request, target.__name__)) is not None:
                raise ShardpassError(
                    f"This {self.group.phase} is void, since "
                    f"{note or f'another rank left it before the all-to-all of {unit!r}.'}"
                )
            with self.group.awaiting(request) as timeout:
                return Tokens(self.group.link, timeout).run(target, args)

    def wait_gather(self, gather: Gather) -> None:
        self.group.check()
        if not gather.has_arrived:
            waiting = self.waits.at("wait_all_gather", gather.unit)
            with waiting, self.group.awaiting(Request(GATHER, unit=gather.unit)) as timeout:
                gather.wait(timeout)

    def release(self, gather: Gather) -> None:
        self.wait_gather(gather)
        gather.release()
        self._gathers.remove(gather)

    def reduce(self, unit: str, grads: Mapping[str, Tensor]) -> None:
        """Start a reduce, once the one before it has finished."""
        self._reduce(self.group.agree(self.request(REDUCE, unit, grads)), grads)
        self._owes_all_reduces = not self.is_deferring
        if self.unasked:
            self.unasked -= {self.shard_of(name).name for name in grads}

    @torch.no_grad()
    def add_up(self, unit: str, grads: Mapping[str, Tensor]) -> None:
        """Keep whole gradients for the next reduce of these weights."""
        for name, grad in grads.items():
            if name in self._whole_sums:
                self._whole_sums[name][1].add_(grad)
            else:  # a copy, since autograd may share the gradient's memory
                total = grad.new_empty(grad.shape, dtype=self.shard_of(name).reduce_dtype)
                self._whole_sums[name] = unit, total.copy_(grad)

    def reduce_whole_sums(self) -> None:
        self.has_whole_sums = False
        while self._whole_sums:
            unit = next(iter(self._whole_sums.values()))[0]
            names = [name for name, (own, _) in self._whole_sums.items() if own == unit]
            self._reduce(self.group.agree(self.request(REDUCE, unit, names)), {})
            self._owes_all_reduces = not self.is_deferring

    def all_reduce(self, unit: str, names: Collection[str]) -> None:
        """Start to average reduced shards across replicas, once the last average has finished."""
        shards = map(self.shard_of, names)
        is_left = any(shard in self._arrived or shard in self._held for shard in shards)
        # Another rank may have asked first, while this one was waiting for something else.
        if is_left or self._is_reducing(names) or self.group.due:
            self._all_reduce(self.group.agree(self.request(ALL_REDUCE, unit, names)))

    def all_reduce_arrived(self) -> None:
        """Start the all-reduces that no node of a step graph will ask for."""
        self._all_reduce_each(self._arrived)

    def finish_requests(self) -> None:
        # Each rank sees its own reduces through, so none is left when all have stopped asking.
        if self.group.replicas and self._owes_all_reduces:
            self._owes_all_reduces = False
            self.wait_reduce_scatters()
            self._all_reduce_each([*self._arrived, *(() if self.returns_gradients else self._held)])

    def add_to_held(self, shard: Shard, part: Tensor) -> bool:
        """Take averaged rows if the shard's sum is held, which a write to `.grad` ends."""
        if is_held := shard in self._held:
            self._held.add(shard, part.to(self.group.link.pool.device))
        return is_held

    def wait_reduces(self) -> None:
        """Finish all reduces, within this replica and across replicas."""
        self.wait_reduce_scatters()
        self._wait_all_reduces()

    def settle(self) -> None:
        """Return when every rank has sent all its gradients, and ours have arrived."""
        self._owes_all_reduces = not self.is_deferring
        if not (self.is_deferring or self.returns_gradients):
            self.reduce_whole_sums()
        self.group.agree(Request(SETTLE, model=self.model))
        self.wait_reduces()

    def finish_accumulation(self) -> None:
        """What a last microbatch would do, where none is coming."""
        self.is_carrying = False
        self.settle()
        for shard in self._held:
            self._deliver(shard, self._held.take(shard))

    def write(self, unit: str, wholes: Mapping[str, Tensor]) -> None:
        """Carry changes to whole weights over to the shards."""
        self._write(self.group.agree(self.request(WRITE, unit, wholes)), wholes)

    def outdate(self, name: str, but: Collection[Gather]) -> None:
        """Stop handing out copies of a weight that has just been written to."""
        for gather in self._gathers:
            if gather not in but:
                gather.versions.pop(name, None)

    def serve(self, request: Request) -> None:
        if request.kind in (GATHER, COPY):
            self.release(self._gather(request))
        elif request.kind == REDUCE:
            self._reduce(request, {})
        elif request.kind == ALL_REDUCE:
            self._all_reduce(request)
        else:
            self._write(request, {})

    def serve_unasked(self, request: Request) -> None:
        if request.kind != GATHER:
            self.wait_reduces()
            sums = (self.gradients, self._arrived, self._held)
            shards = self._shards_of(request)
            self.unasked |= {shard.name for shard in shards if not any(shard in s for s in sums)}
        self.serve(request)

    def retract(self, names: Collection[str]) -> None:
        self.wait_reduces()
        for shard in map(self.shards.__getitem__, names):
            self.gradients.pop(shard, None)
            self._arrived.pop(shard, None)
            if shard in self._held:
                self._held.take(shard)

    def _shards_of(self, request: Request) -> list[Shard]:
        """By their names alone, since this rank may not know another's bucket."""
        return list(map(self.shard_of, self._in_order(request)))

    def _in_order(self, request: Request) -> list[str]:
        return sorted(request.names, key=self._place.__getitem__)

    def as_it_travels(self, name: str) -> Shard:
        return self.shards.get(name) or self.shard_of(name).as_part(split_name(name)[1])

    def _is_reducing(self, names: Iterable[str]) -> bool:
        under_way = {reduce.unit for reduce in self._reduces}
        return any(self._reduced_in.get(self.shard_of(name).name) in under_way for name in names)

    def _gather(self, request: Request) -> Gather:
        link, shards = self.group.link, list(map(self.as_it_travels, self._in_order(request)))
        if request.kind == COPY:
            shards = [shard.as_stored() for shard in shards]
        with labelled("all_gather", request.unit), self.group.awaiting(request) as timeout:
            if any(shard.is_packed for shard in shards):
                self._gathers.append(PackedGather(link, request.unit, shards, timeout))
            else:
                self._gathers.append(Gather(link, request.unit, shards))
        return self._gathers[-1]

    @torch.no_grad()
    def _reduce(self, request: Request, grads: Mapping[str, Tensor]) -> None:
        self.wait_reduce_scatters()
        grads = dict(grads)
        for name in self._whole_sums.keys() & request.names if not self.returns_gradients else ():
            total = self._whole_sums.pop(name)[1]
            grads[name] = total.add_(grads[name]) if name in grads else total
            self.unasked.discard(self.shard_of(name).name)
        with labelled("reduce_scatter", request.unit), self.group.awaiting(request):
            shards = list(map(self.as_it_travels, self._in_order(request)))
            self._reduces.append(Reduce(self.group.link, request.unit, shards, grads))
        self._reduced_in.update((self.shard_of(name).name, request.unit) for name in request.names)

    @torch.no_grad()
    def wait_reduce_scatters(self) -> None:
        while self._reduces:
            reduce = self._reduces.pop(0)
            waiting = self.waits.at("wait_reduce_scatter", reduce.unit)
            with waiting, self.group.awaiting(Request(REDUCE, unit=reduce.unit)) as timeout:
                averaged = reduce.wait(timeout)
            if not (self.group.replicas or self.is_deferring or self.returns_gradients):
                for shard in self._held:
                    self._deliver(shard, self._held.take(shard))
            for sent, part in averaged.items():
                shard = self.shard_of(sent.name)
                # `.grad` would round each microbatch's part to the shard's narrower dtype.
                is_wider = part.dtype.itemsize > shard.local.dtype.itemsize
                if self.is_deferring and (self.group.replicas or is_wider):
                    self._held.add(shard, part)
                elif self.group.replicas:
                    _add(self._arrived, shard, part)
                else:
                    self._deliver(shard, part)

    def _deliver(self, shard: Shard, part: Tensor) -> None:
        part = part.to(shard.local.device)  # an offloaded gradient leaves the device unit by unit
        if shard in self.accumulating and shard.param.grad is not None:
            local_of(shard.param.grad).add_(part)
        else:
            _add(self.gradients, shard, part)

    def _all_reduce_each(self, shards: Iterable[Shard]) -> None:
        units: dict[str, set[str]] = {}
        for shard in shards:
            units.setdefault(self._reduced_in[shard.name], set()).add(shard.name)
        for unit, names in units.items():
            self.all_reduce(unit, sorted(names))

    @torch.no_grad()
    def _all_reduce(self, request: Request) -> None:
        link = self.group.replicas
        assert link is not None
        if self._is_reducing(request.names):
            self.wait_reduce_scatters()
        self._wait_all_reduces()
        parts = {}
        for shard in self._shards_of(request):
            if not self.returns_gradients and shard in self._held:
                _add(self._arrived, shard, self._held.take(shard))
            if shard in self._arrived:
                parts[shard] = self._arrived.pop(shard)
            else:
                parts[shard] = torch.zeros(
                    shard.local.shape, dtype=shard.reduce_dtype, device=link.pool.device
                )
        label = labelled("all_reduce", request.unit)
        with label, self.group.awaiting(request, self.group.replica_ranks):
            self._all_reduces.append(AllReduce(link, request.unit, parts))

    @torch.no_grad()
    def _wait_all_reduces(self) -> None:
        while self._all_reduces:
            all_reduce = self._all_reduces.pop(0)
            request = Request(ALL_REDUCE, unit=all_reduce.unit)
            waiting = self.waits.at("wait_all_reduce", all_reduce.unit)
            with waiting, self.group.awaiting(request, self.group.replica_ranks) as timeout:
                averaged = all_reduce.wait(timeout)
            for shard, part in averaged.items():
                self._deliver(shard, part)

    def _write(self, request: Request, wholes: Mapping[str, Tensor]) -> None:
        write_back(self.group, request, self._shards_of(request), wholes)


def _add(sums: dict[Shard, Tensor], shard: Shard, part: Tensor) -> None:
    sums[shard] = sums[shard].add_(part) if shard in sums else part
