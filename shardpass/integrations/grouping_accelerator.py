"""With `context_parallel`, a script sees each group of ranks as one process.

Prepared loaders split the data by `num_processes` and `process_index`, so a group gets one batch.
What a script counts or gathers has that batch once.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import Tensor

from shardpass.compat import tree_leaves
from shardpass.errors import ShardpassError

from .options import Options
from .saving_accelerator import SavingAccelerator


class GroupingAccelerator(SavingAccelerator):
    #: What `enable` was given, if it has made this accelerator.
    switch_options: Mapping[str, Any] | None = None
    rng_types: list[str]

    @cached_property
    def options(self) -> Options:
        return Options("enable", self.switch_options or {})

    @property
    def num_processes(self) -> int:
        return max(self.state.num_processes // self.options.group_size, 1)

    @property
    def process_index(self) -> int:
        return self.state.process_index // self.options.group_size

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        if self.options.group_size > 1:
            if self.dispatch_batches or self.use_stateful_dataloader:
                raise ShardpassError(
                    "dispatch_batches and use_stateful_dataloader count a batch for each rank, and "
                    "with context_parallel a group of ranks has one. Leave them out."
                )
            self.dataloader_config.dispatch_batches = False
            # For a single process, Accelerate gives the sampler no generator that ranks share.
            if self.num_processes == 1 and "torch" not in self.rng_types:
                self.rng_types = [*self.rng_types, "torch"]
        return super().prepare_data_loader(*args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self.options.group_size > 1 and not prepared.split_batches:
            prepared.split_batches = True
            prepared.__class__, prepared.groups = _SchedulerForGroups, self.num_processes
        return prepared

    def gather(self, tensor: Any) -> Any:
        def first_of_each_group(gathered: Tensor) -> Tensor:
            by_rank = gathered.unflatten(0, (self.state.num_processes, -1))
            return by_rank[:: self.options.group_size].flatten(0, 1)

        gathered = super().gather(tensor)
        if self.options.group_size == 1:
            return gathered
        return recursively_apply(first_of_each_group, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.state.process_index % self.options.group_size:
            are_tensors = all(isinstance(each, Tensor) for each in tree_leaves(input_data))
            if use_gather_object or not are_tensors:
                input_data, use_gather_object = [], True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", *args: Any, **kwargs: Any) -> Any:
        def once_for_each_group(total: Tensor) -> Tensor:
            """Rounded up, so that a flag which only one rank has set stays set."""
            return total / size if total.is_floating_point() else -(-total // size)

        reduced, size = super().reduce(tensor, reduction, *args, **kwargs), self.options.group_size
        if size == 1 or reduction != "sum":
            return reduced
        return recursively_apply(once_for_each_group, reduced)


class _SchedulerForGroups(AcceleratedScheduler):
    """The stock one steps once for each rank, or just once with `split_batches`."""

    groups: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        is_due = self.step_with_optimizer and self.gradient_state.sync_gradients
        last = getattr(self.scheduler, "total_steps", None)  # OneCycleLR raises after it
        for _ in range(self.groups if is_due else 1):
            if last is None or self.scheduler.last_epoch < last:
                super().step(*args, **kwargs)
