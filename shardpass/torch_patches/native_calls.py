"""Tells when a custom `autograd.Function` may hand its tensors to an extension.

Native code takes a tensor's address without asking Python, so a tensor that has no memory has to
get some before such a Function begins.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd.function import BackwardCFunction

from .function_state import state_read_by

_SAVED: Any = BackwardCFunction.saved_tensors


def prepare_arguments(
    is_active: Callable[[], bool],
    prepare: Callable[[Any], bool],
    span: Callable[[], AbstractContextManager[Any]],
) -> None:
    """`prepare` gets the arguments of a forward, within `span`, and says if any were its own.

    If so, it also gets what that Function's backward takes from its context.
    """
    may_be_native: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

    # `apply` is native itself in some releases. In all, it makes a context, and then looks for
    # `forward`. So that is replaced from here until it is called.
    def on_context(ctx: Any) -> None:
        if is_active() and (function := getattr(ctx, "_forward_cls", None)):
            watch(function, ctx)

    @torch.compiler.disable
    def watch(function: Any, ctx: Any) -> None:
        if function not in may_be_native:
            methods = function.forward, function.backward
            may_be_native[function] = any(state_read_by(m, trusts_constants=False) for m in methods)
        if not may_be_native[function]:
            return
        stock, own = function.forward, vars(function).get("forward")

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore(function, own)
            with span():
                prepare_forward(ctx, (args, kwargs))
                return stock(*args, **kwargs)

        function.forward = staticmethod(wraps(stock)(forward))
        skip_code(forward.__code__)

    @torch.compiler.disable
    def restore(function: Any, own: Any) -> None:
        del function.forward
        if own is not None:
            function.forward = own

    @torch.compiler.disable
    def prepare_forward(ctx: Any, arguments: Any) -> None:
        if prepare(arguments):
            type(ctx).saved_tensors = property(saved_tensors)
            context = weakref.ref(ctx)
            ctx.register_prehook(torch.compiler.disable(lambda _: on_backward(context())))

    def on_backward(ctx: Any) -> None:
        prepare(vars(ctx))

    @torch.compiler.disable
    def saved_tensors(ctx: Any) -> Any:
        """Under a checkpoint, these are other tensors than those of forward."""
        prepare(tensors := _SAVED.__get__(ctx))
        return tensors

    skip_code(on_context.__code__)
    BackwardCFunction.__init__ = on_context  # type: ignore[method-assign,assignment]
