"""Whole parameters outside the model's own calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from shardpass import compat
from shardpass.capture.stand_in import StandIn
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.shards import Shard
from shardpass.sharding.casts import without_casts
from shardpass.sharding.quantized import whole_parameter
from shardpass.sharding.slots import STATE
from shardpass.sharding.tensor_parallel import own_part

from .model import MODELS, ShardedModel


@contextmanager
def gathered(module: nn.Module, writeback: bool = False) -> Iterator[None]:
    """Give a model, or any submodule, whole plain parameters. No collective runs inside.

    Every rank enters and leaves, but the body may differ. With `writeback`, changes reach the
    shards, unless the body raises; where ranks changed the same element, the first rank wins.
    Without it they are dropped, as are gradients. A tensor-parallel weight stays a DTensor over
    its own mesh, as its module needs it.
    """
    if not isinstance(module, nn.Module):
        raise ShardpassError(f"gathered takes an nn.Module, not a {type(module).__name__}.")
    models = dict.fromkeys(vars(m)[STATE] for m in module.modules() if STATE in vars(m))
    with ExitStack() as stack:
        for model in models:
            model.reshard()
            stack.enter_context(
                with_whole(model, partial(model.slots.shards_in, module), writeback)
            )
        stack.enter_context(without_casts(module))
        yield


@contextmanager
def with_whole(
    model: ShardedModel, find_shards: Callable[[], list[Shard]], writeback: bool
) -> Iterator[None]:
    slots = model.slots
    model.check_materialized()
    model.refresh()
    shards = find_shards()
    missing = [shard for shard in shards if shard not in slots.whole]
    if missing:
        with model.session.phase("the start of gathered", model):
            slots.whole.update(_whole_parameters(model, missing))
    wholes = {shard.name: slots.whole[shard] for shard in shards}
    model.refresh()
    try:
        yield
    finally:
        # Modules may have moved, as when adapters are merged.
        model.refresh(is_strict=False)
        for shard in missing:
            del slots.whole[shard]
        model.refill()
    if writeback:
        with model.session.phase("the end of gathered", model):
            for shard in shards:
                _check_fits(shard, own_part(wholes[shard.name]))
            for unit, names in model.plan.group(wholes).items():
                model.engine.write(unit, {name: own_part(wholes[name]).detach() for name in names})
        torch.autograd.graph.increment_version([shard.param for shard in shards])
        for shard in shards:
            shard.param.requires_grad_(wholes[shard.name].requires_grad)


def _check_fits(shard: Shard, whole: Tensor) -> None:
    if whole.shape != shard.shape:
        raise ShardpassError(
            f"{shard.name!r} changed its shape inside gathered(), so nothing was written back. "
            "Resize parameters before shard_compile."
        )
    if whole.dtype != shard.local.dtype:
        raise ShardpassError(
            f"{shard.name!r} changed its dtype inside gathered(), so nothing was written back. "
            "Convert the model outside."
        )


def _whole_parameters(model: ShardedModel, shards: list[Shard]) -> dict[Shard, nn.Parameter]:
    engine, wholes = model.engine, {}
    for unit, names in model.plan.group(shard.name for shard in shards).items():
        gather = engine.gather_stored(unit, names)
        engine.wait_gather(gather)
        for name in names:
            shard = engine.shards[name]
            with torch.inference_mode(False):
                whole = gather.wholes[name].clone()
                if shard.split_spec is not None:
                    whole = compat.dtensor_with(whole, shard.split_spec)
                wholes[shard] = whole_parameter(whole, shard.param)
        engine.release(gather)
    return wholes


def unshard(param: Tensor) -> Tensor:
    """The whole of a sharded parameter, differentiable. Every rank calls this.

    Its gradient is averaged over ranks like any other. Other tensors are returned as they are.
    """
    if isinstance(param, StandIn):
        return param
    for model in MODELS:
        for shard in model.engine.shards.values():
            if shard.param is param:
                return model.unshard(shard)
    return param
