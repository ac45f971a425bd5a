"""Names this rank's shards for the other ranks, and serves them to one that reads alone.

A weight, its gradient and its optimizer's state are named by that role. Any other sharded tensor is
named by the function that made it. A reader says how often it has written to a tensor and how many
steps it has taken, and a rank whose counts differ refuses. So a read never mixes two states.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError

from . import compat
from .consensus.agreement import ASK, Request
from .consensus.control import digest
from .consensus.group import Group
from .engine import Engine
from .shards import Shard

Name = tuple[Any, ...]
_WEIGHT, _GRADIENT, _STATE, _MADE = "weight", "gradient", "state", "made"
_LACKS, _CHANGED = "does not have it, or not any more", "has it in another state"


class Steps:
    """Of optimizers that have shards. These are plain attributes, which Dynamo can trace."""

    #: One for the start of each, and one for its end.
    count = 0
    is_running = False
    #: Counts what may write to shards at a time that nobody knows.
    unseen = 0


class Unreadable(ShardpassError):
    pass


class StorageRecord:
    """What is known of a storage that holds a shard. It is an attribute of that storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        #: `None` until it has been looked for, and empty if it has none.
        self.name: Name | None = None
        #: For the names of what is made from it: hashes of its tensors, and of all the rest.
        self.identity = self.numbers = 0
        #: Of the tensor that has this name.
        self.geometry: tuple[Any, ...] = ()
        #: The writes that have begun, in the era in which they were counted.
        self.writes = self.era = 0
        #: On a device, an event for the latest of them.
        self.written: Any = None
        #: How the tensors in it were computed, by their geometry, and through how many others.
        self.recipes: dict[Any, Any] = {}
        self.depth = 0
        #: If `to_local` has handed it out: the count of steps then, and the rows' version.
        self.lent: tuple[int, int] | None = None

    def lend(self, rows: Tensor) -> None:
        if not self.lent or self.lent[0] != Steps.count:
            self.lent = Steps.count, compat.version_of(rows)

    def writes_while_lent(self, rows: Tensor) -> int:
        """Nothing of ours sees those, but autograd counts them."""
        steps, version = self.lent or (-1, 0)
        return compat.version_of(rows) - version if steps == Steps.count else 0


@lru_cache(2**16)
def number_of(name: Any) -> int:
    """Python's hash is the same on all ranks for numbers and their tuples, but not for text."""
    return digest(repr(name).encode())


def rows_in(tensor: Tensor) -> Tensor:
    """A DTensor's own part, without a subclass that only wraps it, as for float8."""
    local: Any = compat.local_of(tensor)
    if type(local) is not Tensor and hasattr(local, "__tensor_flatten__"):
        inner = getattr(local, local.__tensor_flatten__()[0][0])
        if (inner.shape, inner.dtype) == (local.shape, local.dtype):
            return inner
    return local


def record_of(rows: Tensor) -> StorageRecord:
    known = vars(storage := rows.untyped_storage())
    return known.get("shardpass") or known.setdefault("shardpass", StorageRecord(storage))


def geometry_of(rows: Tensor) -> tuple[Any, ...]:
    return rows.dtype, rows.storage_offset(), rows.shape, rows.stride()


