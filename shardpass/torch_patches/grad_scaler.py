"""Makes `GradScaler` hear of an overflow on any rank.

DTensor shares the scaler's verdict only among the ranks that split the first gradient, and takes no
plain ones beside it. With a scalar, tensor-parallel or ignored parameter, some ranks would step and
others skip.
"""

from __future__ import annotations

from typing import Any

from torch.distributed.tensor import DTensor, Partial

from shardpass.sharding.tensor_parallel import own_part

from .compat import (
    dtensor_handlers,
    unscale_op,
)


def share_overflows() -> None:
    dtensor_handlers()[unscale_op] = _unscale


def _unscale(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    grads, found, *others = args
    op([own_part(grad) for grad in grads], found, *others, **kwargs)
    for mesh in dict.fromkeys(grad.device_mesh for grad in grads if isinstance(grad, DTensor)):
        found.copy_(DTensor.from_local(found, mesh, [Partial("max")] * mesh.ndim).full_tensor())
