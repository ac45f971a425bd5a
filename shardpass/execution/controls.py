"""FSDP2's methods, on a sharded model and on each of its units, and what DDP finds there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.passes.ir.modules import is_within
from shardpass.passes.ir.plan import Unit

from .model import ShardedModel
from .whole import with_whole

_AUTOMATIC = "shardpass learns the order of the units itself; prefetch= sets how far it looks ahead"
_NONE = "shardpass has no equivalent, so remove the call"
_SCALE = "gradients are always averaged, so scale the loss instead"
_TRANSPORT = "see shardpass.register_transport"
_INSTEAD = {
    "set_modules_to_forward_prefetch": _AUTOMATIC,
    "set_modules_to_backward_prefetch": _AUTOMATIC,
    "set_requires_all_reduce": "under model.no_sync(), nothing crosses replicas",
    "set_gradient_divide_factor": _SCALE,
    "set_reduce_scatter_divide_factor": _SCALE,
    "set_all_reduce_hook": "add a node to the step graph, with passes=",
    "set_custom_all_gather": _TRANSPORT,
    "set_custom_reduce_scatter": _TRANSPORT,
}


class _Done:
    """What `unshard(async_op=True)` returns."""

    def wait(self) -> None:
        """The weights have already arrived."""


NOT_FOR_DDP = (
    "This model is already sharded, so DDP must not wrap it. With a Trainer or Accelerate, "
    "launch with `torchrun ... -m shardpass run script.py`, or first call "
    "shardpass.integrations.accelerate.enable(). With Lightning, use ShardpassStrategy."
)


class _NotForDdp:
    """Stands for the names that DDP is to ignore, which it reads before it touches the model."""

    def __iter__(self) -> NoReturn:
        raise ShardpassError(NOT_FOR_DDP)


@dataclass
class Controls:
    model: ShardedModel
    #: The name of the module that has these methods.
    name: str

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """While off, backward adds up whole gradients, as far as a budget has room for them."""
        self.model.engine.is_sync_off = not requires_gradient_sync
        if not requires_gradient_sync:
            self.model.hold_between_microbatches(gradients=True)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """While off, the weights that backward gathers serve the next forward, unless changed."""
        self.model.runner.keeps_after_backward = not reshard_after_backward
        if not reshard_after_backward:
            self.model.hold_between_microbatches(weights=True)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ShardpassError(
                f"set_reshard_after_forward takes True or False, not {reshard_after_forward!r}."
            )

        def changed(unit: Unit) -> Unit:
            if unit.name != self.name and not (recurse and is_within(unit.name, self.name)):
                return unit
            options = replace(unit.options, reshard_after_forward=reshard_after_forward)
            return replace(unit, options=options)

        plan = self.model.plan
        self.model.replan(replace(plan, units=tuple(map(changed, plan.units))))

    def unshard(self, async_op: bool = False) -> _Done | None:
        """This unit's parameters are whole and plain, until `reshard` or the model's next call."""
        model, unit = self.model, self.model.plan.by_name.get(self.name)
        if unit and self.name not in model.unsharded:
            shards = [model.engine.shards[name] for name in unit.params]
            stack = ExitStack()
            stack.enter_context(with_whole(model, lambda: shards, writeback=False))
            model.unsharded[self.name] = stack
        return _Done() if async_op else None

    def reshard(self) -> None:
        self.model.unsharded.pop(self.name, ExitStack()).close()


def add_controls(model: ShardedModel) -> None:
    vars(model.root).setdefault(compat.DDP_IGNORES, _NotForDdp())
    for name in {"", *(unit.name for unit in model.plan.units)}:
        module, controls = model.root.get_submodule(name), Controls(model, name)
        for method in (method for method in vars(FSDPModule) if not method.startswith("_")):
            _add(module, method, getattr(controls, method, None) or partial(_refuse, method))


def _add(module: nn.Module, name: str, method: Callable[..., object]) -> None:
    if not hasattr(module, name):
        vars(module)[name] = method


def _refuse(method: str, *args: object, **kwargs: object) -> NoReturn:
    raise ShardpassError(f"{method} is FSDP2's alone: {_INSTEAD.get(method, _NONE)}.")
