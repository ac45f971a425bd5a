"""The `.metadata` file of PyTorch's distributed checkpoints: which bytes hold which value.

It is a pickle. We write it with PyTorch's classes, so that PyTorch reads it, but read it into
inert records: nothing that it names is imported or called, and PyTorch may change its classes.
"""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch

from shardpass.passes.errors import ShardpassError
from shardpass.sharding.boxes import Box

from . import compat
from .tree import KeyPath, key_of

INDEX_FILE = ".metadata"


class Chunk(NamedTuple):
    """A run of bytes that `torch.save` wrote: a box of a tensor, or an object."""

    box: Box
    file: str
    offset: int
    length: int


@dataclass
class Item:
    path: KeyPath
    #: `None` for an object, which has one chunk.
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    chunks: list[Chunk] = field(default_factory=list)


@dataclass
class Index:
    items: list[Item]
    save_id: str


def encode_index(index: Index) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp

    entries: dict[str, Any] = {}
    locations = {}
    for item in index.items:
        key = key_of(item.path)
        for number, chunk in enumerate(item.chunks):
            where = (chunk.box.offsets, number) if item.dtype else (None, None)
            location = compat.storage_info(chunk.file, chunk.offset, chunk.length)
            locations[dcp.MetadataIndex(key, *where)] = location
        if item.dtype is None:
            entries[key] = dcp.BytesStorageMetadata()
        else:
            boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, c.box)) for c in item.chunks]
            properties = dcp.TensorProperties(item.dtype)
            entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(item.shape), boxes)
    paths = {key_of(item.path): item.path for item in index.items}
    about = dcp.StorageMeta(save_id=index.save_id)
    return pickle.dumps(dcp.Metadata(entries, paths, locations, about, "1.0.0"), protocol=4)


def decode_index(payload: bytes, file: Path) -> Index:
    try:
        metadata = _Unpickler(io.BytesIO(payload)).load().state
        paths = metadata.get("planner_data") or {}
        locations = {
            (where.state["fqn"], where.state.get("offset") or ()): location.state
            for where, location in metadata["storage_data"].items()
        }
        items = [
            _item(key, tuple(paths.get(key, (key,))), entry.state, locations)
            for key, entry in metadata["state_dict_metadata"].items()
        ]
        about = metadata.get("storage_meta")
        return Index(items, str(about.state.get("save_id")) if about else "")
    except Exception as error:  # a damaged pickle can raise anything
        raise ShardpassError(
            f"{file} is damaged, or is not a checkpoint's index ({type(error).__name__}: "
            f"{error}). Restore it from a copy, or use another checkpoint."
        ) from error


def _item(key: str, path: KeyPath, entry: Any, locations: dict[Any, Any]) -> Item:
    def chunk(box: Box) -> Chunk:
        location = locations[key, box.offsets]
        file = PurePath(location["relative_path"])
        if file.is_absolute() or ".." in file.parts:
            raise ValueError(f"it refers to {file}, outside its folder")
        if location.get("transform_descriptors"):
            raise ValueError(f"it needs the extension {location['transform_descriptors']}")
        return Chunk(box, str(file), int(location["offset"]), int(location["length"]))

    if not entry:
        return Item(path, None, (), [chunk(Box.whole(()))])
    boxes = [Box.of(box.state["offsets"], box.state["sizes"]) for box in entry["chunks"]]
    whole = Box.whole(entry["size"])
    if sum(box.overlap(whole).numel for box in set(boxes)) != whole.numel:
        raise ValueError(f"the chunks of {key!r} do not add up to its shape")
    chunks = [chunk(box) for box in boxes if box.numel]
    return Item(path, entry["properties"].state[0], whole.sizes, chunks)


class _Record:
    state: Any = None

    def __init__(self, *args: Any) -> None:
        pass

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
            return _Record
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
