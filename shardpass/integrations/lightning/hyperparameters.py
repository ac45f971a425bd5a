"""Hyperparameters that only unpickling could restore, in checkpoints from which nothing is run.

Resuming reads none. But without them, `load_from_checkpoint` would build the module with defaults.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from shardpass.checkpoint.objects import to_bytes
from shardpass.errors import ShardpassError

_PICKLED = "shardpass_pickled"
_LEFT_OUT = object()


@dataclass
class Pickled:
    """Stands for such a value. `torch.save` writes it so that loading gives the value itself."""

    payload: bytes

    def __reduce__(self) -> Any:
        return pickle.loads, (self.payload,)


def sealed(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What cannot be pickled at all is left out with a warning, as Lightning itself leaves it."""

    def seal(name: str, value: Any) -> Any:
        with suppress(ShardpassError):
            to_bytes(value, name)
            return value
        with suppress(pickle.PicklingError, AttributeError, TypeError, ShardpassError):
            return {_PICKLED: pickle.dumps(value)}
        rank_zero_warn(f"{name!r} cannot be pickled, so load_from_checkpoint must be given it.")
        return _LEFT_OUT

    return _with_each(checkpoint, seal)


def with_stand_ins(checkpoint: dict[str, Any]) -> dict[str, Any]:
    def stand_in(name: str, value: Any) -> Any:
        is_sealed = isinstance(value, dict) and value.keys() == {_PICKLED}
        return Pickled(value[_PICKLED]) if is_sealed else value

    return _with_each(checkpoint, stand_in)


def _with_each(checkpoint: dict[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    changed = dict(checkpoint)
    for key, value in checkpoint.items():
        if key.endswith("hyper_parameters"):
            pairs = ((name, change(name, each)) for name, each in value.items())
            changed[key] = {name: each for name, each in pairs if each is not _LEFT_OUT}
        elif key.endswith("hparams_type"):
            changed[key] = change(key, value)
    return changed
