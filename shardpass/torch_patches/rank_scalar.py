"""A plain scalar that was computed from shards, for scripts that expect a DTensor there."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .compat import never_compile
from .functions import call_as_base_class, traits_of


class RankScalar(Tensor):
    """This rank's own number, such as a loss with a penalty, with a DTensor's ways to read it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_as_base_class(cls, Tensor, func, args, kwargs or {})
        if traits_of(func).is_metadata or any(result is arg for arg in args):
            return result
        return as_rank_scalar(result)

    def full_tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    to_local = full_tensor

    def redistribute(self, *args: Any, **kwargs: Any) -> Tensor:
        return self


never_compile(RankScalar.__torch_function__)


def as_rank_scalar(result: Any) -> Any:
    if type(result) is Tensor and not result.ndim:
        result.__class__ = RankScalar
    return result
