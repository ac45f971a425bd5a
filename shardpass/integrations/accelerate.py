"""Turns on the switch from within a script for Accelerate, a Trainer or TRL."""

from __future__ import annotations

from typing import Any

from . import switch
from .extras import require

require("accelerate", "accelerate")

__all__ = ["disable", "enable"]


def enable(**options: Any) -> None:
    """From now on, each new `Accelerator` and `Trainer` shards the models that it prepares.

    It takes the options of `shard_compile`. `mesh` may also be a shape, (replicas, shards), and
    `ignore` a function that takes the model.
    """
    switch.turn_on(options)


def disable() -> None:
    """New ones use DDP again. Those that exist go on sharding."""
    switch.turn_off()
