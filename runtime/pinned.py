"""Pinned host memory, the only kind that a device copies to and from in the background.

PyTorch rounds each pinned block up to a power of two, so tensors that are pinned one at a time can
take nearly twice their bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .transport.buffers import aligned_sizes


class PinnedArena:
    """Packs long-lived tensors into few blocks. Each tensor still has a storage of its own."""

    def __init__(self, nbytes: int) -> None:
        """`nbytes` is about what all the tensors will take."""
        self._to_come = nbytes
        #: Each block's storage, with how many of its bytes are unused.
        self._room: dict[Any, int] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = torch.Size(shape).numel()
        (size,) = aligned_sizes([(count, dtype)])
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        fitting = [block for block, room in self._room.items() if room >= size]
        block = min(fitting, key=self._room.__getitem__) if fitting else self._new_block(size)
        start = block.nbytes() - self._room[block]
        self._room[block] -= size
        self._to_come -= size
        own: Any = block[start : start + count * dtype.itemsize]
        return torch.empty(0, dtype=dtype, device="cpu").set_(own).view(shape).data

    def copy_of(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor:  # only a subclass knows its parts
            return tensor.cpu().pin_memory()
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def _new_block(self, size: int) -> Any:
        """The largest power of two that the remaining tensors will fill, or all but fill."""
        rest = max(self._to_come, size)
        bits = min((rest - 1).bit_length(), (rest + size).bit_length() - 1)
        block = torch.empty(2**bits, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._room[block.untyped_storage()] = 2**bits
        return block.untyped_storage()
