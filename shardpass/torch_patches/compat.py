"""Where the patches take hold. PyTorch has no public hook for any of these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

#: The operator behind `.item()`, `float()` and `bool()`.
item_op: Any = torch.ops.aten._local_scalar_dense.default
#: The operator with which `detect_anomaly` looks at each gradient.
any_op: Any = torch.ops.aten._is_any_true.default
#: The operator with which `GradScaler` looks for overflows.
unscale_op: Any = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def around_backward(context: Callable[[Sequence[Any]], AbstractContextManager[None]]) -> None:
    """Run every pass that starts from a DTensor within `context(roots)`.

    Autograd has no hook for the start of a pass; `backward` and `grad` both end in this function.
    """
    stock = torch.autograd._engine_run_backward

    @wraps(stock)
    def run(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(root, DTensor) for root in roots):
            return stock(roots, *args, **kwargs)
        with context(roots):
            return stock(roots, *args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run


def after_total_norm(change: Callable[[Tensor], Tensor]) -> None:
    """Pass the norm that the stock `clip_grad_norm_` uses and returns through `change`."""
    names = vars(torch.nn.utils.clip_grad)
    stock = names["_get_total_norm"]
    names["_get_total_norm"] = lambda *args, **kwargs: change(stock(*args, **kwargs))


def on_write_to_plain(explain: Callable[[Any, DeviceMesh], None]) -> None:
    """Let `explain(op, mesh)` raise where a DTensor is added in place to a plain scalar.

    DTensor's own error for that has no text.
    """
    dispatcher: Any = DTensor._op_dispatcher
    finish = dispatcher._dispatch_fast_path_python_tail

    def explained(op: Any, args: Any, kwargs: Any, mesh: DeviceMesh, *others: Any) -> Any:
        try:
            return finish(op, args, kwargs, mesh, *others)
        except AssertionError:
            if not isinstance(args[0], DTensor):
                explain(op, mesh)
            raise

    dispatcher._dispatch_fast_path_python_tail = explained


def dtensor_handlers() -> dict[Any, Any]:
    """The live table of operators that DTensor runs by a function instead of a sharding rule."""
    return DTensor._op_dispatcher._custom_op_handlers
