"""Gradient norms for logging. Lightning's own `grad_norm` fails on DTensors."""

from __future__ import annotations

from torch import Tensor, nn

from shardpass.errors import ShardpassError
from shardpass.torch_patches.clip import total_norm


def grad_norm(
    module: nn.Module, norm_type: float | str, group_separator: str = "/"
) -> dict[str, Tensor]:
    """Like `lightning.pytorch.utilities.grad_norm`, with the same keys. Every rank calls this."""
    order = float(norm_type)
    if not order > 0:
        raise ShardpassError(f"norm_type is {norm_type!r}. Pass a positive number or 'inf'.")
    norms = {
        f"grad_{order}_norm{group_separator}{name}": total_norm([param.grad], order)
        for name, param in module.named_parameters()
        if param.grad is not None
    }
    if norms:
        norms[f"grad_{order}_norm_total"] = total_norm(list(norms.values()), order)
    return norms
