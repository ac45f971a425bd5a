"""What the Trainer and Fabric need alike: processes, collectives, and a sharded module."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardpass.checkpoint.initialize import Init, materialize
from shardpass.errors import ShardpassError
from shardpass.execution.model import sharded_models_in
from shardpass.integrations.options import Options
from shardpass.sharding.boxes import local_part
from shardpass.sharding.launch import join_process_group

from . import compat
from .steps import Spans, free_hooks


class Ranks(compat.StrategyHooks):
    #: Without it the Trainer adds no distributed sampler, and every rank gets all the data.
    is_distributed = True

    accelerator: Any
    global_rank: Any
    local_rank: Any
    node_rank: Any
    world_size: Any

    def __init__(self, options: Options, init: Init | None, backend: str | None) -> None:
        self.process_group_backend = backend
        self._options, self._init = options, init
        self._spans = Spans()
        self._data_mesh: DeviceMesh | None = None

    @property
    def root_device(self) -> torch.device:
        if self.local_rank >= len(self.parallel_devices):
            raise ShardpassError(
                f"This is process {self.local_rank} on its host, and Lightning has only "
                f"{len(self.parallel_devices)} devices. Set devices= to the number of processes."
            )
        return self.parallel_devices[self.local_rank]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Over all hosts. Ranks that only split tensors between them share their data."""
        if self._data_mesh is None:
            return {"num_replicas": self.world_size, "rank": self.global_rank}
        ranks = self._data_mesh.mesh.flatten().tolist()
        return {"num_replicas": len(ranks), "rank": ranks.index(self.global_rank)}

    def set_world_ranks(self) -> None:
        count = len(self.parallel_devices)
        self.cluster_environment.set_global_rank(self.node_rank * count + self.local_rank)
        self.cluster_environment.set_world_size(self.num_nodes * count)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def setup_environment(self) -> None:
        self.accelerator.setup_device(self.root_device)
        if not self.serves_fabric:
            reset_seed()  # as the Trainer's own strategies do, and Fabric's do not
        self.set_world_ranks()
        if not dist.is_initialized():
            self._start_process_group()
        if dist.get_world_size() != self.world_size:
            raise ShardpassError(
                f"The process group has {dist.get_world_size()} ranks, and Lightning counts "
                f"{self.world_size}. Set devices= and num_nodes= to what was launched."
            )
        self._data_mesh = self._options.mesh(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            self._spans.settle()
            dist.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        objects = [obj]
        if dist.is_initialized():
            self._spans.settle()
            dist.broadcast_object_list(objects, src)
        return objects[0]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._spans.settle()
        return ParallelStrategy.all_gather(self, tensor, group, sync_grads)  # type: ignore[arg-type]

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        self._spans.settle()
        return compat.all_reduce(tensor, group, reduce_op)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.all_reduce(tensor, group, reduce_op)

    @contextmanager
    def _building(self, precision: Any, empty_init: bool | None) -> Iterator[None]:
        """On the host or the meta device, since the whole model need not fit on a device."""
        with torch.device("meta") if empty_init else nullcontext(), precision:
            yield

    def _shard(self, module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> None:
        self._options.shard(module, self.root_device, optimizers)
        free_hooks(module)
        self._data_mesh = sharded_models_in(module)[0].mesh

    def _materialize(self, module: nn.Module) -> None:
        if is_on_meta(module):
            materialize(module, self._init, self.broadcast(torch.initial_seed() % 2**32))

    def _start_process_group(self) -> None:
        backends = dist.Backend.default_device_backend_map
        backend = self.process_group_backend or backends.get(self.root_device.type, "gloo")
        if self.world_size == 1:
            join_process_group(backend, dist.HashStore(), rank=0, size=1)
        else:
            os.environ["MASTER_ADDR"] = self.cluster_environment.main_address
            os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
            store, rank, size = next(dist.rendezvous("env://", self.global_rank, self.world_size))
            join_process_group(backend, store, rank, size, self._options.timeout)


def is_on_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers()))


def clip_by_value(params: Iterable[Tensor], limit: float) -> None:
    """On each rank's own part, which also serves a mix of shards and ignored parameters."""
    for param in params:
        if param.grad is not None:
            local_part(param.grad).clamp_(-float(limit), float(limit))
