"""One training loop for every contender, so that only the way to parallelize differs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

Batch = dict[str, Tensor]
Parallelize = Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Workload:
    """A model that returns its loss, or an object with `.loss`, and its data."""

    build: Callable[[], nn.Module]
    #: Draws from the global generator, which is seeded by rank and step.
    batch: Callable[[], Batch]
    learning_rate: float = 1e-4
    microbatches: int = 1
    #: After this many steps the data repeats. Random data needs that for its loss to fall.
    epoch: int | None = None


@dataclass
class History:
    """For each step, the time of the slowest rank and the mean loss of all."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


class Trainer:
    def __init__(self, workload: Workload, parallelize: Parallelize, device_type: str) -> None:
        self._workload, self._device_type = workload, device_type
        torch.manual_seed(0)
        with torch.device(device_type):
            model = workload.build()
        self.model = parallelize(model.train().to(device_type))
        trainable = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, lr=workload.learning_rate)
        self.history = History()

    def step(self) -> None:
        batches = self._batches()
        # A barrier on the host, whichever backend the device has.
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        losses = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else _no_sync(self.model):
                output = self.model(**batch)
                loss = getattr(output, "loss", output) / len(batches)
                del output  # holds the logits
                loss.backward()
            losses.append(loss.detach())
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.get_device_module(self._device_type).synchronize()
        seconds = torch.tensor(time.perf_counter() - start)

        total = torch.stack(losses).sum().cpu()
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        dist.all_reduce(total)
        self.history.seconds.append(seconds.item())
        self.history.losses.append(total.item() / dist.get_world_size())

    def _batches(self) -> list[Batch]:
        step = len(self.history.losses)
        if self._workload.epoch:
            step %= self._workload.epoch
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batches = [self._workload.batch() for _ in range(self._workload.microbatches)]
        return [{k: v.to(self._device_type) for k, v in batch.items()} for batch in batches]


@contextmanager
def _no_sync(model: nn.Module) -> Iterator[None]:
    """Each contender's own way to accumulate without reducing."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", nullcontext)():
            yield
