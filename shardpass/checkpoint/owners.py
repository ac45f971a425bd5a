"""Whose checkpoint a folder holds, so that no save replaces another's.

Groups of a job's ranks, such as pipeline stages, save without hearing of each other. The first to
claim a folder writes into it as a whole job would, and each other gets a folder inside it.
"""

from __future__ import annotations

import gc
import zlib
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from shardpass.errors import ShardpassError

from .coordinator import Ranks
from .folder import remove
from .index import INDEX_FILE
from .names import listed, plain_name

_CLAIM, _GROUP = "shardpass-first-of-{}", "shardpass-group-{}-of-{}"
# For each folder: the modules that this process last saved there, with their parameters' shapes.
_last_saved: dict[Path, WeakKeyDictionary[nn.Module, dict[str, torch.Size]]] = {}


def claim(folder: Path, ranks: Ranks) -> Path:
    """Where these ranks save. Only the first of them calls this."""
    size = dist.get_world_size()
    file, is_group = folder / _CLAIM.format(size), len(ranks) < size
    if is_group and (file.exists() or not _groups_in(folder)):
        with suppress(FileExistsError), file.open("x") as stream:
            stream.write(_name_of(ranks))
        if not _has_claimed(folder, ranks):
            (folder / _GROUP.format(_name_of(ranks), size)).mkdir(exist_ok=True)
    own = own_folder(folder, ranks)
    for other in folder.glob(_CLAIM.format("*")):
        if other != file or not is_group:
            remove(other)
    return own


def own_folder(folder: Path, ranks: Ranks) -> Path:
    """Where the checkpoint of these ranks is. A process outside any job has no `ranks`."""
    groups = _groups_in(folder)
    if ranks and len(ranks) < (size := dist.get_world_size()):
        if (own := folder / _GROUP.format(_name_of(ranks), size)) in groups:
            return own
        if _has_claimed(folder, ranks):
            return folder
        if not groups and _is_another_groups(folder, ranks):
            raise ShardpassError(
                f"{folder} was saved by another group of ranks than {list(ranks)}, which has no "
                f"checkpoint there. To load that group's, pass {folder / INDEX_FILE}."
            )
    if groups:
        raise ShardpassError(
            f"{folder} holds a checkpoint for each of several groups of ranks, and none is this "
            "caller's. Save to another folder. To read one, add its name to the path: "
            f"{listed([INDEX_FILE, *(group.name for group in groups)])}."
        )
    return folder


def folders_of_groups(folder: Path, ranks: Ranks) -> tuple[list[Path], Path | None]:
    """Those of all groups that have claimed a place in a folder, and that of these ranks."""
    groups = _groups_in(folder)
    if groups and ranks and _has_claimed(folder, ranks):
        own: Path | None = folder
    else:
        own = next((g for g in groups if ranks and f"-{_name_of(ranks)}-" in g.name), None)
    return [each for each in (folder, *groups) if (each / INDEX_FILE).is_file()], own


def refuse_to_replace(folder: Path, model: nn.Module) -> None:
    """A model that is still in use keeps its checkpoint, unless this one could take its place."""
    if _would_lose(folder, model) and (folder / INDEX_FILE).exists():
        gc.collect()  # a sharded model that was dropped lives on in its own cycles
        if lost := _would_lose(folder, model):
            raise ShardpassError(
                f"{folder} holds another model's checkpoint, whose {listed(lost)} would be lost. "
                "Give each model its own folder, or save an nn.ModuleDict of them. To replace "
                "the checkpoint, delete it first."
            )


def note_loaded(folder: Path) -> None:
    """A model that has loaded from a folder may go on to replace it."""
    _last_saved.pop(folder.resolve(), None)


def note_saved(folder: Path, model: nn.Module) -> None:
    _last_saved[folder.resolve()] = WeakKeyDictionary(
        {
            module: {plain_name(n): p.shape for n, p in module.named_parameters(prefix, False)}
            for prefix, module in model.named_modules()
        }
    )


def _would_lose(folder: Path, model: nn.Module) -> list[str]:
    shapes = {
        plain_name(name): p.shape for name, p in model.named_parameters(remove_duplicate=False)
    }
    own = set(model.modules())
    return [
        name
        for module, saved in list(_last_saved.get(folder.resolve(), {}).items())
        for name, shape in saved.items()
        if module not in own and shapes.get(name) != shape
    ]


def _name_of(ranks: Ranks) -> str:
    """Rows and columns of a mesh can begin with the same rank."""
    return f"{ranks[0]}.{zlib.crc32(repr(ranks).encode()):08x}"


def _groups_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(_GROUP.format("*", "*")))


def _is_another_groups(folder: Path, ranks: Ranks) -> bool:
    """In a job of another size, only its first rank can tell a group."""
    return any(
        file.name == _CLAIM.format(dist.get_world_size())
        or not file.read_text().startswith(f"{ranks[0]}.")
        for file in folder.glob(_CLAIM.format("*"))
    )


def _has_claimed(folder: Path, ranks: Ranks) -> bool:
    file = folder / _CLAIM.format(dist.get_world_size())
    return file.exists() and file.read_text() == _name_of(ranks)
