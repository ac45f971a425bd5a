"""shardpass with one of its techniques taken out. The library has no switches for this."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardpass
from shardpass.execution.model import state_of
from shardpass.runtime import compat
from shardpass.runtime.collectives.link import Link
from shardpass.runtime.transport.backends import CollectiveTransport, Finish
from shardpass.runtime.transport.buffers import Buffer, BufferPool


class _StockCollectives(CollectiveTransport):
    """gloo's own all-gather and reduce-scatter, still asynchronous so that overlap stays."""

    def all_gather(self, tables: Sequence[Tensor]) -> Finish:
        pairs = [(table.view(-1), table[self._group.rank()]) for table in tables]
        return self._start(compat.all_gather_single, pairs)

    def reduce_scatter(self, tables: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        pairs = [(total, table.view(-1)) for table, total in zip(tables, sums, strict=True)]
        return self._start(compat.reduce_scatter_single, pairs)

    def _start(self, collective: Any, pairs: list[tuple[Tensor, Tensor]]) -> Finish:
        works = [collective(*pair, group=self._group, async_op=True) for pair in pairs]

        def finish(timeout: float) -> None:
            for work in works:
                work.wait()

        return finish


class _ForgetfulPool(BufferPool):
    def give_back(self, buffer: Buffer) -> None:
        super().give_back(buffer)
        self.trim()


def _private_link(model: nn.Module) -> Link:
    """Shard on a group of its own: models on one group share a link, and so would the change."""
    group: Any = dist.new_group()
    mesh = DeviceMesh.from_group(group, next(model.parameters()).device.type)
    return state_of(shardpass.shard_compile(model, mesh=mesh), "an ablation").engine.group.link


def without_transport(model: nn.Module) -> nn.Module:
    link = _private_link(model)
    # An accelerator uses its backend's collectives already.
    if link.pool.device.type == "cpu":
        group: Any = dist.new_group()
        link.transport = _StockCollectives(group)
    return model


def without_shared_memory(model: nn.Module) -> nn.Module:
    with mock.patch.dict(os.environ, SHARDPASS_SHARED_MEMORY="0"):
        _private_link(model)
    return model


def without_buffer_reuse(model: nn.Module) -> nn.Module:
    # In place, since the transport holds the pool too.
    _private_link(model).pool.__class__ = _ForgetfulPool
    return model


def without_bucketing(model: nn.Module) -> nn.Module:
    return shardpass.shard_compile(model, policy=lambda module: not list(module.children()))


def without_prefetch(model: nn.Module) -> nn.Module:
    return shardpass.shard_compile(model, prefetch=0)
