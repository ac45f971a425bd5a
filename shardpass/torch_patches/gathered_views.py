"""Views of a shard that need other ranks' rows. Each is a copy, so each use takes it anew."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of

from .compat import view_base
from .functions import Kwargs, call_as_base_class, call_with, tensors_in, traits_of
from .unsharded_values import is_partial, unsharded_of


class _Origin(NamedTuple):
    base: DTensor
    #: Takes the view from the unsharded base.
    take: Callable[[Tensor], Tensor]


# By id, since an optimizer's step asks for each operand, and weak keys take microseconds.
_origins: dict[int, _Origin] = {}


def is_gathered_view(tensor: Any) -> bool:
    return id(tensor) in _origins


def has_no_rows(tensor: Any) -> bool:
    """Whether a DTensor's local tensor is no part of its value, but a copy or a term of a sum."""
    return isinstance(tensor, DTensor) and (id(tensor) in _origins or is_partial(tensor))


def base_of(tensor: DTensor) -> DTensor:
    return base_of(_origins[id(tensor)].base) if is_gathered_view(tensor) else tensor


def unsharded(tensor: Any, gather: Callable[[DTensor], Tensor] = unsharded_of) -> Any:
    """The present value of a DTensor, as a plain tensor. Anything else stays as it is."""
    if is_gathered_view(tensor):
        base, take = _origins[id(tensor)]
        return take(unsharded(base, gather))
    return gather(tensor) if isinstance(tensor, DTensor) else tensor


def loses_writes(result: DTensor, source: DTensor) -> bool:
    """DTensor gathers to take some of the rows, and a write to a partial sum replaces its terms."""
    if compat.share_memory(local_of(result), local_of(source)):
        return result is not source and is_partial(source)
    return view_base(result) is view_base(source)


def remember(view: Any, base: Any, func: Any, args: Any, kwargs: Kwargs, index: int) -> None:
    """`view` is result number `index` of a call that has `base` among its arguments."""

    def take(value: Tensor) -> Tensor:
        views = call_with(lambda each: value if each is base else each, func, args, kwargs)
        return tensors_in(views)[index]

    _track(view, _Origin(base, take))


def replace_contents(tensor: DTensor, value: DTensor) -> DTensor:
    """Returns the old contents, which earlier views go on to see."""
    old = tensor.detach()
    assert isinstance(old, DTensor)
    if is_gathered_view(tensor):
        _track(old, _origins.pop(id(tensor)))
    for key, origin in list(_origins.items()):
        if origin.base is tensor and key in _origins:
            _origins[key] = origin._replace(base=old)
    tensor.data = value
    compat.take_contents(tensor, value)
    return old


class ReadOnly(Tensor):
    """What `to_local` gives of a gathered view. A write to it would reach no shard."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        if traits.is_metadata and traits.name != "data.__set__":
            return call_as_base_class(cls, Tensor, func, args, kwargs)
        ours = [each for each in tensors_in(*args, *kwargs.values()) if isinstance(each, cls)]
        written = [kwargs.get("out")]
        if traits.is_in_place or traits.is_collective or kwargs.get("inplace"):
            written.append(args[0] if args else ours[0])
        if traits.name == "data.__set__" or any(isinstance(t, cls) for t in tensors_in(written)):
            raise ShardpassError(
                f"{traits.name} would write to a copy: this view of a sharded tensor needs other "
                "ranks' rows, so its to_local() is gathered. Write to the view itself, on every "
                "rank, or take to_local() of the parameter first."
            )
        result = call_as_base_class(cls, Tensor, func, args, kwargs)
        if traits.name in ("numpy", "__array__"):
            result.flags.writeable = result.flags.owndata
        for each in tensors_in(result):
            if type(each) is Tensor and any(compat.share_memory(each, copy) for copy in ours):
                each.__class__ = cls
        return result


def _track(view: DTensor, origin: _Origin) -> None:
    _origins[id(view)] = origin
    weakref.finalize(view, _origins.pop, id(view), None)
