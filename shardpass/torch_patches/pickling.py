"""A pickled shard has only this rank's rows, so every rank must save its own, to a file of its own.

Ranks tell each other through the store, where one that waits in vain disturbs no collective. Each
looks only at the next rank: if some ranks save and others do not, one finds its neighbour missing.
"""

from __future__ import annotations

import inspect
import json
import os
import socket
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import store_of, timeout_of

from .owners import Pickling

#: How long the first rank waits for one that has never saved a shard. It is the first rank that
#: scripts let save alone, and the others may then sit in a barrier until the group's timeout.
PATIENCE_SECONDS = 20.0
_WAY_OUT = "Have every rank call shardpass.save, or shardpass.full_state_dict for a plain copy."


@dataclass
class _Progress:
    #: The shards that this rank has pickled, and the next one as last seen, with its file.
    ours: int = 0
    theirs: int = 0
    their_file: str = ""


_progress: WeakKeyDictionary[dist.ProcessGroup, _Progress] = WeakKeyDictionary()


def check_that_all_save(tensor: DTensor) -> None:
    mesh = tensor.device_mesh
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if Pickling.refusal:
            raise ShardpassError(Pickling.refusal)
        if mesh.size(dim) > 1:
            _meet_next_rank(mesh.get_group(dim), torch.device(mesh.device_type))


def _meet_next_rank(group: dist.ProcessGroup, device: torch.device) -> None:
    store, progress = store_of(group), _progress.setdefault(group, _Progress())
    place, file = group.rank(), _file_being_saved()
    following = (place + 1) % group.size()
    ours, theirs = (f"shardpass/pickled/{each}" for each in (place, following))
    seconds = timeout_of(group, device) if place or progress.theirs else PATIENCE_SECONDS
    store.set(ours, json.dumps([progress.ours + 1, file]))
    deadline = time.monotonic() + seconds
    while progress.theirs <= progress.ours:
        if store.check([theirs]):
            progress.theirs, progress.their_file = json.loads(store.get(theirs))
        if progress.theirs > progress.ours:
            break
        if time.monotonic() > deadline:
            store.set(ours, json.dumps([progress.ours, ""]))
            raise ShardpassError(
                f"Rank {dist.get_rank()} is pickling a sharded tensor, as torch.save of a "
                f"state_dict() does, but rank {dist.get_global_rank(group, following)} has not "
                f"done so within {seconds:g} s. The file would hold only one rank's rows. "
                + _WAY_OUT
            )
        time.sleep(0.005)
    progress.ours += 1
    if file and file == progress.their_file:
        raise ShardpassError(
            f"Several ranks are saving sharded tensors to {file}, which would keep only one rank's "
            f"rows. {_WAY_OUT}"
        )


def _file_being_saved() -> str:
    """With its host, if `torch.save` is at work. Pickle tells an object nothing of its file."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.serialization.save.__code__:
        frame = frame.f_back
    file = frame.f_locals.get("f") if frame else None
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if not isinstance(path, (str, os.PathLike)):
        return ""
    return f"{socket.gethostname()}:{os.path.realpath(path)}"
