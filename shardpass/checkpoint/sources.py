"""Tells what a path holds, and finds the model and the optimizer in it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardpass.errors import ShardpassError

from .coordinator import Coordinator, Ranks
from .dcp_reader import open_checkpoint
from .folder import as_path
from .index import INDEX_FILE
from .names import listed
from .owners import note_loaded, own_folder
from .pickled import SUFFIXES, open_pickled
from .safetensors_format import open_file
from .stages import open_stages
from .stored import StoredTree
from .tree import EXTRA, MODEL, KeyPath, key_of

_MAP_SUFFIX = ".safetensors.index.json"
# In the order in which transformers and diffusers look.
_USUAL_FILES = (
    "model.safetensors",
    f"model{_MAP_SUFFIX}",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    f"diffusion_pytorch_model{_MAP_SUFFIX}",
    "diffusion_pytorch_model.safetensors",
)


def open_source(
    path: Any, ranks: Ranks = (), index: int = 0, names: Collection[str] | None = ()
) -> StoredTree:
    """What the rank at `index` among `ranks` should see, or without them a lone process.

    `names` are those of the model to fill. With `None`, stages that saved apart stay apart.
    """
    path = as_path(path)
    if not path.exists():
        raise ShardpassError(
            f"{path} does not exist. Pass a checkpoint's folder, a safetensors file, or a Hugging "
            "Face model folder that you have downloaded."
        )
    if names is not None and (stages := open_stages(path, ranks, index, names)):
        return stages
    path = path.parent if path.name == INDEX_FILE else own_folder(path, ranks)
    if (path / INDEX_FILE).is_file():
        return open_checkpoint(path, index, len(ranks) or 1)
    is_usual = path.is_dir() or path.name in _USUAL_FILES
    beside = (path if path.is_dir() else path.parent) / "config.json"
    config = read_settings(beside) if is_usual and beside.is_file() else None
    file = _weights_in(path, config or {}) if path.is_dir() else path
    source = _open_weight_map(file) if file.suffix == ".json" else _open_weights(file)
    return replace(source, config=config)


def open_together(
    coordinator: Coordinator, path: Any, names: Collection[str] | None = None
) -> StoredTree:
    source = open_source(path, coordinator.ranks, coordinator.index, names)
    note_loaded(as_path(path))
    coordinator.require_same(source.identity[:16], f"the checksum of what they find at {path}")
    return source


def models_in(source: StoredTree) -> dict[KeyPath, dict[str, Any]]:
    """The parts of the tree that may be a model's state."""
    nodes = {path: node for path, node in _nodes(source.tree) if "param_groups" not in node}
    if not nodes:
        raise ShardpassError(f"{source.path} holds an optimizer and no model.")
    return nodes


def find_weights(source: StoredTree, names: Collection[str]) -> dict[str, Any]:
    """The part of the tree that has the most of a model's `names`."""
    nodes = models_in(source)
    merits = {
        path: (sum(name in node for name in names), path[-1:] == (MODEL,), not path)
        for path, node in nodes.items()
    }
    highest = max(merits.values())
    best = [path for path in nodes if merits[path] == highest]
    if len(best) > 1:
        raise ShardpassError(
            f"{source.path} has several models: {listed(map(key_of, best))}. Save the one to use "
            f"under the key {MODEL!r}, or load with torch.distributed.checkpoint."
        )
    return nodes[best[0]]


def find_optimizer(source: StoredTree) -> dict[str, Any]:
    found = {path: node for path, node in _nodes(source.tree) if "param_groups" in node}
    if not found:
        raise ShardpassError(f"{source.path} holds no optimizer state. Load without the optimizer.")
    if len(found) > 1:
        raise ShardpassError(
            f"{source.path} has several optimizers: {listed(map(key_of, found))}. Load those with "
            "torch.distributed.checkpoint."
        )
    return next(iter(found.values()))


def _nodes(node: dict[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    yield path, node
    if "param_groups" not in node:
        for key, inner in node.items():
            if isinstance(inner, dict) and (*path, key) != (EXTRA,):
                yield from _nodes(inner, (*path, key))


def read_settings(file: Path) -> dict[str, Any]:
    """What a library has written beside the weights."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ShardpassError(f"{file} is no JSON object ({error}). Copy it again.") from error


def _weights_in(folder: Path, config: dict[str, Any]) -> Path:
    if any(folder.glob("*.distcp")):  # safetensors beside these would be of an earlier export
        raise ShardpassError(
            f"{folder / INDEX_FILE} is missing: the save did not finish, or a copy left out this "
            "hidden file. Restore it, or use another checkpoint."
        )
    if name := config.get("transformers_weights"):
        return _file_in(folder / "config.json", str(name))
    others = (f"*{_MAP_SUFFIX}", "*.safetensors", "*_model.bin", "*.bin.index.json")
    for pattern in (*_USUAL_FILES, *others):
        files = sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
        if len(files) == 1:
            return files[0]
        if files:
            raise ShardpassError(
                f"{folder} has {listed(file.name for file in files)}, and no model{_MAP_SUFFIX} "
                "that says which to use. Restore that file, or pass the path of one."
            )
    raise ShardpassError(
        f"{folder} holds no checkpoint: it has neither {INDEX_FILE} nor a file of weights. Pass "
        "the folder that was saved to."
    )


def _file_in(listing: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ShardpassError(f"{listing} refers to {name}, outside its folder. Move it there.")
    if not (file := listing.parent / name).is_file():
        raise ShardpassError(f"{file}, which {listing.name} lists, is missing. Restore it.")
    return file


def _open_weights(file: Path) -> StoredTree:
    return open_pickled(file) if file.suffix in SUFFIXES else open_file(file)


def _open_weight_map(file: Path) -> StoredTree:
    try:
        weight_map = json.loads(file.read_bytes())["weight_map"]
        shard_files = {name: _file_in(file, name) for name in sorted(set(weight_map.values()))}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardpassError(
            f"{file} is not JSON with a weight_map from keys to files ({type(error).__name__}: "
            f"{error}). Download or copy it again."
        ) from error
    shards = {name: _open_weights(shard_file) for name, shard_file in shard_files.items()}
    # As for transformers, a tensor that the map leaves out still counts.
    tensors = {key: value for shard in shards.values() for key, value in shard.tree.items()}
    for key, name in weight_map.items():
        if key not in shards[name].tree:
            raise ShardpassError(
                f"{shard_files[name]} lacks {key!r}, which {file.name} puts there. Download or "
                "copy the folder again."
            )
        tensors[key] = shards[name].tree[key]
    identity = hashlib.sha256("".join(shard.identity for shard in shards.values()).encode())
    return StoredTree(file.parent, tensors, identity.hexdigest())
