"""Lets `detect_anomaly` look at gradient shards. DTensor has no rule for its operator."""

from __future__ import annotations

import weakref

import torch

from shardpass import compat
from shardpass.sharding.boxes import local_part

from .compat import any_op, dtensor_handlers


def allow_nan_checks() -> None:
    """Until the running backward pass ends. The rank that finds a NaN raises."""
    if (
        torch.is_anomaly_enabled()
        and compat.graph_task_id() >= 0
        and any_op not in dtensor_handlers
    ):
        dtensor_handlers[any_op] = lambda op, args, _: op(local_part(args[0]))

        def done() -> None:
            remove()

        # A pass that raises drops its callbacks uncalled.
        remove = weakref.finalize(done, dtensor_handlers.pop, any_op)
        compat.after_backward(done)
