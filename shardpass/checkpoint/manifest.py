"""What shardpass adds to PyTorch's format: a version, checksums, and what differs by rank.

docs/checkpoints.md specifies this. Every later release must read what any earlier one wrote, so a
change to the meaning of a field needs a new `FORMAT_VERSION`, and a new fixture in the tests.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardpass.errors import ShardpassError

FORMAT_VERSION = 1


@dataclass
class Manifest:
    world_size: int
    index_sha256: str
    #: For each data file, its "size", and under "crc32" the checksum of the chunk at each offset.
    files: dict[str, dict[str, Any]]
    #: The keys that were saved from DTensors.
    sharded: list[str]
    #: For a rank, the keys that the first rank had and it did not.
    absent: dict[str, list[str]]
    #: Which save to this folder it was for the first rank's process. 0 if the file does not say.
    count: int = 0


def encode_manifest(manifest: Manifest) -> bytes:
    fields = {"format_version": FORMAT_VERSION, **vars(manifest)}
    return json.dumps({**fields, "sha256": _digest(fields)}).encode()


def decode_manifest(payload: bytes, file: Path) -> Manifest:
    try:
        fields = json.loads(payload)
        if fields["format_version"] > FORMAT_VERSION:
            raise ShardpassError(
                f"{file} has format version {fields['format_version']}, which is newer than "
                f"this release's {FORMAT_VERSION}. Upgrade shardpass to load it."
            )
        if fields.pop("sha256") != _digest(fields):
            raise ValueError("its checksum does not match")
        return Manifest(**{name: fields[name] for name in fields.keys() & Manifest.__annotations__})
    except (ValueError, KeyError, TypeError) as error:
        raise ShardpassError(
            f"{file} is damaged ({error}). Restore it from a copy, or use another checkpoint."
        ) from error


def _digest(fields: dict[str, Any]) -> str:
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
