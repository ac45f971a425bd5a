"""The gradient accumulator: the one place where a model's gradients wait on their way to `.grad`.

    unsharded sums --reduce-scatter--> replica sums --all-reduce--> averages --accumulate--> .grad

The first stage is used only by microbatches that have room for it, and the second only on a hybrid
mesh. All ranks take part in each reduce, so they all hold replica sums for the same weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import compat
from .collectives.gather_reduce import AllReduce, Reduce
from .consensus.agreement import ALL_REDUCE, REDUCE, Request
from .consensus.group import Group
from .host_gradients import HostGradients
from .shards import Shard, after_cast, split_name
from .waits import Waits, labelled


class Mode(Enum):
    """What one backward pass does with its gradients."""

    IDLE = auto()  # there is none, or it has not reached this model
    SYNC = auto()  # they reach `.grad`, with all that earlier microbatches have left
    HOLD = auto()  # under `no_sync`: nothing crosses replicas, or is rounded to a narrower dtype
    HOLD_UNSHARDED = auto()  # the same, and a graph may add them up instead of reducing them
    RETURN = auto()  # they go back to autograd, as for `autograd.grad`, apart from earlier ones


@dataclass
class _Sums:
    #: Each with the request for the collective that it waits for.
    unsharded: dict[str, tuple[Request, Tensor]] = field(default_factory=dict)
    of_replica: dict[Shard, tuple[Request, Tensor]] = field(default_factory=dict)
    averages: dict[Shard, Tensor] = field(default_factory=dict)


class GradientAccumulator:
    def __init__(self, group: Group, waits: Waits, shards: Mapping[str, Shard]) -> None:
        self._group, self._waits, self._shards = group, waits, shards
        self.mode = Mode.IDLE
        #: Whether this backward's gradients may go to `.grad` without autograd, as they arrive.
        self.fills_grad = False
        #: Whether the latest backward of that kind ran under `no_sync`.
        self.was_holding = False
        self.sums, self._set_aside = _Sums(), _Sums()
        #: Whether earlier microbatches may have left sums that need a collective. It is the same
        #: on all ranks, whatever their plans.
        self.needs_collectives = False
        #: Weights whose sum exists only because this rank served a schedule that it had left.
        self.unasked: set[str] = set()
        #: If parameters have hooks: how many more gradients this backward has for each of those.
        self.expected: Counter[str] = Counter()
        #: Those just reduced by ranks that all have hooks for them, and those whose hooks have run.
        self.hooked_everywhere: set[str] = set()
        self.hooked_early: list[Shard] = []
        #: Weights whose gradients `gathered` has dropped since the last backward.
        self.dropped: set[str] = set()
        self._in_flight: dict[type, tuple[Request, Any]] = {}
        self._to_host = HostGradients(group.link.pool.device, shards.values())
        #: What to undo if this backward fails: the gradients that it has created, unless they may
        #: have parts of earlier microbatches.
        self._created: list[Shard] = []
        self._was_pending = False

    @property
    def is_holding(self) -> bool:
        return self.mode in (Mode.HOLD, Mode.HOLD_UNSHARDED)

    @property
    def is_pending(self) -> bool:
        """Whether `.grad` lacks something."""
        return self.needs_collectives or bool(self.sums.averages)

    def begin(self, mode: Mode) -> None:
        if mode is Mode.RETURN:
            self.sums, self._set_aside = _Sums(), self.sums
        self.mode, self._was_pending, self.dropped = mode, self.is_pending, set()
        if mode is Mode.HOLD_UNSHARDED or (mode is Mode.HOLD and self._group.replicas):
            self.needs_collectives = True

    def end(self, succeeded: bool) -> None:
        """After an exception, the next step finds no gradient that this backward began."""
        if self.fills_grad:
            self.was_holding = self.is_holding
        if self.mode is Mode.RETURN:
            self.sums, self._set_aside = self._set_aside, _Sums()
        elif self.mode is Mode.SYNC and succeeded:
            self.needs_collectives = False
        elif self.mode is not Mode.IDLE and not (succeeded or self._was_pending):
            self.sums, self.needs_collectives = _Sums(), False
            for shard in self._created:
                compat.set_grad(shard.param, None)
        self.mode, self._created, self.expected = Mode.IDLE, [], Counter()
        self.hooked_everywhere, self.hooked_early, self.fills_grad = set(), [], False

    @torch.no_grad()
    def add_unsharded(self, request: Request, grads: Mapping[str, Tensor]) -> None:
        """Keep gradients for the next reduce of these weights."""
        for name, grad in grads.items():
            if name in self.sums.unsharded:
                self.sums.unsharded[name][1].add_(grad)
            else:  # a copy, since autograd may share the gradient's memory
                total = grad.new_empty(grad.shape, dtype=after_cast(grad.dtype, request.dtype))
                self.sums.unsharded[name] = request, total.copy_(grad)

    @torch.no_grad()
    def reduce(self, request: Request, shards: Sequence[Shard], grads: dict[str, Tensor]) -> None:
        """Start a reduce-scatter, with what earlier microbatches have added up. Empties `grads`."""
        if self.expected:
            self.expected.subtract(grads.keys() & self.expected.keys())
        for name in self.sums.unsharded.keys() & request.names:
            if name in grads:
                self.sums.unsharded[name][1].add_(grads[name])
            grads[name] = self.sums.unsharded.pop(name)[1]
        start = partial(Reduce, self._group.link, shards, grads, request.dtype)
        self.start_reduce(request, start, grads)

    def start_reduce(self, request: Request, start: Callable[[], Any], own: Iterable[str]) -> None:
        """Once the one before it has finished. `own` has the weights that this rank adds to."""
        self.wait(Reduce)
        if self.unasked:
            self.unasked -= {split_name(name)[0] for name in own}
        with labelled("reduce_scatter", request.unit), self._group.awaiting(request):
            self._in_flight[Reduce] = request, start()

    def all_reduce(self, request: Request, shards: Sequence[Shard]) -> None:
        """Start to average across the replicas, once the average before it has finished."""
        assert self._group.replicas is not None
        if self._is_in_flight(Reduce, shards):
            self.wait(Reduce)
        self.wait(AllReduce)
        parts = {s: self.sums.of_replica.pop(s)[1] for s in shards if s in self.sums.of_replica}
        label = labelled("all_reduce", request.unit)
        with label, self._group.awaiting(request, self._group.replica_ranks):
            started = AllReduce(self._group.replicas, parts)
        self._in_flight[AllReduce] = request, started

    def awaits_all_reduce(self, shards: Collection[Shard]) -> bool:
        is_here = any(shard in self.sums.of_replica for shard in shards)
        return is_here or self._is_in_flight(Reduce, shards)

    @torch.no_grad()
    def wait(self, kind: type, names: Collection[str] | None = None) -> None:
        """Finish the collective of this kind that is in flight, if it has any of these weights."""
        if kind not in self._in_flight:
            return
        if names and set(names).isdisjoint(self._in_flight[kind][0].names):
            return
        request, collective = self._in_flight.pop(kind)
        is_scatter, group = kind is Reduce, self._group
        action = "wait_reduce_scatter" if is_scatter else "wait_all_reduce"
        ranks = group.shard_ranks if is_scatter else group.replica_ranks
        with self._waits.at(action, request.unit), group.awaiting(request, ranks) as timeout:
            arrived = collective.wait(timeout)
        leaving = {}
        for sent, part in arrived.items():
            shard = self._shards[split_name(sent.name)[0]]
            if is_scatter and group.replicas:
                earlier = self.sums.of_replica.get(shard)
                total = earlier[1].add_(part) if earlier else part
                self.sums.of_replica[shard] = request._replace(kind=ALL_REDUCE, wire=""), total
            elif part.device == shard.local.device or self.expected or shard in leaving:
                self._add_average(shard, part.to(shard.local.device))  # hooks may need it at once
            else:
                leaving[shard] = part
        if leaving:
            if self._to_host.has_temporaries:  # the device has the next unit to work on meanwhile
                due = self.due(self._wait_for_host())
                if self.fills_grad:
                    self.accumulate_unhooked(due)
            self._to_host.send(leaving)

    def wait_all(self) -> None:
        self.wait(Reduce)
        self.wait(AllReduce)
        self._wait_for_host()

    @torch.no_grad()
    def _wait_for_host(self) -> Collection[Shard]:
        arrived = self._to_host.wait()
        for shard, part in arrived:
            self._add_average(shard, part)
        return dict(arrived)

    def _add_average(self, shard: Shard, part: Tensor) -> None:
        total = self.sums.averages.get(shard)
        self.sums.averages[shard] = part if total is None else total.add_(part)

    def next_request(self, kind: str) -> Request | None:
        """The next reduce, or all-reduce, that the sums are waiting for."""
        waiting = {name: request for name, (request, _) in self.sums.unsharded.items()}
        if kind != REDUCE:
            waiting = {s.name: request for s, (request, _) in self.sums.of_replica.items()}
        for first in waiting.values():
            names = tuple(name for name, request in waiting.items() if request.is_like(first))
            return first._replace(names=names, note="")
        return None

    def note_unasked(self, shards: Iterable[Shard]) -> None:
        self.wait_all()
        sums = (self.sums.of_replica, self.sums.averages)
        self.unasked |= {shard.name for shard in shards if not any(shard in s for s in sums)}

    def retract(self, names: Iterable[str]) -> None:
        """Forget the zeros that were reduced for weights that no rank had a gradient for."""
        self.wait_all()
        for name in names:
            self.sums.of_replica.pop(self._shards[name], None)
            self.sums.averages.pop(self._shards[name], None)
        self.unasked.clear()

    def due(self, shards: Iterable[Shard]) -> list[Shard]:
        """Those whose average may go to `.grad`, which would round a wider one each microbatch."""
        averages = self.sums.averages
        arrived = [s for s in shards if s in averages and s.name not in self.unasked]
        if self.is_holding or (self.mode is Mode.IDLE and self.is_pending):
            return [s for s in arrived if averages[s].itemsize <= s.local.itemsize]
        return arrived

    def is_complete(self, shard: Shard) -> bool:
        """Whether its average has all that this rank will add to it in this backward."""
        is_under_way = self.awaits_all_reduce([shard]) or self._is_in_flight(AllReduce, [shard])
        return self.expected.get(shard.name) == 0 and not is_under_way

    def take(self, shard: Shard) -> Tensor:
        """Its average, as a gradient of the parameter's own class and dtype."""
        average = self.sums.averages.pop(shard)
        if shard.gradient_scale != 1:
            average = average * shard.gradient_scale
        grad: Any = compat.dtensor_like(average.to(shard.local), shard.param)
        grad.__class__ = type(shard.param)
        return grad

    @torch.no_grad()
    def accumulate_unhooked(self, shards: Sequence[Shard]) -> list[Shard]:
        """Add averages to `.grad`. Returns the parameters that have hooks, which are left out."""
        hooked = compat.with_hooks(shards)
        for shard in filterfalse(set(hooked).__contains__, shards):
            self._add_to_grad(shard, self.take(shard))
        return hooked

    @torch.no_grad()
    def accumulate(self, shards: Sequence[Shard]) -> None:
        """The same for all, with the parameters' hooks run as autograd would."""
        for shard in self.accumulate_unhooked(shards):
            self._add_to_grad(shard, _through_hooks(shard.param, self.take(shard)))
            for hook in list(compat.accumulation_hooks(shard.param).values()):
                hook(shard.param)

    def _add_to_grad(self, shard: Shard, grad: Tensor) -> None:
        if (earlier := compat.grad_of(shard.param)) is None:
            compat.set_grad(shard.param, grad)
            self._created.append(shard)
        else:
            compat.local_of(earlier).add_(compat.local_of(grad))

    def run_hooks_early(self, shards: Sequence[Shard]) -> None:
        self.hooked_early += shards
        self.accumulate(shards)

    def _is_in_flight(self, kind: type, shards: Iterable[Shard]) -> bool:
        if kind not in self._in_flight:
            return False
        names = {split_name(name)[0] for name in self._in_flight[kind][0].names}
        return any(shard.name in names for shard in shards)


def _through_hooks(param: Tensor, grad: Tensor) -> Tensor:
    """A hook may keep what it sees, and may return anything that `.grad` could be set to."""
    if not (hooks := list(compat.tensor_hooks(param).values())):
        return grad
    for hook in hooks:
        if (changed := hook(grad)) is not None:
            grad = changed
    assert isinstance(param, DTensor)
    return torch.empty_like(param).copy_(grad)
