"""Safetensors files, read and written a piece at a time.

The library parses and validates headers. The bytes are moved here, since its `get_slice` either
maps the file, which fails beyond the host's memory, or reads an entire tensor for any part of
it, and its writer needs all tensors at once.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import Box

from .stored import StoredTensor, StoredTree

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_LENGTH_BYTES = 8
_WAY_OUT = "Download or copy it again."


def open_file(file: Path) -> StoredTree:
    try:
        with safe_open(file, "pt", backend="pread") as opened:
            tensors = {k: _FileTensor(file, k, opened.get_slice(k)) for k in opened.offset_keys()}
    except SafetensorError as error:
        raise ShardpassError(f"{file} {_diagnose(file, error)}") from error
    with file.open("rb") as stream:
        header = stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little"))
    end = _LENGTH_BYTES + len(header)
    for tensor in tensors.values():  # the format allows no gaps
        tensor.start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
    return StoredTree(file, dict(tensors), hashlib.sha256(header).hexdigest())


def write_file(stream: BinaryIO, tensors: Mapping[str, StoredTensor]) -> None:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    # The widest first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in ordered:
        if tensor.dtype not in codes:
            raise ShardpassError(
                f"{key!r} is of {tensor.dtype}, which safetensors cannot hold. Use "
                "shardpass.full_state_dict and torch.save instead."
            )
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        code = codes[tensor.dtype]
        header[key] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for _, tensor in ordered:
        stream.write(_bytes_of(tensor.read()))


class _FileTensor(StoredTensor):
    start: int

    def __init__(self, file: Path, key: str, entry: Any) -> None:
        if (code := entry.get_dtype()) not in _DTYPES:
            raise ShardpassError(
                f"{key!r} in {file} has the dtype {code}, which shardpass cannot read. "
                "Use weights that are not quantized."
            )
        self._file, self.dtype, self.shape = file, _DTYPES[code], tuple(entry.get_shape())

    def read_into(self, out: Tensor, box: Box) -> None:
        if not box.numel:
            return
        full = Box.whole(self.shape)
        rows = Box(box.offsets[:1] + full.offsets[1:], box.sizes[:1] + full.sizes[1:])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self._file.open("rb") as stream:
            stream.seek(self.start + sum(rows.offsets[:1]) * row_bytes)
            for piece in rows.pieces(self.dtype.itemsize):
                common = box.overlap(piece)
                target = common.view(out, box)
                is_direct = common == piece and self._can_receive(target)
                values = target if is_direct else self._new_buffer(piece)
                if stream.readinto(_bytes_of(values)) != values.nbytes:
                    raise ShardpassError(f"{self._file} was truncated meanwhile. {_WAY_OUT}")
                if not is_direct:
                    target.copy_(common.view(values, piece))

    def verify(self, box: Box) -> None:
        """The format has no checksums, and the file's size was checked on opening."""

    def _can_receive(self, target: Tensor) -> bool:
        is_dense = type(target) is Tensor and target.is_contiguous()
        return is_dense and target.is_cpu and target.dtype == self.dtype

    def _new_buffer(self, piece: Box) -> Tensor:
        return torch.empty(piece.sizes, dtype=self.dtype, device="cpu")


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


def _diagnose(file: Path, error: SafetensorError) -> str:
    with file.open("rb") as stream:
        start = stream.read(_LENGTH_BYTES + 1)
    if start[_LENGTH_BYTES:] == b"{":
        return f"is truncated or damaged ({error}). {_WAY_OUT}"
    advice = "Pass such a file, a checkpoint's folder or a Hugging Face model folder."
    if start.startswith(b"version h"):
        advice = "It is a Git LFS pointer: run `git lfs pull` in its folder."
    elif start.startswith((b"PK", b"\x80")):
        advice = "It looks like torch.save's: convert it with safetensors.torch.save_file."
    return f"is not a safetensors file. {advice}"
