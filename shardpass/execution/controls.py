"""FSDP2's methods, on a sharded model and on each of its units, and what DDP finds there."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.passes.ir.modules import is_within
from shardpass.passes.ir.plan import Unit

from .model import ShardedModel
from .unsharded import with_unsharded

#: In the `__dict__` of a module that `fully_shard` has made a unit: its options for a policy.
UNIT_OPTIONS = "_shardpass_unit"
#: In the same place: something that the modules of one call have in common.
UNIT_CALL = "_shardpass_list"
_METHODS = [method for method in vars(FSDPModule) if not method.startswith("_")]
#: These tune FSDP2's own schedule and buffers, and change no result.
_HINTS = (
    "reset_iter_state",
    "set_allocate_memory_from_process_group_for_comm",
    "set_force_sum_reduction_for_comms",
    "set_is_last_backward",
    "set_reduce_scatter_max_input_buffers",
    "set_reduce_scatter_unused_params",
    "set_separate_reduce_scatter_group",
    "set_symm_mem_for_comm",
    "set_unshard_in_backward",
)
_NONE = "shardpass has no equivalent, so remove the call"
_TRANSPORT = "see shardpass.register_transport"
_INSTEAD = {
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
        """While off, backward adds up unsharded gradients, as far as a budget has room for them."""
        self.model.engine.is_sync_off = not requires_gradient_sync
        if not requires_gradient_sync:
            self.model.hold_between_microbatches(gradients=True)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        self.model.engine.is_sync_off = not requires_all_reduce

    def set_gradient_divide_factor(self, factor: float) -> None:
        """One call of `fully_shard` may make several units: for a list, and for BatchNorm."""
        modules = self.model.root.named_modules()
        calls = {name: vars(each)[UNIT_CALL] for name, each in modules if UNIT_CALL in vars(each)}

        def owner(name: str) -> str | int:
            while self.name in calls and name and name not in calls:
                name = name.rpartition(".")[0]
            return calls.get(name, name)

        for shard in self.model.engine.shards.values():
            if owner(shard.unit) == owner(self.name):
                shard.gradient_scale = self.model.mesh.size() / factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_modules_to_forward_prefetch(self, modules: Sequence[nn.Module]) -> None:
        """The step graph knows which units come next, so only their number counts."""
        unit = self.model.plan.by_name.get(self.name)
        if unit and len(modules) > (unit.options.prefetch or 1):
            self._change(recurse=False, prefetch=len(modules))

    set_modules_to_backward_prefetch = set_modules_to_forward_prefetch

    def set_post_optim_event(self, event: torch.Event) -> None:
        event.wait()  # each gather waits for the current stream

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
        self._change(recurse, reshard_after_forward=reshard_after_forward)

    def _change(self, recurse: bool, **options: Any) -> None:
        def changed(unit: Unit) -> Unit:
            if unit.name != self.name and not (recurse and is_within(unit.name, self.name)):
                return unit
            vars(self.model.root.get_submodule(unit.name)).get(UNIT_OPTIONS, {}).update(options)
            return replace(unit, options=replace(unit.options, **options))

        plan = self.model.plan
        self.model.replan(replace(plan, units=tuple(map(changed, plan.units))))

    def unshard(self, async_op: bool = False) -> _Done | None:
        """This unit's parameters are unsharded and plain, until `reshard` or the next call."""
        model, unit = self.model, self.model.plan.by_name.get(self.name)
        if unit and self.name not in model.unsharded:
            shards = [model.engine.shards[name] for name in unit.params]
            stack = ExitStack()
            stack.enter_context(with_unsharded(model, lambda: shards, writeback=False))
            model.unsharded[self.name] = stack
        return _Done() if async_op else None

    def reshard(self) -> None:
        self.model.unsharded.pop(self.name, ExitStack()).close()

    def without_equivalent(self, method: str, *args: object, **kwargs: object) -> None:
        if method not in _HINTS:
            raise ShardpassError(f"{method} is FSDP2's alone: {_INSTEAD.get(method, _NONE)}.")


def add_controls(model: ShardedModel) -> None:
    vars(model.root).setdefault(compat.DDP_IGNORES, _NotForDdp())
    units = {"", *(unit.name for unit in model.plan.units)}
    for name, module in model.root.named_modules():
        if name in units or UNIT_OPTIONS in vars(module):
            controls = Controls(model, name)
            for method in (method for method in _METHODS if not _has_own(module, method)):
                other = partial(controls.without_equivalent, method)
                vars(module)[method] = getattr(controls, method, other)


def remove_controls(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        method = value.func if isinstance(value, partial) else value
        owner = method.__self__ if inspect.ismethod(method) else value
        if isinstance(owner, (Controls, _NotForDdp)):
            del vars(module)[name]


def _has_own(module: nn.Module, name: str) -> bool:
    is_fsdp2s = getattr(type(module), name, None) is getattr(FSDPModule, name)
    return name in vars(module) or (hasattr(module, name) and not is_fsdp2s)
