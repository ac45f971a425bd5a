"""Unsharded weights that serve all the calls of one `generate`, if the budget has room."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from shardpass.errors import ShardpassError
from shardpass.runtime.compat import version_of
from shardpass.runtime.consensus.agreement import GATHER
from shardpass.runtime.shards import Shard, own_slice

from .runner import Runner


class DecodingWeights:
    """Plain copies, so that each token costs what it does unsharded."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        copies = runner.copies(GATHER, runner.engine.shards.values())
        with torch.inference_mode(False):
            self.unsharded = {shard: _as_parameter(shard, copy) for shard, copy in copies.items()}
        self._marks = {shard: _mark_of(full) for shard, full in self.unsharded.items()}

    @torch.no_grad()
    def write_back(self) -> None:
        """Carry over whatever the model did to its weights."""
        changed = list(filter(self._has_changed, self.unsharded))
        self._runner.write({shard.name: self.unsharded[shard].detach() for shard in changed})
        increment_version([shard.param for shard in changed])
        for shard, full in self.unsharded.items():
            if shard.param.requires_grad != full.requires_grad:
                shard.param.requires_grad_(full.requires_grad)

    def _has_changed(self, shard: Shard) -> bool:
        full, link = self.unsharded[shard], self._runner.session.group.link
        if _mark_of(full) != self._marks[shard]:
            return True
        # A write through `.data` leaves no other trace.
        rows = own_slice(full, shard.dim, link.rank, link.size)
        return not torch.equal(rows, shard.local.to(rows))


def has_room_for_decoding(runner: Runner) -> bool:
    """No plan knows the cache and the activations of such calls, so they get half of the room."""
    shards, planner = runner.engine.shards.values(), runner.planner
    if planner.budget is None or any(s.split_spec is not None or s.is_packed for s in shards):
        return False
    needed = sum(shard.numel * shard.dtype.itemsize for shard in shards)
    return needed <= planner.half_the_room(runner.conditions())


def _as_parameter(shard: Shard, full: Tensor) -> Tensor:
    copy = nn.Parameter(full, shard.param.requires_grad)
    vars(copy).update(vars(shard.param))
    if copy.requires_grad:
        copy.register_hook(partial(_refuse_gradient, shard.name))
    return copy


def _mark_of(full: Tensor) -> tuple[int, int]:
    return full.data_ptr(), version_of(full)


def _refuse_gradient(name: str, grad: Tensor) -> None:
    raise ShardpassError(
        f"generate computed with a copy of {name!r} that was gathered for calls without gradients. "
        "Compute what needs a gradient in a call of the model, or in another method."
    )
