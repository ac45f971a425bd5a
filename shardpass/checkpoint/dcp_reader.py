"""Reads a folder in the format of `torch.distributed.checkpoint`, with or without our manifest."""

from __future__ import annotations

import hashlib
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

from torch import Tensor

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import Box

from .folder import OWN_PREFIX, manifest_name
from .index import INDEX_FILE, Chunk, Index, Item, decode_index
from .manifest import Manifest, decode_manifest
from .objects import from_bytes
from .stored import Stored, StoredTensor, StoredTree, plain_values
from .tree import RANKS, KeyPath, key_of, unflatten

_WAY_OUT = "Restore it from a copy, or use another checkpoint."


def open_checkpoint(folder: Path, rank: int, world_size: int) -> StoredTree:
    """The checkpoint as one of `world_size` ranks should see it."""
    payload = (folder / INDEX_FILE).read_bytes()
    index, digest = decode_index(payload, folder / INDEX_FILE), hashlib.sha256(payload).hexdigest()
    manifest = _read_manifest(folder, index, digest)
    data = _DataFiles(folder, index, manifest)
    if not rank:  # or each rank would look at each rank's file
        data.check_sizes()
    sharded = set(manifest.sharded) if manifest else None
    leaves: dict[KeyPath, Stored] = {
        item.path: _ChunkedTensor(item, data, sharded) if item.dtype else _Object(item, data)
        for item in index.items
    }
    merged = []
    if manifest:
        by_rank = {path: leaves.pop(path) for path in list(leaves) if path[0] == RANKS}
        if manifest.world_size == world_size:
            absent = set(manifest.absent.get(str(rank), ()))
            leaves = {path: leaf for path, leaf in leaves.items() if key_of(path) not in absent}
            leaves |= {path[2:]: leaf for path, leaf in by_rank.items() if path[1] == str(rank)}
        else:
            merged = list(dict.fromkeys(key_of(path[2:]) for path in by_rank))
    return StoredTree(folder, unflatten(leaves), digest, merged, manifest.count if manifest else 0)


def _read_manifest(folder: Path, index: Index, digest: str) -> Manifest | None:
    # By the files too: damage to one name must not switch the checksums off.
    names = {index.save_id} | index.ends.keys()
    if not any(name.startswith(OWN_PREFIX) for name in names):
        return None
    file = folder / manifest_name(Path(index.save_id).name)
    if not file.is_file():
        raise ShardpassError(f"{file}, which {INDEX_FILE} refers to, is missing. {_WAY_OUT}")
    manifest = decode_manifest(file.read_bytes(), file)
    if manifest.index_sha256 != digest:
        raise ShardpassError(f"{folder / INDEX_FILE} was altered after saving. {_WAY_OUT}")
    return manifest


class _DataFiles:
    def __init__(self, folder: Path, index: Index, manifest: Manifest | None) -> None:
        self._folder, self._index, self._manifest = folder, index, manifest
        self._touching: dict[tuple[int, Box], list[Box]] = {}

    def check_sizes(self) -> None:
        manifest = self._manifest
        for name, end in self._index.ends.items():
            file = self._folder / name
            if not file.is_file():
                raise ShardpassError(f"{file} is missing. {_WAY_OUT}")
            size = file.stat().st_size
            if size < end or (manifest and size != manifest.files[name]["size"]):
                what = "truncated" if size < end else "altered"
                raise ShardpassError(f"{file} is {what}: it has {size} bytes of {end}. {_WAY_OUT}")

    def chunks(self, item: Item, box: Box) -> list[Chunk]:
        """Those of an item that a box touches."""
        if (key := (id(item.boxes), box)) not in self._touching:
            self._touching[key] = [each for each in item.boxes if box.overlap(each).numel]
        return [self._index.chunk(key_of(item.path), each) for each in self._touching[key]]

    def read(self, chunk: Chunk, key: str) -> bytes:
        file = self._folder / chunk.file
        with file.open("rb") as stream:
            stream.seek(chunk.offset)
            payload = stream.read(chunk.length)
        if self._manifest:
            expected = self._manifest.files[chunk.file]["crc32"][str(chunk.offset)]
            is_intact = zlib.crc32(payload) == expected
        else:
            is_intact = _is_intact_archive(payload)
        if not is_intact:
            raise ShardpassError(f"{file} was altered: {key!r} fails its checksum. {_WAY_OUT}")
        return payload


def _is_intact_archive(payload: bytes) -> bool:
    """`torch.save` writes a zip archive, whose checksums `torch.load` does not look at."""
    try:
        with zipfile.ZipFile(io.BytesIO(payload)) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())
            return not has_checksums or archive.testzip() is None
    except Exception:  # damaged headers raise many kinds
        return False


class _Object(Stored):
    def __init__(self, item: Item, data: _DataFiles) -> None:
        self._key, self._data = key_of(item.path), data
        (self._chunk,) = data.chunks(item, Box.whole(()))

    def read(self) -> Any:
        return from_bytes(self._data.read(self._chunk, self._key), f"The saved {self._key}")


class _ChunkedTensor(StoredTensor):
    def __init__(self, item: Item, data: _DataFiles, sharded: set[str] | None) -> None:
        assert item.dtype is not None
        self.shape, self.dtype = item.shape, item.dtype
        self._key, self._item, self._data = key_of(item.path), item, data
        self.was_sharded = None if sharded is None else self._key in sharded

    def read_into(self, out: Tensor, box: Box) -> None:
        for chunk in self._data.chunks(self._item, box):
            values = from_bytes(self._data.read(chunk, self._key), f"The saved {self._key}")
            if not isinstance(values, Tensor) or values.shape != chunk.box.sizes:
                raise ShardpassError(
                    f"{chunk.file} does not hold {self._key!r} as {INDEX_FILE} says. {_WAY_OUT}"
                )
            common = box.overlap(chunk.box)
            common.view(out, box).copy_(common.view(plain_values(values.detach()), chunk.box))

    def verify(self, box: Box) -> None:
        for chunk in self._data.chunks(self._item, box):
            self._data.read(chunk, self._key)
