"""Whole weights that serve all the calls of one `generate`, where the budget has room for them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from shardpass.passes.errors import ShardpassError
from shardpass.runtime.compat import version_of
from shardpass.runtime.engine import Engine
from shardpass.runtime.shards import Shard, own_slice


class DecodingWeights:
    """Plain copies, so that each token costs what it does unsharded."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.wholes: dict[Shard, Tensor] = {}
        for unit, names in engine.units.items():
            gather = engine.gather(unit, names)
            engine.wait_gather(gather)
            with torch.inference_mode(False):
                for shard in map(engine.shards.__getitem__, names):
                    self.wholes[shard] = _copy_of(shard, gather.wholes[shard.name])
            engine.release(gather)
        self._marks = {shard: _mark_of(whole) for shard, whole in self.wholes.items()}

    @torch.no_grad()
    def write_back(self) -> None:
        """Carry over whatever the model did to its weights."""
        engine = self._engine
        for unit, names in engine.units.items():
            shards = [engine.shards[name] for name in names]
            if changed := [shard for shard in shards if self._has_changed(shard)]:
                engine.write(unit, {shard.name: self.wholes[shard].detach() for shard in changed})
                increment_version([shard.param for shard in changed])
            for shard in shards:
                if shard.param.requires_grad != self.wholes[shard].requires_grad:
                    shard.param.requires_grad_(self.wholes[shard].requires_grad)

    def _has_changed(self, shard: Shard) -> bool:
        whole, link = self.wholes[shard], self._engine.group.link
        if _mark_of(whole) != self._marks[shard]:
            return True
        # A write through `.data` leaves no other trace.
        rows = own_slice(whole, shard.dim, link.rank, link.size)
        return not torch.equal(rows, shard.local.to(rows))


def can_copy(shard: Shard) -> bool:
    return shard.split_spec is None and not shard.is_packed


def _copy_of(shard: Shard, whole: Tensor) -> Tensor:
    copy = nn.Parameter(whole.clone(), shard.param.requires_grad)
    vars(copy).update(vars(shard.param))
    if copy.requires_grad:
        copy.register_hook(partial(_refuse_gradient, shard.name))
    return copy


def _mark_of(whole: Tensor) -> tuple[int, int]:
    return whole.data_ptr(), version_of(whole)


def _refuse_gradient(name: str, grad: Tensor) -> None:
    raise ShardpassError(
        f"generate computed with a copy of {name!r} that was gathered for calls without gradients. "
        "Compute what needs a gradient in a call of the model, or in another method."
    )
