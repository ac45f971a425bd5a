"""An output, such as logits, that is computed only if something reads it.

It holds copies of its inputs, the unsharded weight among them. So a read needs no other rank, and
is right at any time, even after the optimizer's step. From its first read on it has real memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.passes.ir.aliasing import aliased_arguments

from .compat import forbid_address, take_memory_of, without_dispatch_modes
from .state import Numerics

aten = torch.ops.aten


class Recipe:
    def __init__(self, make: Callable[..., Tensor], inputs: tuple[Any, ...], like: Tensor) -> None:
        self._make, self._numerics = make, Numerics.current()
        #: Empty once the value exists.
        self.inputs = compat.tree_map_only(Tensor, Tensor.clone, inputs)
        #: The value's layout, on the meta device.
        self.like = like
        self._value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            with torch.no_grad(), compat.without_autocast(), self._numerics.restored():
                self._value, self.inputs = self._make(*self.inputs), ()
        return self._value


class Deferred(Tensor):
    recipe: Recipe
    #: Once it has been read: an ordinary tensor with the same memory and layout.
    _plain: Tensor | None

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(recipe: Recipe, device: torch.device) -> Deferred:
        like = recipe.like
        deferred = compat.make_wrapper_subclass(
            Deferred, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        forbid_address(deferred)
        deferred.recipe, deferred._plain = recipe, None
        return deferred

    @torch.compiler.disable
    def plain(self) -> Tensor:
        if self._plain is None:
            with torch.inference_mode(False):
                self._become(self.recipe.value().detach())
        assert self._plain is not None
        return self._plain

    def _become(self, plain: Tensor) -> None:
        self._plain = plain
        if not compat.is_fake(plain):
            take_memory_of(self, plain)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):
                twin = Deferred.of(args[0].recipe, args[0].device)
                if args[0]._plain is not None:
                    twin._become(args[0]._plain.detach())
            return twin
        plain_args, plain_kwargs = compat.tree_map_only(Deferred, Deferred.plain, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        written = [w for w in aliased_arguments(op, args, kwargs, True) if isinstance(w, Deferred)]
        for each in written:  # whose shape or memory may be another now
            each._become(each.plain())
        owners = {id(each.plain()): each for each in written}
        return compat.tree_map_only(Tensor, lambda t: owners.get(id(t), t), result)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        self._become((value.plain() if isinstance(value, Deferred) else value).detach())

    # These reach for the memory without an operator.
    def untyped_storage(self) -> torch.UntypedStorage:
        return self.plain().untyped_storage()

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def const_data_ptr(self) -> int:
        return self.plain().data_ptr()

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def as_subclass(self, cls: Any) -> Any:
        return self.view_as(self).as_subclass(cls)

    def __dlpack__(self, **options: Any) -> Any:
        return self.view_as(self).__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))


def defer(
    make: Callable[..., Tensor],
    inputs: tuple[Any, ...],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    with without_dispatch_modes():
        like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return Deferred.of(Recipe(make, inputs, like), device)
