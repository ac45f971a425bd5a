"""A sharded tensor is pickled as the plain, unsharded tensor that it stands for."""

from __future__ import annotations

import inspect
import traceback

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import without_subclasses

from . import digests
from .gathered_views import base_of, unsharded
from .lone_reads import gather_or_fetch
from .owners import session_on
from .unsharded_values import is_replicated


def plain_copy(tensor: DTensor) -> Tensor:
    """On the host, so that the tensors of a model pass through the device one at a time."""

    def gather() -> Tensor:
        if not is_replicated(base := base_of(tensor)):
            session = session_on(base.device_mesh)
            if session and not session.attendance.is_in_its_thread:
                raise ShardpassError(
                    "A sharded tensor cannot be saved in another thread than the one that trains. "
                    "Give it shardpass.full_state_dict(model), or use shardpass.async_save."
                )
            digests.meet(base.device_mesh, "a save", [base])
        return unsharded(tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)

    with without_subclasses(), torch.no_grad():
        return gather_or_fetch("a save", tensor, gather, "cpu").detach()


def is_for_a_sharded_checkpoint() -> bool:
    """PyTorch's own hands each rank's rows to a process, and pickles objects that hold some."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)
