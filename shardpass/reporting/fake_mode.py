"""The tensors of a dry run: fake, but for small ones that no weight has gone into.

Eager code between graphs branches on positions, masks and random numbers. Given their values, it
takes the way that a real call takes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardpass import compat
from shardpass.capture.compat import fake_rule, forbid_addresses, higher_order_name
from shardpass.passes.compat import storage_id
from shardpass.passes.ir.aliasing import aliased_arguments

_MOST_REAL_ELEMENTS = 2**21
# A model that cannot look at its positions takes them for packed documents, and makes a mask.
_MOST_REAL_POSITIONS = 2**25


class MostlyFakeMode(compat.FakeTensorMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(allow_non_fake_inputs=True)
        forbid_addresses(self)
        self.device = device
        self._is_faking = False
        # Storages made here, which alone may be written to, and those whose values are now void.
        self._own: set[int] = set()
        self._void: set[int] = set()

    def fake_of(self, tensor: Tensor) -> Tensor:
        fake = tensor if compat.is_fake(tensor) else self.from_tensor(tensor)
        if not tensor.is_meta:
            return fake
        # A model may be explained before it, or its input, has values.
        return torch.empty_like(fake, device=self.device, requires_grad=tensor.requires_grad)

    def hollow(self, meta: Tensor) -> Tensor:
        """A fake with a meta tensor's memory. Far quicker than any operator under this mode."""
        return self.fake_tensor_converter.from_meta_and_device(self, meta, self.device)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """With its values, if it is small."""
        is_plain = _has_values(tensor) and not tensor.requires_grad
        return tensor.clone() if is_plain else self.fake_of(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if higher_order_name(func):  # such as a kernel, which may write to all
            self._void |= {storage_id(t) for t in _tensors((args, kwargs)) if _has_values(t)}
            return self._fake(func, types, args, kwargs)
        if self._is_faking or func.namespace != "aten":
            return super().__torch_dispatch__(func, types, args, kwargs)
        inputs = _tensors((args, kwargs))
        written = {
            storage_id(t) for t in aliased_arguments(func, args, kwargs, True) if _has_values(t)
        }
        storages = {storage_id(t) for t in inputs if _has_values(t)}
        is_known = all(map(_has_values, inputs)) and storages.isdisjoint(self._void)
        if not (is_known and written <= self._own) or kwargs.get("generator") is not None:
            self._void |= written
            return self._fake(func, types, args, kwargs)
        if not written and not func.is_view:
            try:
                fake = self._fake(func, types, args, kwargs)
            except compat.NEEDS_VALUES:
                fake = None
            if any(_is_large(t) or t.is_meta for t in _tensors(fake)):
                return fake
        real = func(*args, **kwargs)
        made = {storage_id(t) for t in _tensors(real) if _has_values(t)}
        # The constant behind `torch.tensor` passes through as its own result.
        made -= set() if func is torch.ops.aten.lift_fresh.default else storages
        self._own |= made
        self._void -= made
        return real

    def _fake(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Given only real tensors, the plain mode would run some operators for real."""
        was_faking, self._is_faking = self._is_faking, True
        try:
            with self:
                args, kwargs = compat.tree_map_only(Tensor, _emptied, (args, kwargs))
            if rule := fake_rule(func):
                return rule(self, *args, **kwargs)
            return super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            self._is_faking = was_faking


def _is_large(tensor: Tensor) -> bool:
    is_row = tensor.numel() in tensor.shape and not tensor.is_floating_point()
    return tensor.numel() > (_MOST_REAL_POSITIONS if is_row else _MOST_REAL_ELEMENTS)


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _emptied(tensor: Tensor) -> Tensor:
    if not _has_values(tensor):
        return tensor
    dtype, device = tensor.dtype, tensor.device
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)]
