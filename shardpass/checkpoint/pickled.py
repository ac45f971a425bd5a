"""Weights in a file from `torch.save`, such as `pytorch_model.bin`. Nothing in it is run."""

from __future__ import annotations

import hashlib
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import Box

from .stored import StoredTensor, StoredTree

SUFFIXES = (".bin", ".pt", ".pth")


class _Loaded(StoredTensor):
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self._tensor = tuple(tensor.shape), tensor.dtype, tensor.detach()

    def read_into(self, out: Tensor, box: Box) -> None:
        out.copy_(box.view(self._tensor))

    def verify(self, box: Box) -> None:
        """Opening the file has checked all that can be."""


def open_pickled(file: Path) -> StoredTree:
    try:
        # Mapped, so that a rank reads only its own rows. Files from before torch 1.6 cannot be.
        state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):  # newer releases no longer read the older one safely
            raise ShardpassError(
                f"{file} is damaged, or has the format from before torch 1.6. "
                "Download or copy it again. If you trust an old file, load it with "
                "torch.load(weights_only=False), and save it again."
            ) from error
        raise ShardpassError(
            f"{file} is no file of plain weights: it is damaged, or holds objects whose loading "
            "could run code. Save the model's state_dict() alone."
        ) from error
    except Exception as error:
        raise ShardpassError(
            f"{file} cannot be read ({type(error).__name__}: {error}). Download or copy it again."
        ) from error
    tree = _tensors_in(state, file) if isinstance(state, dict) else {}
    if not tree:
        raise ShardpassError(f"{file} holds no state_dict(). Save the model's, and pass that file.")
    identity = hashlib.sha256(repr((file.stat().st_size, list(tree))).encode())
    return StoredTree(file, tree, identity.hexdigest())


def _tensors_in(state: dict[Any, Any], file: Path) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            if type(value.data) is not Tensor:
                raise ShardpassError(
                    f"{key!r} in {file} is a {type(value).__name__}, as when one rank saves its "
                    "shards. Save with shardpass.save, or save shardpass.full_state_dict(model)."
                )
            tree[str(key)] = _Loaded(value)
        elif isinstance(value, dict) and "param_groups" not in value:
            tree[str(key)] = _tensors_in(value, file)
    return {key: inner for key, inner in tree.items() if inner}
