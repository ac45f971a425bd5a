"""Names this rank's shards for the other ranks, and serves them to one that reads alone.

A weight, its gradient and its optimizer's state are named by that role. Any other sharded tensor is
named by the function that made it. A reader says how often it has written to a tensor and how many
steps it has taken, and a rank whose counts differ refuses. So a read never mixes two states.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from .staleness import WriteLog, rows_in, writes_to

Name = tuple[Any, ...]
_WEIGHT, _GRADIENT, _STATE, _MADE = "weight", "gradient", "state", "made"
_LACKS, _CHANGED = "does not have it, or not any more", "has it in another state"


class Unreadable(ShardpassError):
    pass


class StorageRecord:
    """What is known of a storage that holds a shard. It is an attribute of that storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.writes = weakref.ref(storage), writes_to(storage)
        #: `None` until it has been looked for, and empty if it has none.
        self.name: Name | None = None
        #: For the names of what is made from it: hashes of its tensors, and of all the rest.
        self.identity = self.numbers = 0
        #: Of the tensor that has this name.
        self.geometry: tuple[Any, ...] = ()
        #: How the tensors in it were computed, by their geometry, and through how many others.
        self.recipes: dict[Any, Any] = {}
        self.depth = 0


@lru_cache(2**16)
def number_of(name: Any) -> int:
    """Python's hash is the same on all ranks for numbers and their tuples, but not for text."""
    return digest(repr(name).encode())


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
        self.log = WriteLog(self._streams)
        self._made: weakref.WeakValueDictionary[Name, StorageRecord] = weakref.WeakValueDictionary()
        #: Such as averages of the weights. They too must outlast `main()`, up to the next call.
        self._lasting: dict[StorageRecord, Any] = {}
        self._calls: dict[int, int] = {}
        self._numbers = itertools.count()
        self._optimizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._states: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: By the id of each parameter, its model and its name when they were last looked for.
        self._places: dict[int, tuple[str, str]] = {}
        if group.sockets:
            group.sockets.answer("rows", self._answer)

    def start_over(self, last_round: int, is_read: bool) -> None:
        """All ranks have ended the same call."""
        self.log.start_over(last_round, is_read)
        self._calls.clear()
        self._lasting = {m: s for m, s in self._lasting.items() if compat.has_tensors(s)}
        for kept in list(self._states.values()):
            kept.follow()

    def shard_of(self, param: Tensor) -> Shard | None:
        """Without a search each time, since each parameter may have an optimizer of its own."""
        model, name = self._places.get(id(param), ("", ""))
        engine = self._engines.get(model)
        if engine and (shard := engine.shards.get(name)) and shard.param is param:
            return shard
        self._find_places()
        return self.shard_of(param) if id(param) in self._places else None

    def _find_places(self) -> None:
        engines = self._engines.items()
        self._places = {id(s.param): (m, s.name) for m, e in engines for s in e.shards.values()}

    def add_optimizer(self, optimizer: Any) -> bool:
        """Returns whether its state is new, as after `load_state_dict`."""
        if (kept := self._optimizers.get(optimizer)) is None:
            kept = self._optimizers[optimizer] = _OptimizerState(optimizer)
            self._states[next(self._numbers)] = kept
        kept.follow()
        is_new, kept.is_new = kept.is_new, False
        return is_new

    def end_write(self, records: Sequence[StorageRecord]) -> None:
        for record in records:
            if record.name and record.name[0] == _MADE and record.name[2] != self.log.round:
                self._lasting[record] = record.storage()
        self.log.end_write(record.writes for record in records)

    def name_results(
        self, call: int, numbers: int, results: Iterable[tuple[StorageRecord, Any]]
    ) -> None:
        """All ranks have made this call. The hashes are of its tensors, and of all the rest."""
        self._calls[call] = count = self._calls.get(call, 0) + 1
        number, event = (call, self.log.round, count), self._streams.record_event()
        for index, (record, geometry) in enumerate(results):
            if record.name is None:
                record.geometry, record.writes.event = geometry, event
                # Ranks that made it with other numbers still read it together, and are told so.
                record.identity, record.numbers = hash((*number, index)), numbers
                record.name = (_MADE, *number, index, numbers)
                self._made[record.name] = record

    def name_of(self, record: StorageRecord) -> Name:
        if record.name and record.name[0] != _MADE and record.name[1] not in self._engines:
            record.name = None  # another model has taken over the weight
        if record.name is not None:
            return record.name
        for name, tensor in self._roles():
            if (other := record_of(rows := rows_in(tensor))).name is None:
                other.name, other.geometry = name, geometry_of(rows)
                other.identity = number_of(name)
            # All gradients are new at each step, and whoever reads one tends to read all.
            if name[0] == _STATE and record.name and record.name[0] != _STATE:
                break
        record.name = record.name or ()
        return record.name

    def _roles(self) -> Iterator[tuple[Name, Tensor]]:
        for model, engine in list(self._engines.items()):
            for shard in engine.shards.values():
                yield (_WEIGHT, model, shard.name), shard.param
                if isinstance(grad := compat.grad_of(shard.param), DTensor):
                    yield (_GRADIENT, model, shard.name), grad
        self._find_places()
        for number, kept in list(self._states.items()):
            for param in list(kept.state or ()):
                if place := self._places.get(id(param)):
                    for key, value in _state_of(kept, param).items():
                        if isinstance(value, DTensor):
                            yield (_STATE, *place, number, str(key)), value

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
            state = _state_of(self._states.get(name[3]), shard.param)
            tensor = next((value for key, value in state.items() if str(key) == name[4]), None)
        rows = rows_in(tensor) if isinstance(tensor, DTensor) else None
        is_replaced = rows is not None and (record_of(rows).name or name)[0] == _MADE
        return None if is_replaced else rows

    @torch.no_grad()
    def _answer(self, name: Iterable[Any], writes: int, steps: list[int]) -> Tensor | str:
        def is_as_asked() -> bool:
            return [record.writes.count, *self._moment_of(name)] == [writes, *steps]

        if type(rows := self._find(tuple(name))) is not Tensor:
            return _LACKS
        record = record_of(rows)
        if not is_as_asked():
            return _CHANGED
        events = self.log.events_before_reading(record.writes)
        copy = rows.clone() if rows.is_cpu else self._streams.to_host(rows, events)
        # This rank may be running on, and counts each write before it begins.
        return copy if is_as_asked() and self._is_in(name, record) else _CHANGED

    def _moment_of(self, name: Iterable[Any]) -> list[int]:
        """A tensor that `_find` makes anew has a version of its own."""
        rows = None if (name := tuple(name))[0] == _MADE else self._find(name)
        lent = 0 if rows is None else record_of(rows).writes.while_lent(rows)
        return [*self.log.progress()[:2], lent]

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

    def fetch_unsharded(self, shard: Shard) -> Tensor:
        record = record_of(rows := rows_in(shard.param))
        if not shard.shape:
            return rows.detach().clone()
        return torch.cat(self.parts_of(record, geometry_of(rows), record.writes.count), shard.dim)


def _state_of(kept: _OptimizerState | None, param: Tensor) -> Mapping[Any, Any]:
    state = kept.state.get(param) if kept and kept.state else None
    return dict(state) if isinstance(state, Mapping) else {}


def _describe(name: Name) -> str:
    if name[0] == _MADE:
        return "a tensor that was computed from shards"
    return repr(name[2]) if name[0] == _WEIGHT else f"the {name[0]} of {name[2]!r}"
