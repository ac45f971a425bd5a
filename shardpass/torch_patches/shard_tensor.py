"""The class of parameters between calls, and of every DTensor that is computed from them.

It needs `__torch_function__`: that sits above autograd, and torch 2.11 never calls a DTensor
subclass's `__torch_dispatch__`. `dispatch.py` decides how each function runs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass.runtime.compat import without_subclasses
from shardpass.runtime.session import ACCUMULATING
from shardpass.runtime.staleness import BY_STEPS, TO_WEIGHTS, UNSEEN, announce, lend

from . import digests, lone_reads
from .addresses import refuse_as_data
from .compat import allow_foreach, never_compile, with_subclasses
from .dispatch import check_rows_match, dispatch, full_tensor
from .dynamo import keep_class_of_data
from .functions import Kwargs, call_as_base_class, tensors_in, traits_of
from .gathered_views import ReadOnly, is_gathered_view
from .lone_reads import gather_or_fetch, like
from .owners import Tracing
from .pickling import is_for_a_sharded_checkpoint, plain_copy

_stock_grad: Any = Tensor.grad
_read_grad, _write_grad = _stock_grad.__get__, _stock_grad.__set__
#: These record the class, or run code that must still see other subclasses.
_AS_STOCK = ("grad", "backward", "__deepcopy__", "__reduce_ex__")


def _augmented(name: str) -> Callable[[Tensor, Any], Tensor]:
    """`penalty += loss` differs by rank, so it cannot stay in a tensor that all ranks share."""

    def method(tensor: Tensor, other: Any) -> Tensor:
        is_new = not tensor.ndim and torch.is_grad_enabled() and tensor.grad_fn is not None
        return getattr(tensor, name if is_new else f"{name}_")(other)

    return method


@torch.compiler.disable
def _complete_gradient(tensor: Tensor) -> None:
    for reference in list(ACCUMULATING):
        if session := reference():
            session.complete_gradient(tensor)


def _get_grad(tensor: Tensor) -> Tensor | None:
    if ACCUMULATING:
        _complete_gradient(tensor)
    with without_subclasses():
        return as_shard_tensor(_read_grad(tensor))


def _assign_grad(tensor: Tensor, value: Tensor | None) -> None:
    if ACCUMULATING:
        _complete_gradient(tensor)
    if value is None:
        with without_subclasses():
            _write_grad(tensor, None)
    else:
        _write_grad(tensor, value)


class ShardTensor(DTensor):
    __slots__ = ()
    # Optimizers read these for each parameter, and `__torch_function__` takes microseconds.
    grad = property(_get_grad, _assign_grad, _stock_grad.__delete__)
    is_sparse = False
    __iadd__, __isub__, __imul__, __itruediv__ = map(_augmented, ("add", "sub", "mul", "div"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    def to_local(self, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return DTensor.to_local(self, **kwargs)
        announce(TO_WEIGHTS, UNSEEN)
        if is_gathered_view(self):
            return self.full_tensor().as_subclass(ReadOnly)
        lend(self)
        return DTensor.to_local(self, **kwargs)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if torch.compiler.is_compiling() or grad_placements is not None or self.is_meta:
            return DTensor.full_tensor(self, grad_placements=grad_placements)
        with without_subclasses():
            return gather_or_fetch("a gather", self, partial(full_tensor, self))

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        if torch.compiler.is_compiling():
            return as_shard_tensor(DTensor.redistribute(self, *args, **kwargs))
        result = gather_or_fetch(
            "a redistribute", self, partial(self._redistribute, *args, **kwargs)
        )
        if isinstance(result, DTensor):
            return result
        return as_shard_tensor(
            DTensor.from_local(result, self.device_mesh).redistribute(*args, **kwargs)
        )

    def _redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        source: Any = self
        with without_subclasses():
            if is_gathered_view(self):
                source = DTensor.from_local(full_tensor(self).clone(), self.device_mesh)
            check_rows_match(source)
        result = DTensor.redistribute(source, *args, **kwargs)
        digests.pass_on(digests.carried_by(self), result, [self])
        return as_shard_tensor(result)

    def __copy__(self) -> Tensor:
        """`copy.copy` would pickle the tensor, which gathers it."""
        copy = self.detach().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    # Autograd works below `__torch_function__`, so compiled code must expect stock gradients.
    def __coerce_tangent_metadata__(self) -> DTensor:
        return DTensor.__coerce_tangent_metadata__(_as_stock(self))

    def __coerce_same_metadata_as_tangent__(self, spec: Any, expected_type: Any = None) -> Any:
        return DTensor.__coerce_same_metadata_as_tangent__(_as_stock(self), spec)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> DTensor:
        Tracing.has_seen_a_shard = True
        return as_shard_tensor(DTensor.__tensor_unflatten__(*args))


# The stager of `dcp.async_save` copies the slots that this names, and would leave out the rows.
ShardTensor.__slots__ = DTensor.__slots__  # type: ignore[assignment]
allow_foreach(ShardTensor)
keep_class_of_data(ShardTensor)
refuse_as_data(ShardTensor)
never_compile(ShardTensor.__torch_function__)


def as_shard_tensor(tensor: Any) -> Any:
    """In place, which keeps the tensor's identity and its place in autograd."""
    if type(tensor) is DTensor:
        tensor.__class__ = ShardTensor
    return tensor


def _as_stock(tensor: DTensor) -> Any:
    with without_subclasses():
        return tensor.detach()


def _call(func: Any, args: Any, kwargs: Kwargs) -> Any:
    traits = traits_of(func)
    if traits.name in _AS_STOCK:
        return _call_as_stock(func, traits.name, args, kwargs)
    with without_subclasses():
        if BY_STEPS.is_running or (traits.is_metadata and traits.name != "grad.__set__"):
            result = dispatch(func, traits, args, kwargs)
        else:
            together = partial(dispatch, func, traits, args, kwargs)
            result = lone_reads.run(func, traits, args, kwargs, together)
    if traits.is_metadata or (args and result is args[0]):
        return result
    given = set(map(id, tensors_in(*args, *kwargs.values())))
    for tensor in tensors_in(result):
        if id(tensor) not in given:
            as_shard_tensor(tensor)
    return result


def _deepcopy(func: Any, tensor: Any, memo: dict[int, Any]) -> Any:
    def together() -> Any:
        with with_subclasses():
            return call_as_base_class(ShardTensor, DTensor, func, (tensor, memo), {})

    if is_gathered_view(tensor):
        return tensor.detach().clone()
    with without_subclasses(), torch.no_grad():
        copy = lone_reads.run(Tensor.clone, traits_of(Tensor.clone), (tensor,), {}, together)
    return (
        as_shard_tensor(copy)
        if isinstance(copy, DTensor)
        else like(tensor, copy.as_subclass(Tensor))
    )


def _call_as_stock(func: Any, name: str, args: Any, kwargs: Kwargs) -> Any:
    if name == "__deepcopy__":
        return _deepcopy(func, *args)
    if name == "__reduce_ex__" and not is_for_a_sharded_checkpoint():
        return like(args[0], plain_copy(args[0])).__reduce_ex__(*args[1:])
    result = call_as_base_class(ShardTensor, DTensor, func, args, kwargs)
    if name != "grad":
        return as_shard_tensor(result)
    pairs = zip(args[1], result, strict=True)
    return tuple(
        as_shard_tensor(grad) if isinstance(of, ShardTensor) else grad for of, grad in pairs
    )