class _OptimizerState:
    """In a cycle, as a model is, so that it outlasts a `main()` that has returned on this rank."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.last_state, self.cycle = weakref.ref(optimizer), optimizer.state, self
        self.is_new = True

    def follow(self) -> None:
        """Let go of what the optimizer has replaced, or of all if that is gone."""
        state = getattr(self.optimizer(), "state", None)
        self.is_new |= state is not self.last_state
        self.last_state = state

    @property
    def state(self) -> Any:
        return getattr(self.optimizer(), "state", self.last_state)


class ShardServer:
    def __init__(self, group: Group, engines: Mapping[str, Engine]) -> None:
        self._group, self._engines, self._streams = group, engines, group.link.streams
        #: The round at which the ranks were last together, and the steps and writes since.
        self._round = self._writes = self._era = self._calls_ended = 0
        self._steps, self._unseen = Steps.count, Steps.unseen
        self._settled: Any = None
        self._compute = self._streams.current()
        self._made: weakref.WeakValueDictionary[Name, StorageRecord] = weakref.WeakValueDictionary()
        #: Such as averages of the weights. They too must outlast `main()`, up to the next call.
        self._lasting: dict[StorageRecord, Any] = {}
        self._calls: dict[int, int] = {}
        self._numbers = itertools.count()
        self._optimizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._states: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        if group.sockets:
            group.sockets.answer("rows", self._answer)

    def progress(self) -> tuple[int, int, int]:
        return self._round, Steps.count - self._steps, self._writes

    @property
    def state(self) -> Any:
        """Changes with all that may write to shards without being counted for each."""
        return self._calls_ended, Steps.count, Steps.unseen

    def start_over(self, last_round: int, is_read: bool) -> None:
        """All ranks have ended the same call."""
        self._calls_ended += not is_read
        self.settle()
        self._calls.clear()
        self._steps, self._writes = Steps.count, 0
        self._round = last_round
        self._lasting = {m: s for m, s in self._lasting.items() if compat.has_tensors(s)}
        for kept in list(self._states.values()):
            kept.follow()

    def settle(self) -> None:
        """All writes so far are on their way, and no collective that a reader lacks is ahead."""
        self._settled, self._unseen = self._streams.mark(), Steps.unseen
        self._compute = self._streams.current()

    def add_optimizer(self, optimizer: Any) -> bool:
        """Returns whether its state is new, as after `load_state_dict`."""
        if (kept := self._optimizers.get(optimizer)) is None:
            kept = self._optimizers[optimizer] = _OptimizerState(optimizer)
            self._states[next(self._numbers)] = kept
        kept.follow()
        is_new, kept.is_new = kept.is_new, False
        return is_new

    def writes_to(self, record: StorageRecord) -> int:
        return record.writes if record.era == self._era else 0

    def begin_write(self, records: Iterable[StorageRecord], at_least: int = 0) -> None:
        for record in records:
            record.writes, record.era = max(self.writes_to(record), at_least) + 1, self._era

    def end_write(self, records: Iterable[StorageRecord]) -> None:
        event = self._streams.mark()
        for record in records:
            record.written = event
            if record.name and record.name[0] == _MADE and record.name[2] != self._round:
                self._lasting[record] = record.storage()
        self._writes += 1

    def forget_writes(self) -> None:
        """The ranks have been told that theirs differ, and may go on from a checkpoint."""
        self._era += 1

    def name_results(
        self, call: int, numbers: int, results: Iterable[tuple[StorageRecord, Any]]
    ) -> None:
        """All ranks have made this call. The hashes are of its tensors, and of all the rest."""
        self._calls[call] = count = self._calls.get(call, 0) + 1
        number, event = (call, self._round, count), self._streams.mark()
        for index, (record, geometry) in enumerate(results):
            if record.name is None:
                record.geometry, record.written = geometry, event
                # Ranks that made it with other numbers still read it together, and are told so.
                record.identity, record.numbers = hash((*number, index)), numbers
                record.name = (_MADE, *number, index, numbers)
                self._made[record.name] = record

    def name_of(self, record: StorageRecord) -> Name:
        if record.name and record.name[0] != _MADE and record.name[1] not in self._engines:
            record.name = None  # another model has taken over the weight
        for name, tensor in self._roles() if record.name is None else ():
            if (other := record_of(rows := rows_in(tensor))).name is None:
                other.name, other.geometry = name, geometry_of(rows)
                other.identity = number_of(name)
            # All gradients are new at each step, and whoever reads one tends to read all.
            if name[0] == _STATE and record.name and record.name[0] != _STATE:
                break
        record.name = record.name or ()
        return record.name

    def _roles(self) -> Iterator[tuple[Name, Tensor]]:
        shards = [(m, s) for m, engine in self._engines.items() for s in engine.shards.values()]
        for model, shard in shards:
            yield (_WEIGHT, model, shard.name), shard.param
            if isinstance(grad := compat.grad_of(shard.param), DTensor):
                yield (_GRADIENT, model, shard.name), grad
        for number, kept in list(self._states.items()):
            for model, shard in shards:
                for key, value in _state_of(kept, shard).items():
                    if isinstance(value, DTensor):
                        yield (_STATE, model, shard.name, number, str(key)), value

    def _find(self, name: Name) -> Tensor | None:
        """This rank's rows of the tensor that has this name now."""
        if name[0] == _MADE:
            if not (record := self._made.get(name)) or (storage := record.storage()) is None:
                return None
            dtype, *layout = record.geometry
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
        if (engine := self._engines.get(name[1])) is None:
            return None
        shard = engine.shards[name[2]]
        tensor: Any = shard.param
        if name[0] == _GRADIENT:
            tensor = None if engine.gradients.is_pending else compat.grad_of(shard.param)
        elif name[0] == _STATE:
            state = _state_of(self._states.get(name[3]), shard)
            tensor = next((value for key, value in state.items() if str(key) == name[4]), None)
        rows = rows_in(tensor) if isinstance(tensor, DTensor) else None
        is_replaced = rows is not None and (record_of(rows).name or name)[0] == _MADE
        return None if is_replaced else rows

    @torch.no_grad()
    def _answer(self, name: Iterable[Any], writes: int, steps: list[int]) -> Tensor | str:
        def is_as_asked() -> bool:
            return [self.writes_to(record), *self._moment_of(name)] == [writes, *steps]

        if type(rows := self._find(tuple(name))) is not Tensor:
            return _LACKS
        record = record_of(rows)
        if not is_as_asked():
            return _CHANGED
        events = [self._settled, record.written]
        if self._unseen != Steps.unseen:
            events.append(self._streams.mark(self._compute))
        copy = rows.clone() if rows.is_cpu else self._streams.to_host(rows, events)
        # This rank may be running on, and counts each write before it begins.
        return copy if is_as_asked() and self._is_in(name, record) else _CHANGED

    def _moment_of(self, name: Iterable[Any]) -> list[int]:
        """A tensor that `_find` makes anew has a version of its own."""
        rows = None if (name := tuple(name))[0] == _MADE else self._find(name)
        lent = 0 if rows is None else record_of(rows).writes_while_lent(rows)
        return [*self.progress()[:2], lent]

    def _is_in(self, name: Iterable[Any], record: StorageRecord) -> bool:
        return (rows := self._find(tuple(name))) is not None and record_of(rows) is record

    def parts_of(self, record: StorageRecord, geometry: Any, writes: int) -> list[Tensor]:
        """The rows that each rank has of a tensor, on the host."""
        group, name = self._group, self.name_of(record)
        rank = group.ranks[group.position]
        if not (name and geometry == record.geometry and self._is_in(name, record)):
            raise Unreadable(
                f"Rank {rank} is reading a sharded tensor alone, and cannot tell the other ranks "
                "which one it is. Read it on every rank."
            )
        assert group.sockets is not None
        question, parts = [name, writes, self._moment_of(name)], []
        for place in map(group.ranks.index, group.shard_ranks):
            if place == group.position:
                part = self._answer(*question)  # type: ignore[arg-type]
            else:
                with group.awaiting(Request(ASK), group.ranks) as timeout:
                    part = group.sockets.ask(place, "rows", question, timeout)
            if isinstance(part, str):
                raise Unreadable(
                    f"Rank {rank} is reading {_describe(name)} alone, but rank "
                    f"{group.ranks[place]} {part}. The other ranks wait for a reader only at a "
                    "call of the model, at an optimizer's step and at a collective. Put a barrier "
                    "after the read, and make each write on every rank."
                )
            parts.append(part)
        return parts

    def whole_of_shard(self, shard: Shard) -> Tensor:
        record = record_of(rows := rows_in(shard.param))
        if not shard.shape:
            return rows.detach().clone()
        return torch.cat(
            self.parts_of(record, geometry_of(rows), self.writes_to(record)), shard.dim
        )


def _state_of(kept: _OptimizerState | None, shard: Shard) -> Mapping[Any, Any]:
    state = kept.state.get(shard.param) if kept and kept.state else None
    return dict(state) if isinstance(state, Mapping) else {}


def _describe(name: Name) -> str:
    if name[0] == _MADE:
        return "a tensor that was computed from shards"
    return repr(name[2]) if name[0] == _WEIGHT else f"the {name[0]} of {name[2]!r}"
