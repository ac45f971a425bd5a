"""The stages of a pipeline as one model: several in a process, and those that saved apart."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import store_of

from .coordinator import Ranks
from .dcp_reader import open_checkpoint
from .index import INDEX_FILE
from .names import STAGE, listed, plain_name
from .owners import folders_of_groups
from .stored import StoredTree
from .tree import EXTRA, MODEL, OPTIMIZER, SHARDED

Models = nn.Module | Sequence[nn.Module]
#: In a manifest's `count`, the job's number comes before these.
SAVE_BITS = 24


def as_one_model(model: Models) -> nn.Module:
    """A list of stages keeps their own names, so that another split finds them."""
    if not isinstance(model, list | tuple) or not all(isinstance(m, nn.Module) for m in model):
        return model  # type: ignore[return-value]
    names = Counter(plain_name(name) for stage in model for name in stage.state_dict())
    if twice := [name for name, count in names.items() if count > 1]:
        raise ShardpassError(
            f"Several of the stages have {listed(twice)}. Keep the names that layers have in the "
            "whole model, or pass an nn.ModuleDict of the stages."
        )
    return nn.ModuleDict({f"{STAGE}{number}": stage for number, stage in enumerate(model)})


def open_stages(
    folder: Path, ranks: Ranks, index: int, names: Collection[str]
) -> StoredTree | None:
    """What all groups saved to a folder, if they are parts of one model.

    `None` if they are not, or if the caller's own group has saved just these `names`.
    """
    folders, own = folders_of_groups(folder, ranks)
    if len(folders) < 2:
        return None
    parts: list[StoredTree] = []
    for each in sorted(folders, key=lambda each: each != own):
        parts.append(open_checkpoint(each, index, len(ranks) or 1))
        is_as_saved = own in folders and parts[0].tree.get(MODEL, {}).keys() == set(names)
        # Within the job that saves, another group may simply not have finished yet.
        if is_as_saved and parts[-1].count >> SAVE_BITS == job_number():
            return None
    weights: dict[str, Any] = {}
    for part in parts:
        for name, stored in part.tree.get(MODEL, {}).items():
            if weights.setdefault(name, stored) is not stored and vars(stored).get("was_sharded"):
                return None
    if len({part.count for part in parts}) > 1:
        raise ShardpassError(
            f"The stages in {folder} are from different saves, as after a crash during one. Use "
            "another checkpoint. If they are separate models, have each load its own: "
            f"{listed(str((each / INDEX_FILE).relative_to(folder)) for each in folders)}."
        )
    if is_as_saved:
        return None
    tree: dict[str, Any] = {MODEL: weights}
    if optimizers := [part.tree[OPTIMIZER] for part in parts if OPTIMIZER in part.tree]:
        tree[OPTIMIZER] = {
            "state": {k: v for each in optimizers[::-1] for k, v in each.get("state", {}).items()},
            "param_groups": [group for each in optimizers for group in each["param_groups"]],
        }
    tree |= {key: parts[0].tree[key] for key in (EXTRA, SHARDED) if key in parts[0].tree}
    identity = hashlib.sha256("".join(part.identity for part in parts).encode()).hexdigest()
    merged = [key for part in parts for key in part.merged]
    return StoredTree(folder, tree, identity, merged, is_of_stages=True)


def job_number() -> int:
    """Random, and the same on all ranks. Each job counts its saves from one."""
    assert dist.group.WORLD is not None
    key = f"shardpass/job/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return int(store_of(dist.group.WORLD).compare_set(key, "", str(secrets.randbits(28))))
