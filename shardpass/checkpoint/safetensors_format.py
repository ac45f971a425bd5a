"""Safetensors files, read and written a piece at a time.

The format is a length, a JSON header and raw bytes. Its library maps whole files into memory to
read, and needs all tensors at once to write, which is what a large model cannot afford.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from shardpass.passes.errors import ShardpassError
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
_LARGEST_HEADER = 100_000_000  # the format's own limit
_WAY_OUT = "Download or copy it again."


def open_file(file: Path) -> StoredTree:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(_LENGTH_BYTES + 1)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if start[_LENGTH_BYTES:] != b"{" or length > _LARGEST_HEADER:
            raise ShardpassError(f"{file} is not a safetensors file. {_guess_format(start)}")
        stream.seek(_LENGTH_BYTES)
        header = stream.read(length)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = {
            key: _FileTensor(file, _LENGTH_BYTES + length, key, entry)
            for key, entry in entries.items()
        }
    except (ValueError, KeyError, TypeError) as error:
        raise ShardpassError(f"{file} has a damaged header ({error}). {_WAY_OUT}") from error
    end = _LENGTH_BYTES + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.end)):
        if tensor.start != end:
            raise ShardpassError(f"{file} has a damaged header (gaps or overlaps). {_WAY_OUT}")
        end = tensor.end
    if size != end:
        what = "truncated" if size < end else "altered"
        raise ShardpassError(f"{file} is {what}: it has {size} bytes of {end}. {_WAY_OUT}")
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
    def __init__(self, file: Path, base: int, key: str, entry: dict[str, Any]) -> None:
        if entry["dtype"] not in _DTYPES:
            raise ShardpassError(
                f"{key!r} in {file} has the dtype {entry['dtype']}, which shardpass cannot read. "
                "Use weights that are not quantized."
            )
        self._file, self.dtype = file, _DTYPES[entry["dtype"]]
        self.shape = tuple(map(int, entry["shape"]))
        self.start, self.end = (base + int(offset) for offset in entry["data_offsets"])
        if self.end - self.start != math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError(f"the size of {key!r} does not fit its shape")

    def read_into(self, out: Tensor, box: Box) -> None:
        if not box.numel:
            return
        whole = Box.whole(self.shape)
        rows = Box(box.offsets[:1] + whole.offsets[1:], box.sizes[:1] + whole.sizes[1:])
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


def _guess_format(start: bytes) -> str:
    if start.startswith(b"version h"):
        return "It is a Git LFS pointer: run `git lfs pull` in its folder."
    if start.startswith((b"PK", b"\x80")):
        return "It looks like torch.save's: convert it with safetensors.torch.save_file."
    return "Pass such a file, a checkpoint's folder or a Hugging Face model folder."
