"""What `DistributedDataParallel(model)` makes under `run`: the same wrapper, around shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from shardpass.compat import DDP_IGNORES
from shardpass.errors import ShardpassError
from shardpass.execution.model import sharded_models_in
from shardpass.sharding.slots import STATE
from shardpass.torch_patches.optimizers import live_optimizers

from . import compat
from .forwarding import forward_to
from .options import Options
from .unsynced import refuse_local_steps

#: They average gradients, at most in fewer bits.
_PLAIN_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


class ShardingDdp(DistributedDataParallel):
    """It has no reducer. DDP's arguments for that, such as `find_unused_parameters`, do nothing."""

    def construct_from(self, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`given` has the arguments of DDP's constructor by name."""
        if given.get("mixed_precision"):
            raise ShardpassError(
                "DDP's mixed_precision= has no equivalent. Leave it out, and pass "
                "--mixed-precision to shardpass."
            )
        nn.Module.__init__(self)
        self.module = module = given["module"]
        mesh, group = given.get("device_mesh"), given.get("process_group")
        if (group := mesh.get_group() if mesh else group or dist.group.WORLD) is None:
            raise ShardpassError("DDP needs a process group. Call init_process_group first.")
        self.process_group = group
        self.device = _device_of(module)
        self.device_type, self.use_side_stream_for_tensor_copies = self.device.type, False
        self.device_ids = [self.device.index] if given.get("device_ids") else None
        self.output_device = self.device.index if self.device_ids else None
        syncs = (given.get("forward_sync_buffers"), given.get("broadcast_buffers"), True)
        self.broadcast_buffers = next(each for each in syncs if each is not None)
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        names = () if STATE in vars(module) else getattr(module, DDP_IGNORES, ())
        self.parameters_to_ignore = set(names)
        if mesh is None and self.process_group.size() < dist.get_world_size():
            mesh = DeviceMesh.from_group(self.process_group, self.device_type)
        own = [(buffer, buffer.detach()) for buffer in self._own_buffers(given)]
        self._shard(Options("run", {**options, **({"mesh": mesh} if mesh else {})}))
        for buffer, values in own:  # sharding has given them the first rank's
            buffer.data = values.to(buffer.device)

    def _own_buffers(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        """Those that DDP's constructor would leave as each rank has made them."""
        shares = self.broadcast_buffers or given.get("forward_sync_buffers") is not None
        shares = shares and given.get("init_sync", True)
        return [
            buffer
            for name, buffer in self.module.named_buffers()
            if type(buffer) is torch.Tensor and (not shares or name in self.parameters_to_ignore)
        ]

    def _shard(self, options: Options) -> None:
        module = self.module
        if ignored := [p for n, p in module.named_parameters() if n in self.parameters_to_ignore]:
            options.also_ignore(ignored)
        forward_to(options.shard(module, self.device, live_optimizers()))
        refuse_local_steps(module)
        self._sharded = sharded_models_in(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As under DDP, the flag counts as it stands now, and not as it does in backward."""
        if self.broadcast_buffers and self.require_forward_param_sync:
            self._share_buffers()
        if self.device_ids and (args or kwargs):
            (args,), (kwargs,) = self.to_kwargs(args, kwargs, self.device_ids[0])
        if torch.is_grad_enabled():
            for model in self._sharded:
                model.engine.is_sync_off = not self.require_backward_grad_sync
        self.require_forward_param_sync = (
            torch.is_grad_enabled() and self.require_backward_grad_sync
        )
        return self.module(*args, **kwargs)

    @torch.compiler.disable
    @torch.no_grad()
    def _share_buffers(self) -> None:
        named = self.module.named_buffers()
        if buffers := [each for name, each in named if name not in self.parameters_to_ignore]:
            compat.broadcast_together(buffers, self.process_group)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        name = getattr(hook, "__name__", repr(hook))
        if name not in _PLAIN_HOOKS or not hook.__module__.startswith("torch."):
            raise ShardpassError(
                f"DDP's communication hook {name} needs unsharded buckets of gradients. Remove it."
            )
        group = state if isinstance(state, dist.ProcessGroup) else dist.group.WORLD
        ours, theirs = map(dist.get_process_group_ranks, (self.process_group, group))
        if ours != theirs:
            raise ShardpassError(
                f"DDP's communication hook {name} averages over ranks {theirs}, and the model is "
                f"sharded over {ours}. Give DDP and the hook the same process group."
            )

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise ShardpassError(
            "DDP's join lets a rank stop early, but the others need its shards for each call. "
            "Give all ranks the same number of batches, as DistributedSampler does."
        )

    def _set_static_graph(self) -> None:
        """Scripts call this private method, for the reducer."""

    def __getstate__(self) -> dict[str, Any]:
        """For a copy, which lives on the same ranks."""
        return {**vars(self), "process_group": None, "_group_of": lambda: self.process_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, {**state, "process_group": state.pop("_group_of")()})


def _device_of(module: nn.Module) -> torch.device:
    """An offloaded model that was sharded before has its parameters elsewhere."""
    states, first = sharded_models_in(module), next(module.parameters(), None)
    if first is None:
        raise ShardpassError(f"DDP was given a {type(module).__name__} without parameters.")
    return states[0].device if states else first.device
