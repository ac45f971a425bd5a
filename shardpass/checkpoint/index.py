"""The `.metadata` file of PyTorch's distributed checkpoints: which bytes hold which value.

It is a pickle. We write it with PyTorch's classes, so that PyTorch reads it, but read it into
inert records: nothing that it names is imported or called, and PyTorch may change its classes.
"""

from __future__ import annotations

import gc
import io
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import Box

from . import compat
from .tree import KeyPath, key_of

INDEX_FILE = ".metadata"
# The last without frames, and in which a pickle names the slots of its memo: so they can be joined.
_PROTOCOL = 3
_EMPTY_DICT = pickletools.optimize(pickle.dumps({}, _PROTOCOL))


class Chunk(NamedTuple):
    """A run of bytes that `torch.save` wrote: a box of a tensor, or an object."""

    box: Box
    file: str
    offset: int
    length: int


@dataclass
class Item:
    path: KeyPath
    #: `None` for an object.
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    #: One for each chunk. Items that are split alike may share the list.
    boxes: list[Box]


@dataclass
class Index:
    file: Path
    save_id: str
    items: list[Item]
    #: How far each data file is used.
    ends: dict[str, int]
    locations: dict[tuple[str, tuple[int, ...]], Any]

    def chunk(self, key: str, box: Box) -> Chunk:
        with _reading(self.file):
            location = self.locations[key, box.offsets]
            return Chunk(box, location.relative_path, int(location.offset), int(location.length))


def encode_locations(chunks: Iterable[tuple[str, Chunk, bool]]) -> bytes:
    """A rank's part of the index, from the key of each chunk and whether it is of a tensor.

    These are the instructions of a pickle that put entries into a dict. All ranks make theirs at
    once, and the leader only joins them.
    """
    from torch.distributed.checkpoint import metadata as dcp

    locations = {
        dcp.MetadataIndex(key, chunk.box.offsets if is_tensor else None): compat.storage_info(
            *chunk[1:]
        )
        for key, chunk, is_tensor in chunks
    }
    pickled = pickletools.optimize(pickle.dumps(locations, _PROTOCOL))
    return pickled[len(_EMPTY_DICT) - 1 : -1]


def encode_index(items: Iterable[Item], save_id: str, locations: Iterable[bytes]) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp

    entries: dict[str, Any] = {}
    paths: dict[str, KeyPath] = {}
    shared: dict[int, list[Any]] = {}
    for item in items:
        paths[key := key_of(item.path)] = item.path
        if item.dtype is None:
            entries[key] = dcp.BytesStorageMetadata()
            continue
        if id(item.boxes) not in shared:
            boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in item.boxes]
            shared[id(item.boxes)] = boxes
        properties, size = dcp.TensorProperties(item.dtype), torch.Size(item.shape)
        entries[key] = dcp.TensorStorageMetadata(properties, size, shared[id(item.boxes)])
    metadata = dcp.Metadata(entries, paths, {}, dcp.StorageMeta(save_id=save_id), "1.0.0")
    # Without its last two instructions, this leaves the empty dict of locations on top.
    head = pickletools.optimize(pickle.dumps((metadata, metadata.storage_data), _PROTOCOL))
    assert head.endswith(pickle.TUPLE2 + pickle.STOP)
    return b"".join([head[:-2], *locations, pickle.POP, pickle.STOP])


def decode_index(payload: bytes, file: Path) -> Index:
    with _reading(file):
        metadata = vars(_Unpickler(io.BytesIO(payload)).load())
        paths = metadata.get("planner_data") or {}
        locations, ends = {}, dict[str, int]()
        for where, location in metadata["storage_data"].items():
            locations[where.fqn, getattr(where, "offset", None) or ()] = location
            if extension := getattr(location, "transform_descriptors", None):
                raise ValueError(f"it needs the extension {extension}")
            if (end := location.offset + location.length) > ends.get(location.relative_path, -1):
                ends[location.relative_path] = end
        for name in map(PurePath, ends):
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"it refers to {name}, outside its folder")
        shared: dict[Any, list[Box]] = {}
        items = [
            _item(key, tuple(paths.get(key, (key,))), entry, shared)
            for key, entry in metadata["state_dict_metadata"].items()
        ]
        save_id = str(getattr(metadata.get("storage_meta"), "save_id", ""))
        return Index(file, save_id, items, ends, locations)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    # A large index has millions of records, which the collector would scan again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    except Exception as error:  # a damaged pickle can raise anything
        raise ShardpassError(
            f"{file} is damaged, or is not a checkpoint's index ({type(error).__name__}: "
            f"{error}). Restore it from a copy, or use another checkpoint."
        ) from error
    finally:
        if was_collecting:
            gc.enable()


def _item(key: str, path: KeyPath, entry: Any, shared: dict[Any, list[Box]]) -> Item:
    if not vars(entry):
        return Item(path, None, (), [Box.whole(())])
    full = Box.whole(entry.size)
    if (likeness := (id(entry.chunks), full)) not in shared:
        boxes = [Box.of(box.offsets, box.sizes) for box in entry.chunks]
        if sum(box.overlap(full).numel for box in set(boxes)) != full.numel:
            raise ValueError(f"the chunks of {key!r} do not add up to its shape")
        shared[likeness] = [box for box in boxes if box.numel]
    return Item(path, entry.properties.state[0], full.sizes, shared[likeness])


class _Record:
    def __init__(self, *args: Any) -> None:
        pass


class _Properties(_Record):
    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.startswith(("torch.distributed.checkpoint.", "torch.serialization", "pathlib")):
            return _Properties if name == "TensorProperties" else _Record
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
