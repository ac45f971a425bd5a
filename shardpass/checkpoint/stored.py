"""What a file offers, whatever its format: values that are read when asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardpass.compat import tree_map_only
from shardpass.sharding.boxes import Box


class Stored(ABC):
    @abstractmethod
    def read(self) -> Any:
        """The whole value, on the host."""


class StoredTensor(Stored):
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Whether it was saved from a DTensor, if the file tells.
    was_sharded: bool | None = None

    @abstractmethod
    def read_into(self, out: Tensor, box: Box) -> None:
        """Fill `out` with one box of the tensor."""

    @abstractmethod
    def verify(self, box: Box) -> None:
        """Raise now what `read_into` would raise, before anything is overwritten."""

    def read(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(out, Box.whole(self.shape))
        return out


@dataclass
class StoredTree:
    path: Path
    #: Nested dicts and lists of `Stored`.
    tree: dict[str, Any]
    #: Equal on ranks that see the same save.
    identity: str
    #: Keys whose values differed between the saving ranks, and are now the first rank's.
    merged: list[str] = field(default_factory=list)
    #: The manifest's `count`.
    count: int = 0
    #: Whether it joins what several groups of ranks have saved.
    is_of_stages: bool = False
    #: The `config.json` beside it, if a library's `save_pretrained` has written it.
    config: dict[str, Any] | None = None


def read_all(tree: Any) -> Any:
    return tree_map_only(Stored, lambda stored: stored.read(), tree)


def host_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def plain_values(tensor: Tensor) -> Tensor:
    """A tensor subclass, such as quantized optimizer state, need not allow slices."""
    return tensor if type(tensor) is Tensor else host_copy(tensor)
