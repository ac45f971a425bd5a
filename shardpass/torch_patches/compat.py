"""Private PyTorch names that `ShardTensor` and the patches need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _foreach_supported_types as optimizer_types
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils._foreach_utils import _foreach_supported_types as utility_types

from shardpass.errors import ShardpassError

#: The operator with which `detect_anomaly` looks at each gradient.
any_op: Any = torch.ops.aten._is_any_true.default
#: The operator that `tensor.data = value` asks first.
takes_as_data: Any = torch.ops.aten._has_compatible_shallow_copy_type.default
#: Undoes `without_subclasses` for a while.
with_subclasses: Any = torch._C._EnableTorchFunction
#: The live table of operators that DTensor runs by a function instead of a sharding rule.
dtensor_handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers


def to_replace(owner: Any, name: str) -> Any:
    """What a patch takes the place of. Without the patch, results could be wrong in silence."""
    if name not in vars(owner):
        raise ShardpassError(
            f"torch {torch.__version__} has no {owner.__name__}.{name}, which shardpass must patch "
            "to give right results. Install a release of torch that shardpass supports."
        )
    return vars(owner)[name]


def allow_foreach(kind: Any) -> None:
    """Optimizers and clipping take their foreach paths only for the exact types on these lists."""
    optimizer_types.append(kind)
    utility_types.append(kind)


def is_last_step_hook(hook: Any, optimizer: Any) -> bool:
    """Whether no other hook runs between this global one and the optimizer's step."""
    is_last_global = next(reversed(_global_optimizer_pre_hooks.values())) is hook
    return is_last_global and not optimizer._optimizer_step_pre_hooks


def never_compile(function: Any) -> None:
    """Like `torch.compiler.disable`, but free of cost, and Dynamo may still inline the function."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


@contextmanager
def with_python_dispatch() -> Iterator[None]:
    """`torch.tensor` switches it off while it asks its elements for their numbers."""
    with torch._C._PreserveDispatchKeyGuard():
        for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


def same_layout(first: Any, second: Any) -> bool:
    """The public properties would take most of the time of an optimizer's step."""
    ours, theirs = first._spec, second._spec
    return ours is theirs or (ours.tensor_meta.shape, ours.placements, ours.mesh) == (
        theirs.tensor_meta.shape,
        theirs.placements,
        theirs.mesh,
    )


def is_coalescing() -> bool:
    """Whether c10d is putting off collectives, to launch them together."""
    return bool(c10d._world.pg_coalesce_state)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def has_no_rule(error: Exception) -> bool:
    """Whether DTensor gave up on an operator, or on a view in inference mode, on every rank."""
    # The last is for offloaded shards, which NCCL cannot send from where they are.
    texts = ("Sharding propagation failed", "Cannot set version_counter", "No backend type")
    return isinstance(error, NotImplementedError) or any(text in str(error) for text in texts)
