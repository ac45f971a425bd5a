"""`save` and `async_save`: agree on who writes what, write, and commit."""

from __future__ import annotations

import hashlib
import io
import logging
import os
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.passes.errors import ShardpassError
from shardpass.sharding.boxes import Box

from . import folder as files
from .coordinator import Coordinator, operation
from .index import Chunk, Index, encode_index
from .manifest import Manifest, encode_manifest
from .optimizers import Optimizers
from .owners import claim, note_saved, refuse_to_replace
from .shares import Division, Part, host_copy, parts_of
from .tree import key_of

UNTOUCHED = "Any earlier checkpoint at this path is still whole."
_EITHER = "This path holds the earlier checkpoint or the new one, whole."
_SHARE = "Give all ranks the same path, on a file system that they share."

_log = logging.getLogger("shardpass")


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> None:
    """Write a sharded checkpoint into the folder `path`, which all ranks must share.

    Every rank calls this. Whatever interrupts it, the folder holds the previous checkpoint or
    the new one, whole.

    Args:
        optimizer: an optimizer or a list of them.
        extra: plain data that `load` returns, such as the step and a scheduler's state.

    Raises:
        ShardpassError: on every rank, if any rank fails.
    """
    with operation(model, "save", UNTOUCHED) as coordinator:
        plan_save(coordinator, path, model, parts_of(model, optimizer, extra)).run()


def async_save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> Future[None]:
    """Like `save`, but returns once this rank's part is copied to host memory.

    Training can go on. The future ends when the checkpoint is committed, or with the error. The
    next save or load, and the end of the process, wait for it.
    """
    with operation(model, "async_save", UNTOUCHED) as coordinator:
        job = plan_save(coordinator, path, model, parts_of(model, optimizer, extra))
        job.parts = [part.snapshot() for part in job.parts]
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # one rank cannot cancel what all have agreed on

    def finish() -> None:
        try:
            with coordinator.together("async_save", UNTOUCHED):
                job.run()
        except BaseException as error:
            _log.error("%s", error)  # in case nobody asks the future
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=finish, name="shardpass-save", daemon=False).start()
    coordinator.pending = future
    return future


@dataclass
class _Job:
    coordinator: Coordinator
    folder: Path
    save_id: str
    #: What this rank writes.
    parts: list[Part]
    #: Filled on the leader alone.
    division: Division

    def run(self) -> None:
        try:
            chunks = self._write()
            self.coordinator.check()
        except Exception:
            # Nothing can refer to it yet, and on a full disk the space matters.
            files.remove(self._data_file)
            raise
        self.coordinator.aftermath = _EITHER
        self.coordinator.decide(chunks, self._commit)

    @property
    def _data_file(self) -> Path:
        return self.folder / files.data_name(self.save_id, self.coordinator.index)

    def _write(self) -> list[Any]:
        """Returns for each chunk its key, box, offset, length and checksum."""
        chunks: list[Any] = []
        if not self.parts:
            return chunks
        # Made here too: a network file system may be slow to show what another host has made.
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.durable(self._data_file) as stream:
            for part in self.parts:
                for box, payload in _payloads(part):
                    where = stream.tell(), len(payload), zlib.crc32(payload)
                    chunks.append((key_of(part.path), box, *where))
                    stream.write(payload)
        return chunks

    def _commit(self, reports: list[Any]) -> list[None]:
        items = self.division.items
        checksums: dict[str, dict[str, Any]] = {}
        for rank, chunks in enumerate(reports):
            name = files.data_name(self.save_id, rank)
            for key, box, offset, length, crc32 in chunks:
                items[key].chunks.append(Chunk(Box.of(*box), name, offset, length))
                about = checksums.setdefault(name, {"size": 0, "crc32": {}})
                about["size"], about["crc32"][str(offset)] = offset + length, crc32
            if chunks and not (self.folder / name).is_file():
                writer = self.coordinator.ranks[rank]
                raise ShardpassError(f"Rank {writer}'s file is not in {self.folder}. {_SHARE}")
        index = encode_index(Index(list(items.values()), self.save_id))
        digest = hashlib.sha256(index).hexdigest()
        division = self.division
        manifest = Manifest(
            self.coordinator.size, digest, checksums, division.sharded, division.absent
        )
        files.commit(self.folder, self.save_id, index, encode_manifest(manifest))
        return [None] * self.coordinator.size


def plan_save(coordinator: Coordinator, path: Any, model: nn.Module, parts: list[Part]) -> _Job:
    folder, division = files.as_path(path), Division()
    refuse_to_replace(folder, model)

    def assign(offers: list[Any]) -> list[Any]:
        shares = division.divide(offers)
        files.make(folder)
        own, save_id = claim(folder, coordinator.ranks), files.new_save_id()
        files.remove_unused(own)  # what interrupted saves have left
        return [(str(own.relative_to(folder)), save_id, share) for share in shares]

    offers = [part.offer(coordinator.size) for part in parts]
    inner, save_id, share = coordinator.decide(offers, assign)
    note_saved(folder, model)
    ours = [parts[number]._replace(path=tuple(key_path)) for number, key_path in share]
    return _Job(coordinator, folder / inner, save_id, ours, division)


def _payloads(part: Part) -> Iterator[tuple[Box, bytes | memoryview]]:
    if not isinstance(part.value, Tensor):
        yield part.box, part.value
        return
    for box in part.box.pieces(part.value.itemsize):
        stream = io.BytesIO()
        # A copy, since `torch.save` would write all the storage that a view belongs to.
        torch.save(host_copy(box.view(part.value, part.box)), stream)
        yield box, stream.getbuffer()
