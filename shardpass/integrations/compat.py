"""Private names of PyTorch and TRL that the adapters need."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable.contract import STATE_KEY
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard as stock_fully_shard

#: The method of TRL's `VLLMGeneration` that yields each weight on its way to vLLM.
WEIGHTS_FOR_VLLM = "_iter_named_params"
_DDP_BROADCAST_BYTES = 250 * 2**20


class NoFsdpState:
    """For `register_fsdp_forward_method`, `share_comm_ctx` and pipelines, which have nothing to do.

    They reach into the state of any `FSDPModule`.
    """

    _comm_ctx = _fsdp_param_group = None
    _fsdp_param_groups = ()
    _state_ctx = SimpleNamespace(all_states=())

    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def _post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        return output

    def _root_post_backward_final_callback(self) -> None:
        """Gradients are completed when they are first read."""


#: What a subclass of `FSDPModule` needs in order to do without FSDP2.
WITHOUT_FSDP_STATE = {"_get_fsdp_state": stock_fully_shard.state}  # type: ignore[attr-defined]


def give_empty_fsdp_state(module: nn.Module) -> None:
    vars(module).setdefault(STATE_KEY, {})[inspect.unwrap(stock_fully_shard)] = NoFsdpState()


def flat_part(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """Some dimensions of a mesh as one."""
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))


def broadcast_together(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """From the group's first rank, in as few messages as DDP takes for its buffers."""
    dist._broadcast_coalesced(group, list(tensors), _DDP_BROADCAST_BYTES, 0)
