"""What a torch function does to its operands, by PyTorch's naming rules and operator tags."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Kwargs = dict[str, Any]
_VIEW_PROPERTIES = ("data", "T", "mT", "H", "mH", "real", "imag")
_METADATA = (
    r"_?is_(?!nonzero).*|register_.*|size|dim|ndimension|numel|nelement|stride|element_size|"
    r"(const_)?data_ptr|.*storage.*|get_device|requires_grad_|retain_grad|detach_|share_memory_|"
    r"_use_count|_has_compatible.*|result_type|__len__|__repr__|__dir__|__setstate__"
)
_WRITES = r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift)__"
_ELEMENTWISE = r"_(foreach|fused)_.*_|copy_|fill_|zero_|constant_|masked_fill_|__r(sub|div|pow)__"
_NUMBERS = r"item|tolist|equal|allclose|is_nonzero|__(bool|int|float|complex|index)__"
_REDUCTIONS = r".*norm(alize)?|(_foreach_|a|arg|amin)?(max|min)|.*mean|std|var|logsumexp|dist"
_KEEPS_VALUES = (
    r"stack|to|cpu|cuda|float|double|half|bfloat16|type_as|clone|contiguous|detach|data\.__get__"
)
_SIMPLE = (
    r"sum|t|m?T\.__get__|norm|(_foreach|linalg_vector)_norm|__[rn]?(add|mul|sub|pow|neg|abs)__"
)
_ALL_ROWS = r".*(_loss|entropy.*)|kl_div|arg(max|min)"
_WRITES_UNSEEN = r".*(batch|instance)_norm.*"
#: All ranks of a group call these together, and their work can be waited for at once.
_COLLECTIVES = (
    r"(broadcast|(all_)?(reduce|gather)|(reduce_)?scatter|all_to_all)"
    r"(_single|_coalesced|(_into)?_tensor)?"
)


class Traits(NamedTuple):
    name: str
    #: It neither reads nor writes values.
    is_metadata: bool
    #: It writes to its first argument.
    is_in_place: bool = False
    is_elementwise: bool = False
    is_random: bool = False
    #: It has no answer for a rank without rows.
    is_reduction: bool = False
    gives_numbers: bool = False
    #: It only copies or converts; DTensor's gradient for it is right; DTensor's value is not.
    keeps_values: bool = False
    is_simple: bool = False
    needs_all_rows: bool = False
    #: Its numbers are exponents and dimensions, which no script varies by rank on purpose.
    takes_constants: bool = False
    #: It may write to any operand, and autograd's counter need not show that.
    is_opaque: bool = False
    is_collective: bool = False
    #: It may keep an operand, or write to it after it has returned.
    is_unknown: bool = False


@lru_cache(4096)
def traits_of(func: Any) -> Traits:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        field = getattr(func.__self__, "__name__", "")
        if field not in _VIEW_PROPERTIES:
            return Traits(f"{field}.{name}", is_metadata=True)
        name = f"{field}.{name}"

    def matches(pattern: str) -> bool:
        return re.fullmatch(pattern, name) is not None

    # Only PyTorch's own names follow its rules. The methods of a tensor have no module.
    module = getattr(func, "__module__", None) or "torch"
    if module == "torch.distributed.distributed_c10d" and matches(_COLLECTIVES):
        return Traits(name, is_metadata=False, is_opaque=True, is_collective=True)
    if not re.fullmatch(r"torch(\.(?!distributed|_ops\._?c10d).*)?", module):
        return Traits(f"{module}.{name}", is_metadata=False, is_unknown=True)
    if module.startswith("torch._ops.") and module != "torch._ops.aten":
        return Traits(f"{module}.{name}", is_metadata=False, is_opaque=True)

    # Not every in-place operator has the tags of its functional form.
    packets = [getattr(torch.ops.aten, each, None) for each in (name, name.removesuffix("_"))]
    overloads = [getattr(p, each) for p in packets for each in getattr(p, "overloads", list)()]
    tags = {tag for overload in overloads for tag in overload.tags}
    is_random = torch.Tag.nondeterministic_seeded in tags or name == "kaiming_uniform_"
    is_pointwise = torch.Tag.pointwise in tags and not (is_random or matches(_REDUCTIONS))
    return Traits(
        name,
        is_metadata=matches(_METADATA),
        is_in_place=matches(_WRITES),
        is_elementwise=is_pointwise or matches(_ELEMENTWISE),
        is_random=is_random,
        is_reduction=matches(_REDUCTIONS),
        gives_numbers=matches(_NUMBERS),
        keeps_values=matches(_KEEPS_VALUES),
        is_simple=is_pointwise or matches(f"{_KEEPS_VALUES}|{_SIMPLE}|.*_like"),
        needs_all_rows=matches(_ALL_ROWS),
        takes_constants=matches(r"_*pow_*|.*norm|sum|mean"),
        is_opaque=matches(_WRITES_UNSEEN),
    )


def tensors_in(*values: Any) -> list[Any]:
    """Several times as fast as a pytree, which an optimizer's step would feel."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


def call_with(change: Callable[[Any], Any], func: Any, args: Any, kwargs: Kwargs) -> Any:
    """Call `func` with each tensor among the arguments passed through `change`."""

    def changed(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and tensors_in(value):
            return (list if isinstance(value, list) else tuple)(map(changed, value))
        return change(value) if isinstance(value, Tensor) else value

    return func(*map(changed, args), **{key: changed(value) for key, value in kwargs.items()})


def call_as_base_class(kind: type, base: type, func: Any, args: Any, kwargs: Kwargs) -> Any:
    """For functions that record the class, or run code that must still see other subclasses."""
    ours = [(t, type(t)) for t in tensors_in(*args, *kwargs.values()) if isinstance(t, kind)]
    for tensor, _ in ours:
        tensor.__class__ = base
    try:
        return func(*args, **kwargs)
    finally:
        for tensor, own in ours:
            tensor.__class__ = own


def is_recorded(operands: list[Any]) -> bool:
    """Whether autograd records a function of these tensors."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
