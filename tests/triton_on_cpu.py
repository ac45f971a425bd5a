"""Triton without a GPU. Dynamo and the compiler see real kernels, and the interpreter runs them."""

from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from ranks import DEVICE
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, _patch_lang
from triton.runtime.jit import JITFunction

_WRAPPER = "torch._higher_order_ops.triton_kernel_wrap"
_interpreted = cache(InterpretedFunction)
#: The name of each kernel that has been launched.
LAUNCHES = []


@torch.compiler.disable
def _launch(kernel, *args, **options):
    # On a GPU, the launcher takes nothing from a tensor but its address.
    given = (each for each in (*args, *options.values()) if isinstance(each, torch.Tensor))
    assert all(each.data_ptr() for each in given if each.numel()), "a kernel got a null pointer"
    LAUNCHES.append(kernel.fn.__name__)
    given = {**dict(zip(kernel.arg_names, args, strict=False)), **options}
    for param in kernel.params:  # the interpreter would leave these Python's own
        if type(given.get(param.name)) is float and not param.is_constexpr:
            handle = TensorHandle(np.array([given[param.name]], np.float32), tl.float32)
            given[param.name] = tl.tensor(handle, tl.float32)
    return _interpreted(kernel.fn).run(**given)


def _call(kernel, *args, **options):
    """The interpreter's own would leave the language patched, and so break the compiler."""
    patches = _patch_lang(kernel.fn)
    try:
        return _interpreted(kernel.fn).rewrite()(*args, **options)
    finally:
        patches.restore()


def _has_triton(**_):
    """A module that is first imported under the patch keeps this function for good."""
    return JITFunction.run is _launch


@contextmanager
def kernels_run(are_analysed=True):
    """Without `are_analysed`, PyTorch cannot tell what a kernel writes."""
    with ExitStack() as stack:
        if DEVICE == "cpu":
            gpu = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
            stack.enter_context(mock.patch.object(driver, "_active", gpu))
            stack.enter_context(mock.patch.multiple(JITFunction, run=_launch, __call__=_call))
            stack.enter_context(mock.patch("torch.utils._triton.has_triton", _has_triton))
        if not are_analysed:
            stack.enter_context(mock.patch(f"{_WRAPPER}.generate_ttir", side_effect=RuntimeError))
        yield
