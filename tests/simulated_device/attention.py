"""CUDA's three attention operators, with the results that their meta functions describe."""

import math
from functools import partial

import torch
from torch.backends import cuda

from .kernels import Kernel, aten, each, register

#: Where each operator has its seed among its results.
_SEED = {"flash": 6, "efficient": 2, "cudnn": 6}


def _blank_results(op, args, kwargs):
    def like(place, value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=place)

    results = op(*each(partial(like, "meta"), args), **kwargs)
    return each(lambda r: like("cpu", r).zero_() if isinstance(r, torch.Tensor) else r, results)


class _Call:
    """The arguments by name, in float32 and with a key and a value for each head of the query."""

    def __init__(self, op, args, kwargs):
        self.given = {argument.name: argument.default_value for argument in op._schema.arguments}
        self.given |= dict(zip(self.given, args, strict=False)) | kwargs
        query, key, value = (self.given[name].float() for name in ("query", "key", "value"))
        self.query, self.repeats = query, query.shape[1] // key.shape[1]
        self.key, self.value = (t.repeat_interleave(self.repeats, 1) for t in (key, value))
        self.scale = self.given["scale"] or query.shape[-1] ** -0.5

    def scores(self):
        scores = self.query @ self.key.mT * self.scale
        if self.given.get("attn_bias") is not None:
            scores += self.given["attn_bias"]
        if self.given["is_causal"]:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        return scores

    def dropout(self, seed):
        shape, rate = (*self.query.shape[:-1], self.key.shape[-2]), self.given["dropout_p"]
        generator = torch.Generator().manual_seed(int(_as_seed(seed)))
        return (torch.rand(shape, generator=generator) >= rate) / (1 - rate)

    def per_row(self, logsumexp):
        """The efficient kernel pads its rows, and cuDNN adds a dimension."""
        return logsumexp.flatten(2)[..., : self.query.shape[2], None]


def _as_seed(tensor):
    return tensor.view(-1).view(torch.int64)[0]


def _forward(op, seed_at, *args, **kwargs):
    call, results = _Call(op, args, kwargs), _blank_results(op, args, kwargs)
    if call.given["dropout_p"]:
        _as_seed(results[seed_at]).random_(2**31)
    scores = call.scores()
    logsumexp = scores.logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
    results[0].copy_((scores - logsumexp).exp() * call.dropout(results[seed_at]) @ call.value)
    if call.given.get("compute_log_sumexp", True):
        call.per_row(results[1]).copy_(logsumexp)
    return results


def _backward(op, *args, **kwargs):
    """It reads all that forward saved, so a wrong saved value gives a wrong gradient."""
    call, results = _Call(op, args, kwargs), _blank_results(op, args, kwargs)
    grad, kept = args[0].float(), call.dropout(call.given["philox_seed"])
    weights = (call.scores() - call.per_row(call.given["logsumexp"])).exp()
    along = (grad * call.given["out"]).sum(-1, keepdim=True)
    of_scores = weights * (grad @ call.value.mT * kept - along)
    of_key, of_value = of_scores.mT @ call.query * call.scale, (weights * kept).mT @ grad
    results[0].copy_(of_scores @ call.key * call.scale)
    for result, of_heads in zip(results[1:3], (of_key, of_value), strict=True):
        result.copy_(of_heads.unflatten(1, (-1, call.repeats)).sum(2))
    if results[3:] and results[3] is not None:
        results[3].copy_(of_scores)
    return results


def _choose(query, key, value, mask):
    """By CUDA's main rules. `torch.nn.attention.sdpa_kernel` narrows the choice."""
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if query.ndim != 4 or query.dtype == torch.float64 or any(t.stride(-1) != 1 for t in tensors):
        return "math"
    if cuda.flash_sdp_enabled() and is_half and mask is None:
        return "flash"
    if cuda.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1]:
        return "efficient"
    if cuda.cudnn_sdp_enabled() and is_half and (mask is None or not mask.requires_grad):
        return "cudnn"
    return "math"


@torch.compiler.disable
def _attention(query, key, value, mask=None, rate=0.0, is_causal=False, *, scale=None, **gqa):
    kind, inputs = _choose(query, key, value, mask), (query, key, value)
    if mask is not None and mask.dtype == torch.bool:
        low = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
        mask = torch.where(mask, 0.0, low)
    if kind == "math" and not cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    if kind == "math":
        op = aten._scaled_dot_product_attention_math
        return op(*inputs, mask, rate, is_causal, scale=scale, **gqa)[0]
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention")
    if kind == "flash":
        return op(*inputs, rate, is_causal, scale=scale)[0]
    if kind == "efficient" and mask is not None:
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return op(*inputs, mask, trains, rate, is_causal, scale=scale)[0]


def install(library):
    for kind, seed_at in _SEED.items():
        forward = getattr(aten, f"_scaled_dot_product_{kind}_attention").default
        backward = getattr(aten, f"_scaled_dot_product_{kind}_attention_backward").default
        register(library, forward, Kernel(forward, partial(_forward, forward, seed_at)))
        register(library, backward, Kernel(backward, partial(_backward, backward)))
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", _attention, key)
