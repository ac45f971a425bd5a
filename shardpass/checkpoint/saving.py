"""`save` and `async_save`: agree on who writes what, write, and commit."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.errors import ShardpassError, log
from shardpass.sharding.boxes import Box

from . import folder as files
from .coordinator import Coordinator, operation
from .division import Division, divide
from .index import Chunk, encode_index, encode_locations
from .manifest import Manifest, encode_manifest
from .optimizers import Optimizers
from .owners import claim, note_saved, refuse_to_replace
from .shares import Part, parts_of
from .stages import SAVE_BITS, Models, as_one_model, job_number
from .stored import host_copy, plain_values
from .tree import key_of

UNTOUCHED = "Any earlier checkpoint at this path is still whole."
_EITHER = "This path holds the earlier checkpoint or the new one, whole."
_SHARE = "Give all ranks the same path, on a file system that they share."

_saves: Counter[Path] = Counter()


def save(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> None:
    """Write a sharded checkpoint into the folder `path`, which all ranks must share.

    Every rank calls this. Whatever interrupts it, the folder holds the previous checkpoint or
    the new one, whole. After Ctrl-C or a preemption signal, it saves the last finished step.

    Args:
        model: a module, or a list of this rank's pipeline stages.
        optimizer: an optimizer or a list of them.
        extra: plain data that `load` returns, such as the step and a scheduler's state.

    Raises:
        ShardpassError: on every rank, if any rank fails.
    """
    model = as_one_model(model)
    with operation(model, "save", UNTOUCHED, is_save=True) as coordinator:
        plan_save(coordinator, path, model, parts_of(model, optimizer, extra)).run()


def async_save(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> Future[None]:
    """Like `save`, but returns once this rank's part is copied to host memory.

    Training can go on. The future ends when the checkpoint is committed, or with the error. The
    next save or load, and the end of the process, wait for it.
    """
    model = as_one_model(model)
    with operation(model, "async_save", UNTOUCHED, is_save=True) as coordinator:
        job = plan_save(coordinator, path, model, parts_of(model, optimizer, extra))
        job.division.parts = [part.snapshot() for part in job.division.parts]
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # one rank cannot cancel what all have agreed on

    def finish() -> None:
        try:
            with coordinator.together("async_save", UNTOUCHED):
                job.run()
        except BaseException as error:
            log.error("%s", error)  # in case nobody asks the future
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
    division: Division
    #: The same for stages that belong to one save: it tells the job, and which of its saves.
    count: int

    def run(self) -> None:
        try:
            report = self._write()
            self.coordinator.check()
        except Exception:
            # Nothing can refer to it yet, and on a full disk the space matters.
            files.remove(self._data_file)
            raise
        self.coordinator.aftermath = _EITHER
        self.coordinator.decide(report, self._commit)

    @property
    def _data_file(self) -> Path:
        return self.folder / files.data_name(self.save_id, self.coordinator.index)

    def _write(self) -> dict[str, Any] | None:
        if not self.division.parts:
            return None
        chunks, checksums, name = [], {}, self._data_file.name
        # Made here too: a network file system may be slow to show what another host has made.
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.durable(self._data_file) as stream:
            for part in self.division.parts:
                for box, payload in _payloads(part):
                    chunk = Chunk(box, name, stream.tell(), len(payload))
                    chunks.append((key_of(part.path), chunk, part.dtype is not None))
                    checksums[str(chunk.offset)] = zlib.crc32(payload)
                    stream.write(payload)
        if not chunks:
            files.remove(self._data_file)
        return report_of(chunks, checksums)

    def _commit(self, reports: list[Any]) -> None:
        for at, (rank, report) in enumerate(zip(self.coordinator.ranks, reports, strict=True)):
            if report and not (self.folder / files.data_name(self.save_id, at)).is_file():
                raise ShardpassError(f"Rank {rank}'s file is not in {self.folder}. {_SHARE}")
        commit(self.folder, self.save_id, self.division, reports, self.count)


def report_of(chunks: list[tuple[str, Chunk, bool]], checksums: dict[str, int]) -> Any:
    """What the leader needs of a rank's file."""
    if not chunks:
        return None
    last, locations = chunks[-1][1], zlib.compress(encode_locations(chunks), 1)
    about = {"size": last.offset + last.length, "crc32": checksums}
    return {"file": about, "locations": base64.b64encode(locations).decode()}


def commit(folder: Path, save_id: str, division: Division, reports: list[Any], count: int) -> None:
    written = {files.data_name(save_id, at): each for at, each in enumerate(reports) if each}
    locations = (zlib.decompress(base64.b64decode(each["locations"])) for each in written.values())
    index = encode_index(division.items.values(), save_id, locations)
    about = {name: each["file"] for name, each in written.items()}
    digest = hashlib.sha256(index).hexdigest()
    manifest = Manifest(len(reports), digest, about, division.sharded, division.absent, count)
    files.commit(folder, save_id, index, encode_manifest(manifest))


def plan_save(coordinator: Coordinator, path: Any, model: nn.Module, parts: list[Part]) -> _Job:
    folder = files.as_path(path)
    refuse_to_replace(folder, model)
    division, place = divide(coordinator, parts), None
    if coordinator.is_leader:
        files.make(folder)
        own = claim(folder, coordinator.ranks)
        files.remove_unused(own)  # what interrupted saves have left
        place = str(own.relative_to(folder)), files.new_save_id()
    inner, save_id = coordinator.from_leader(place)
    note_saved(folder, model)
    _saves[folder] += 1
    count = (job_number() << SAVE_BITS) + _saves[folder] if coordinator.is_leader else 0
    return _Job(coordinator, folder / inner, save_id, division, count)


def _payloads(part: Part) -> Iterator[tuple[Box, bytes | memoryview]]:
    if not isinstance(part.value, Tensor):
        yield part.box, part.value
        return
    values = plain_values(part.value)
    for box in part.box.pieces(values.itemsize):
        stream = io.BytesIO()
        # A copy, since `torch.save` would write all the storage that a view belongs to.
        torch.save(host_copy(box.view(values, part.box)), stream)
        yield box, stream.getbuffer()
