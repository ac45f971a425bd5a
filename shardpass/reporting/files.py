"""Writing reports and exports."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardpass.errors import ShardpassError


def check_writable(path: str) -> None:
    """For a command to call before work that takes long."""
    target = Path(os.path.expanduser(path)).absolute()
    nearest = next(place for place in (target, *target.parents) if os.path.exists(place))
    if nearest.is_dir() == (nearest == target) or not os.access(nearest, os.W_OK):
        raise ShardpassError(f"Cannot write {path!r}. Name a file in a folder that is writable.")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Whole or not at all, even if every rank writes to the same path."""
    if not isinstance(path, str | os.PathLike):
        raise ShardpassError(f"The path is {path!r:.80}. Pass a str or a pathlib.Path.")
    target, data = Path(path).expanduser(), text.encode(errors="backslashreplace")
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(data)  # a pipe or a device, which must not be replaced
            return
        with replacing(target.resolve()) as staged:
            staged.write_bytes(data)
    except OSError as error:
        raise ShardpassError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `target` unless the body raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield staged
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)
