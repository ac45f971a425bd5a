"""Parameters whose values are still in a file, so that no rank holds a model that it will shard.

Such a parameter tells its shape, dtype and device. Any other use reads the values, and leaves an
ordinary parameter. It lies on the meta device until then, so a use that goes unnoticed fails.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardpass import compat

_NEED_NO_VALUES = frozenset((
    "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "layout", "is_sparse",
    "dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex",
    "requires_grad", "requires_grad_", "grad_fn", "is_leaf", "retains_grad", "register_hook",
    "is_quantized", "_backward_hooks", "_post_accumulate_grad_hooks",
))  # fmt: skip
_OF_DEVICE = ("device", "is_meta", "is_cpu", "is_cuda")


class _Source(NamedTuple):
    read: Callable[[], Tensor]
    #: An empty tensor on the parameter's device.
    place: Tensor


_sources = WeakIdKeyDictionary()


class _Unread:
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        name = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if args and is_unread(args[0]) and name in (*_NEED_NO_VALUES, *_OF_DEVICE):
            with compat.without_subclasses():
                first = _sources[args[0]].place if name in _OF_DEVICE else args[0]
                return func(first, *args[1:], **kwargs)
        for each in compat.tree_leaves((args, kwargs)):
            read(each)
        result = func(*args, **kwargs)
        if name == "detach" and _is_making_a_parameter():  # which expects the class to stay
            return type(args[0])(result, requires_grad=False)
        return result


def defer(
    param: nn.Parameter, read: Callable[[], Tensor], dtype: torch.dtype, device: torch.device
) -> nn.Parameter:
    """Drop a parameter's values. `read` gives them again, to be put in this dtype and device."""
    forget(param)
    hollow = torch.empty(param.shape, dtype=dtype, device="meta")
    compat.swap_contents(param, hollow.requires_grad_(param.requires_grad))
    _sources[param] = _Source(read, torch.empty(0, device=device))
    param.__class__ = _unread_class(type(param))
    return param


def is_unread(value: Any) -> bool:
    return isinstance(value, _Unread) and value in _sources


def reader_of(param: Tensor) -> Callable[[], Tensor]:
    """What gives a tensor's values, perhaps before their cast, and leaves it as it is."""
    return _sources[param].read if is_unread(param) else param.detach().detach


def hollow_if_unread(param: nn.Parameter) -> Any:
    """For a look at a parameter's kind."""
    if not is_unread(param):
        return param
    return nn.Parameter(
        torch.empty(param.shape, dtype=param.dtype, device="meta"), param.requires_grad
    )


def read(param: Any) -> None:
    if is_unread(param):
        with torch.inference_mode(False), torch.no_grad():
            values = _sources[param].read().detach().to(param.device, param.dtype)
        forget(param)
        compat.swap_contents(param, values.requires_grad_(param.requires_grad))
    forget(param)  # a deep copy has the class, and values


def forget(param: Any) -> None:
    """Give it back its own class. If it was unread, it stays on the meta device."""
    if isinstance(param, _Unread):
        _sources.pop(param, None)
        param.__class__ = type(param).__bases__[1]


@cache
def _unread_class(cls: Any) -> Any:
    """With the same name, by which PEFT knows a quantized weight."""
    return type(cls)(cls.__name__, (_Unread, cls), {"__module__": cls.__module__})


def _is_making_a_parameter() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Parameter.__new__.__code__:
        frame = frame.f_back
    return frame is not None
