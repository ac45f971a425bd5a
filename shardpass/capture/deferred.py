"""An output, such as logits, that is computed only if something reads it.

It holds copies of its inputs, the whole weight among them. So a read needs no other rank, and is
right at any time, even after the optimizer's step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardpass import compat

from .compat import without_dispatch_modes

aten = torch.ops.aten


class Recipe:
    def __init__(self, make: Callable[..., Tensor], inputs: tuple[Any, ...]) -> None:
        self._make = make
        #: Empty once the value exists.
        self.inputs = compat.tree_map_only(Tensor, Tensor.clone, inputs)
        self._value: Tensor | None = None
        with without_dispatch_modes():
            hollow = compat.tree_map_only(Tensor, _on_meta, inputs)
            #: The value's shape, on the meta device.
            self.like = make(*hollow)
        self.device = next(each.device for each in inputs if isinstance(each, Tensor) and each.ndim)

    def value(self) -> Tensor:
        if self._value is None:
            with torch.inference_mode(False), torch.no_grad(), compat.without_autocast():
                self._value, self.inputs = self._make(*self.inputs), ()
        return self._value


class Deferred(Tensor):
    recipe: Recipe

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(recipe: Recipe) -> Deferred:
        like = recipe.like
        deferred = compat.make_wrapper_subclass(
            Deferred, like.shape, like.stride(), dtype=like.dtype, device=recipe.device
        )
        deferred.recipe = recipe
        return deferred

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.detach.default, aten.alias.default):
            return Deferred.of(args[0].recipe)
        plain = compat.tree_map_only(
            Deferred, lambda each: each.recipe.value(), (args, kwargs or {})
        )
        result = op(*plain[0], **plain[1])
        return args[0] if args and result is plain[0][0] else result

    # These reach for the memory itself.
    def tolist(self) -> Any:
        return self.recipe.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def data_ptr(self) -> int:
        return self.recipe.value().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recipe.value().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.recipe.value().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))


def defer(make: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return Deferred.of(Recipe(make, inputs))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
