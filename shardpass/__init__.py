"""Fully sharded data-parallel training for PyTorch, built as a compiler."""

from . import _checkout  # noqa: F401  # isort: skip  # must run before `passes` is imported

from . import ir
from .api import shard_compile
from .checkpoint.gathering import full_state_dict
from .checkpoint.initialize import materialize
from .checkpoint.loading import load
from .checkpoint.saving import async_save, save
from .errors import ShardpassError
from .execution.unsharded import gathered, unshard
from .integrations import unswitched  # noqa: F401
from .integrations.fsdp2 import fully_shard
from .reporting.check import check
from .reporting.explain import explain
from .reporting.report import Report
from .runtime.transport.backends import PeerLost, Transport
from .runtime.transport.vendors import register_transport
from .sharding.policy import by_size
from .torch_patches.clip import clip_grad_norm_

__all__ = [
    "PeerLost",
    "Report",
    "ShardpassError",
    "Transport",
    "async_save",
    "by_size",
    "check",
    "clip_grad_norm_",
    "explain",
    "full_state_dict",
    "fully_shard",
    "gathered",
    "ir",
    "load",
    "materialize",
    "register_transport",
    "save",
    "shard_compile",
    "unshard",
]
