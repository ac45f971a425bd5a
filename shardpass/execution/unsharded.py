"""Unsharded parameters outside the model's own calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.capture.stand_in import StandIn
from shardpass.errors import ShardpassError
from shardpass.runtime.consensus.agreement import COPY, REDUCE
from shardpass.runtime.consensus.control import digest
from shardpass.runtime.gradients import Mode
from shardpass.runtime.shards import Shard
from shardpass.sharding.casts import without_casts
from shardpass.sharding.tensor_parallel import own_part

from .model import MODELS, ShardedModel, sharded_models_in

#: Each makes the unsharded parameter for a shard that needs a class of its own, or gives `None`.
PARAMETER_CLASSES: list[Callable[[Tensor, Any], nn.Parameter | None]] = []


@contextmanager
def gathered(module: nn.Module, writeback: bool = False) -> Iterator[None]:
    """Give a model, or any submodule, unsharded plain parameters. No collective runs inside.

    With `writeback`, every rank enters and leaves, and changes and gradients reach the shards,
    unless the body raises; where ranks changed the same element, the first rank wins. Without it
    they are dropped, and one rank may enter alone. A tensor-parallel weight stays a DTensor over
    its own mesh, as its module needs it.
    """
    if not isinstance(module, nn.Module):
        raise ShardpassError(f"gathered takes an nn.Module, not a {type(module).__name__}.")
    with ExitStack() as stack:
        for model in sharded_models_in(module):
            model.reshard()
            stack.enter_context(
                with_unsharded(model, partial(model.slots.shards_in, module), writeback)
            )
        stack.enter_context(without_casts(module))
        yield


@contextmanager
def with_unsharded(
    model: ShardedModel, find_shards: Callable[[], list[Shard]], writeback: bool
) -> Iterator[None]:
    slots = model.slots
    slots.check_materialized()
    slots.refresh()
    shards = find_shards()
    missing = [shard for shard in shards if shard not in slots.unsharded]
    if missing:
        if not (writeback or model.session.depth) and model.engine.can_be_read_alone:
            names = digest(repr([model.engine.model, *(s.name for s in missing)]).encode())
            model.session.claim("gathered", names, model.settings.timeout)
        with model.phase("setup of gathered"):
            slots.unsharded.update(_unsharded_parameters(model, missing))
    unsharded = {shard.name: slots.unsharded[shard] for shard in shards}
    slots.refresh()
    try:
        yield
    finally:
        # Modules may have moved, as when adapters are merged.
        slots.refresh(is_strict=False)
        for shard in missing:
            del slots.unsharded[shard]
        slots.fill(slots.installed)
    with_gradients = [shard.name for shard in missing if unsharded[shard.name].grad is not None]
    if not writeback:
        model.engine.gradients.dropped.update(with_gradients)
    else:
        with model.phase("the end of gathered"):
            for shard in shards:
                _check_fits(shard, own_part(unsharded[shard.name]))
            model.runner.write({name: own_part(full).detach() for name, full in unsharded.items()})
            _carry_gradients_over(model, {name: unsharded[name] for name in with_gradients})
        torch.autograd.graph.increment_version([shard.param for shard in shards])
        for shard in shards:
            shard.param.requires_grad_(unsharded[shard.name].requires_grad)


def _check_fits(shard: Shard, full: Tensor) -> None:
    if full.shape != shard.shape:
        raise ShardpassError(
            f"{shard.name!r} changed its shape inside gathered(), so nothing was written back. "
            "Resize parameters before shard_compile."
        )
    if full.dtype != shard.local.dtype:
        raise ShardpassError(
            f"{shard.name!r} changed its dtype inside gathered(), so nothing was written back. "
            "Convert the model outside."
        )


def _unsharded_parameters(model: ShardedModel, shards: list[Shard]) -> dict[Shard, nn.Parameter]:
    unsharded = {}
    for shard, full in model.runner.copies(COPY, shards).items():
        with torch.inference_mode(False):
            if shard.split_spec is not None:
                full = compat.dtensor_with(full, shard.split_spec)
            made = (make(full, shard.param) for make in PARAMETER_CLASSES)
            plain = nn.Parameter(full, shard.param.requires_grad)
            unsharded[shard] = next((each for each in made if each is not None), plain)
    return unsharded


def _carry_gradients_over(model: ShardedModel, unsharded: Mapping[str, Any]) -> None:
    """They count as those of one more microbatch. A rank that has none takes part with zeros."""
    engine = model.engine
    for unit, names in engine.by_unit(unsharded).items():
        request = engine.request(REDUCE, unit, names, unsharded[names[0]].dtype)
        engine.gradients.add_unsharded(request, {n: _gradient_of(unsharded[n]) for n in names})
    if engine.gradients.mode is Mode.IDLE:  # or else the backward that is running takes them
        engine.gradients.needs_collectives = True
        model.finish_accumulation()


def _gradient_of(full: Any) -> Tensor:
    grad: Any = full.grad
    if isinstance(full, DTensor):
        return own_part(grad.redistribute(placements=full.placements))
    return grad.to_dense()


def unshard(param: Tensor) -> Tensor:
    """A sharded parameter's unsharded value, differentiable. Every rank calls this.

    Its gradient is averaged over ranks like any other. Other tensors are returned as they are.
    """
    if isinstance(param, StandIn):
        return param
    for model in MODELS:
        for shard in model.engine.shards.values():
            if shard.param is param:
                return model.unshard(shard)
    return param
