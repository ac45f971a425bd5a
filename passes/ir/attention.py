"""Attention for a tile of queries. PyTorch picks the kernel, whose own statistics stay inside."""

from __future__ import annotations

import torch
from torch import Tensor

torch.library.define(
    "shardpass::attention_backward",
    "(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor attn_mask, float? scale, "
    "bool enable_gqa) -> (Tensor, Tensor, Tensor)",
)
attention = torch.ops.aten.scaled_dot_product_attention.default
attention_backward = torch.ops.shardpass.attention_backward.default


@torch.library.impl("shardpass::attention_backward", "CompositeImplicitAutograd")
def _with_its_forward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        output = attention(*inputs, attn_mask.detach(), scale=scale, enable_gqa=enable_gqa)
    return torch.autograd.grad(output, inputs, grad_out)
