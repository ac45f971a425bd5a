"""CUDA's autocast rules for the common operators. They widen more than the CPU's do."""

from functools import partial

import torch
from torch._C import DispatchKey, DispatchKeySet

from .kernels import NAME, aten, each, is_on_device

_NARROW = (
    "addmm baddbmm bmm conv1d conv2d conv3d convolution einsum linear matmul mm mv "
    "scaled_dot_product_attention"
)
_WIDE = (
    "binary_cross_entropy_with_logits cumsum exp group_norm layer_norm log log_softmax.int "
    "logsumexp mse_loss nll_loss pow.Tensor_Scalar reciprocal rsqrt softmax.int softplus sum "
    "sum.dim_IntList"
)


@torch.compiler.disable
def _run(op, is_narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if is_narrow else torch.float32

    def cast(value):
        is_cast = is_on_device(value) and value.is_floating_point() and value.dtype != torch.double
        return aten.to.dtype(value, dtype) if is_cast else value

    without_autocast = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(without_autocast):
        return op(*each(cast, args), **kwargs)


def install(library, everything):
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names in (_NARROW, _WIDE):
        for full_name in names.split():
            name, _, overload = full_name.partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            library.impl(op, partial(_run, op, names is _NARROW), "AutocastPrivateUse1")
