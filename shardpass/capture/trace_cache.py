"""Keeps joint traces on disk between runs. Whatever goes wrong here is a miss, never an error."""

from __future__ import annotations

import gzip
import json
import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx

from . import compat
from .trace_format import Joint, NotCacheable, decode, encode
from .trace_key import check_devices, key_of, settings
from .trace_symbols import add_guards, assumptions, guard_count, guards_since

log = logging.getLogger(__name__)


def cached(
    module: fx.GraphModule, inputs: Sequence[Any], fakes: Sequence[Any], make: Callable[[], Joint]
) -> Joint:
    """What `make` returns for this graph and these inputs, from an earlier run if one had them."""
    path = None
    if not torch.compiler.config.force_disable_caches:
        with _optional("A graph is not cached"):
            key, state, guards = key_of(module, inputs, fakes), settings(fakes), guard_count()
            path = _folder() / f"{key}.json.gz"
    if path is None:
        return make()
    with _optional("No trace was loaded"):
        joint = _load(path)
        log.debug("Loaded %s", path)
        return joint
    joint = make()
    with _optional("A trace was not saved"):
        if settings(fakes) != state:  # a hit would not have this effect
            raise NotCacheable("tracing it changed a setting")
        check_devices(joint.graph, fakes)
        _save(path, joint, guards_since(guards))
    return joint


@contextmanager
def _optional(outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.debug("%s: %s: %s", outcome, type(error).__name__, str(error))


def _folder() -> Path:
    # Users may share PyTorch's folder, but none should train a graph that another has written.
    folder = Path(compat.cache_dir(), f"shardpass-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    _check_private(folder.stat(), folder)
    return folder


def _check_private(status: os.stat_result, path: Path) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise NotCacheable(f"others can write to {path}")


def _load(path: Path) -> Joint:
    with path.open("rb") as file:
        _check_private(os.fstat(file.fileno()), path)
        data = json.loads(gzip.decompress(file.read()))  # gzip's checksum finds damage
    if data["name"] != path.name:
        raise NotCacheable(f"{path} holds another trace")
    add_guards(data["guards"])
    if assumptions() != data["assumptions"]:
        raise NotCacheable(f"{path} assumes other things of its sizes")
    with compat.fake_mode().shape_env.suppress_guards():  # these tensors only describe values
        return decode(data)


def _save(path: Path, joint: Joint, guards: list[Any]) -> None:
    """Whole or not at all, even if every rank writes at once."""
    data = {"name": path.name, "guards": guards, "assumptions": assumptions(), **encode(joint)}
    text = json.dumps(data, separators=(",", ":"))
    descriptor, staged = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(gzip.compress(text.encode(), compresslevel=3))
        os.replace(staged, path)
    finally:
        Path(staged).unlink(missing_ok=True)
