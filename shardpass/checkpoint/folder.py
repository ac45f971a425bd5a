"""A checkpoint's folder, and the one rename that makes a new save the current one.

Each save writes files of its own names beside the previous save's. The index names the files that
count, so until it is replaced the previous checkpoint is whole, for PyTorch's reader as for ours.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shardpass.errors import ShardpassError

from .index import INDEX_FILE, decode_index

OWN_PREFIX = "shardpass-"
_SAVE_ID = f"{OWN_PREFIX}[0-9a-f]{{16}}"
_OWN_FILE = re.compile(rf"({_SAVE_ID})(-\d+\.distcp|\.json|\.metadata)")


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ShardpassError(f"The path is {path!r:.80}. Pass a str or a pathlib.Path.")
    if "://" in os.fspath(path):
        raise ShardpassError(f"{path} is a URL. Pass a path on a mounted file system.")
    # Absolute, since the working directory may change while a save runs in the background.
    return Path(path).expanduser().absolute()


def new_save_id() -> str:
    return OWN_PREFIX + secrets.token_hex(8)


def data_name(save_id: str, rank: int) -> str:
    return f"{save_id}-{rank}.distcp"


def manifest_name(save_id: str) -> str:
    return f"{save_id}.json"


def make(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ShardpassError(f"{folder} is a file, and a checkpoint is a folder. Use another path.")
    folder.mkdir(parents=True, exist_ok=True)


def commit(folder: Path, save_id: str, index: bytes, manifest: bytes) -> None:
    replaced = _in_use(folder) or set()
    staged = folder / f"{save_id}{INDEX_FILE}"
    try:
        for file, payload in ((folder / manifest_name(save_id), manifest), (staged, index)):
            with durable(file) as stream:
                stream.write(payload)
        _sync_folder(folder)
        os.replace(staged, folder / INDEX_FILE)
        _sync_folder(folder)
    finally:
        remove_unused(folder)
    for name in replaced:  # those of PyTorch's own writer
        if name.endswith(".distcp"):
            remove(folder / name)


def remove_unused(folder: Path) -> None:
    """Remove the files of all saves but the current one; of none, if that cannot be told."""
    in_use = _in_use(folder)
    if in_use is not None:
        for file in folder.iterdir():
            own = _OWN_FILE.fullmatch(file.name)
            if own and (own[1] not in in_use or own[2] == INDEX_FILE):
                remove(file)


@contextlib.contextmanager
def durable(file: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk when the body has ended, or removed if it raised."""
    try:
        with file.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException as error:
        remove(file)
        if isinstance(error, OSError):
            raise ShardpassError(f"Cannot write {file}: {error.strerror or error}.") from error
        raise


def _in_use(folder: Path) -> set[str] | None:
    """The save that the index belongs to, or the files of an index that is not ours."""
    file = folder / INDEX_FILE
    try:
        payload = file.read_bytes()
        # Not by decoding it, which for many ranks takes longer than a save.
        ours = {name.decode() for name in re.findall(_SAVE_ID.encode(), payload)}
        return ours or set(decode_index(payload, file).ends)
    except FileNotFoundError:
        return set()
    except (OSError, ShardpassError):
        return None


def remove(file: Path) -> None:
    with contextlib.suppress(OSError):  # a leftover costs only space, until the next save
        file.unlink()


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
