"""A sharded tensor has no memory of its own, and code that follows its address would crash."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of, storage_id, without_subclasses

from . import digests
from .compat import takes_as_data
from .gathered_views import base_of, unsharded
from .unsharded_values import is_replicated

_ON_THE_WAY = (
    *(__package__, "shardpass.capture.stand_in"),
    *("torch.overrides", "torch._tensor", "torch._dynamo.eval_frame"),
)


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise ShardpassError(
        "A sharded tensor has no memory of its own to point at. Use its full_tensor(), on every "
        "rank, for a plain copy, or its to_local() for this rank's rows."
    )


class _Place:
    """Can be compared, which is how scripts find tied weights, but not followed."""

    def __init__(self, *key: int) -> None:
        self._key = key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Place) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return "<the place of a sharded tensor, which has no memory of its own>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse()

    __index__ = __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __lt__ = __gt__ = refuse


class _Storage(_Place):
    def __init__(self, local: Tensor) -> None:
        super().__init__(storage_id(local))
        self.device, self._cdata = local.device, storage_id(local)
        self._nbytes = local.untyped_storage().nbytes()

    def data_ptr(self) -> _Place:
        return _Place(*self._key, 0)

    def nbytes(self) -> int:
        """What this rank holds."""
        return self._nbytes

    size = nbytes
    __getitem__ = __setitem__ = refuse


def address(func: Any, tensor: DTensor) -> Any:
    if is_asked_by_pytorch():
        return func(tensor)
    local = local_of(tensor)
    return _Place(storage_id(local), int(local.storage_offset()) * local.itemsize)


def storage(func: Any, tensor: DTensor) -> Any:
    return func(tensor) if is_asked_by_pytorch() else _Storage(local_of(tensor))


def is_asked_by_pytorch() -> bool:
    """Its own code tells a tensor without memory by the null address, and so does ours."""
    frame = inspect.currentframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_ON_THE_WAY):
        frame = frame.f_back
    return module.partition(".")[0] in ("torch", "shardpass")


def share_memory(func: Any, tensor: DTensor) -> DTensor:
    local_of(base_of(tensor)).share_memory_()
    return tensor


def is_shared(func: Any, tensor: DTensor) -> bool:
    return local_of(base_of(tensor)).is_shared()


def as_array(func: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    """The array is a copy, so a write to it raises."""
    if not is_replicated(base := base_of(tensor)):
        digests.meet(base.device_mesh, "numpy()", [base])
    array = func(unsharded(tensor), *args, **kwargs)
    array.flags.writeable = is_replicated(base) or array.flags.owndata
    return array


@cache
def refuse_as_data(kind: type) -> torch.library.Library:
    """`plain.data = shard` would leave `plain` with a null address.

    The setter calls no `__torch_function__` of its value, but it asks an operator whether the two
    fit. The dispatch key that this kernel takes is only on tensor subclasses and under modes.
    """

    def fits(tensor: Tensor, value: Tensor) -> bool:
        if isinstance(value, kind) and not isinstance(tensor, DTensor):
            raise ShardpassError(
                "A plain tensor cannot take a sharded one as its .data. Assign its full_tensor(), "
                "on every rank, or make the other with torch.empty_like(param)."
            )
        with without_subclasses():
            return takes_as_data.decompose(tensor, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(takes_as_data, fits, "PythonTLSSnapshot")
    return library  # the cache keeps it, and with it the kernel
