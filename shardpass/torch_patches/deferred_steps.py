"""Steps that are asked for inside backward, and need collectives.

There they would come between the collectives that the ranks have agreed on, and a rank that skipped
a layer gets its gradients later than the others. So they wait until backward has ended everywhere.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardpass.errors import ShardpassError
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard

from .compat import never_compile
from .functions import traits_of
from .shard_tensor import ShardTensor


class _AwaitingStep(ShardTensor):
    """The class of a parameter meanwhile. A hook that went on to use it would see old values."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (traits := traits_of(func)).is_metadata:
            _refuse(traits.name)
        return ShardTensor.__torch_function__(func, types, args, kwargs)

    def to_local(self, **kwargs: Any) -> Any:
        _refuse("to_local")


never_compile(_AwaitingStep.__torch_function__)


def _refuse(name: str) -> None:
    raise ShardpassError(
        f"A hook uses a parameter ({name}) after its optimizer's step. That optimizer needs "
        "unsharded tensors, so its step waits for the end of backward. Use the parameter after "
        "backward() has returned."
    )


def after_backward(
    session: Session, shard: Shard, action: Callable[[], None], to_write: list[Shard]
) -> None:
    """Run `action` once the running backward has succeeded. It will change `to_write`."""
    assert session.deferred is not None

    def finish(succeeded: bool) -> None:
        for each in to_write:
            each.param.__class__ = ShardTensor  # type: ignore[assignment]
        if succeeded:
            action()

    for each in to_write:
        each.param.__class__ = _AwaitingStep  # type: ignore[assignment]
    session.deferred.append((shard, finish))
