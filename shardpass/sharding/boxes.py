"""Rectangular parts of a tensor: the one notion of layout that all meshes and files share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of

#: Files are read and written in pieces of about this size, which bounds the memory needed.
PIECE_BYTES = 16 * 2**20


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, offsets: Sequence[int], sizes: Sequence[int]) -> Box:
        return cls(tuple(map(int, offsets)), tuple(map(int, sizes)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls.of([0] * len(shape), shape)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: Box) -> Box:
        starts = [max(pair) for pair in zip(self.offsets, other.offsets, strict=True)]
        ends = [min(pair) for pair in zip(self._ends(), other._ends(), strict=True)]
        sizes = [max(end - start, 0) for start, end in zip(starts, ends, strict=True)]
        return Box.of(starts, sizes)

    def view(self, tensor: Tensor, held: Box | None = None) -> Tensor:
        """This box within `tensor`, which holds the box `held`, or else the whole."""
        origin = (held or Box.whole(tensor.shape)).offsets
        for dim, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            tensor = tensor.narrow(dim, offset - origin[dim] if size else 0, size)
        return tensor

    def pieces(self, itemsize: int) -> Iterator[Box]:
        """Runs of rows, of about `PIECE_BYTES` each."""
        if not self.sizes:
            yield self
        elif self.numel:
            step = max(PIECE_BYTES // (math.prod(self.sizes[1:]) * itemsize), 1)
            for row in range(0, self.sizes[0], step):
                yield Box(
                    (self.offsets[0] + row, *self.offsets[1:]),
                    (min(step, self.sizes[0] - row), *self.sizes[1:]),
                )

    def _ends(self) -> list[int]:
        return [offset + size for offset, size in zip(self.offsets, self.sizes, strict=True)]


def local_part(tensor: Tensor) -> Tensor:
    return (local_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def local_box(tensor: Tensor) -> Box:
    """Where this rank's part lies in the whole."""
    if not isinstance(tensor, DTensor):
        return Box.whole(tensor.shape)
    local = local_of(tensor)
    sizes, offsets = compat.compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    if tuple(sizes) != local.shape and (local.numel() or math.prod(sizes)):
        raise ShardpassError(
            f"A DTensor of shape {tuple(tensor.shape)} holds {tuple(local.shape)} here, where its "
            f"placements {tensor.placements} give it {tuple(sizes)}. Redistribute it first."
        )
    return Box.of(offsets, local.shape)
