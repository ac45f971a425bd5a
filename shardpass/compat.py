"""Private PyTorch names that the user-facing layer needs. Capture has its own list."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import OptimizedModule
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    is_fake,
)
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from .runtime.compat import (
    accumulation_hooks,
    after_backward,
    dtensor_like,
    graph_task_id,
    is_plain_backward,
    outside_transforms,
    tensor_hooks,
    without_subclasses,
)

__all__ = [
    "BatchNorm",
    "FakeTensorMode",
    "OptimizedModule",
    "StridedShard",
    "accumulation_hooks",
    "after_backward",
    "compute_local_shape_and_global_offset",
    "dtensor_like",
    "graph_task_id",
    "is_fake",
    "is_plain_backward",
    "outside_transforms",
    "tensor_hooks",
    "tree_leaves",
    "tree_map_only",
    "without_subclasses",
]

#: What fake tensors raise where code needs their values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
#: The method of `nn.Module` that is behind `to`, `float`, `cuda` and the like.
CONVERT = "_apply"
#: The attribute of a module that lists what DDP must leave alone.
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


def will_execute(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to an autograd node."""
    return torch._C._will_engine_execute_node(node)


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_autograd_compiled() -> bool:
    return compiled_autograd.in_compiled_autograd_region


@contextmanager
def with_autograd() -> Iterator[None]:
    """Within `__torch_dispatch__` too, where `enable_grad` alone records nothing."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluding(keys.AutogradFunctionality, False),
        excluding(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def accumulator_of(param: Tensor) -> Any:
    """A parameter's node in autograd. `get_gradient_edge` takes a view, which DTensor refuses."""
    with without_subclasses(), with_autograd():
        return torch.ops.aten.alias(param).grad_fn.next_functions[0][0]


def zero_tensor_for(node: Any, index: int) -> Tensor:
    """A gradient without memory for a result of an autograd node. A sum of two is another."""
    like = node._input_metadata[index]
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def run_as_soon_as_ready(node: Any) -> None:
    """Autograd runs the newest ready node first. This moves an old one to the front."""
    node._set_sequence_nr(2**63 - 1)


def register_hooks_again(tensor: Any) -> None:
    """After `swap_tensors` the tables are still there, but autograd no longer calls them."""
    tensor._backward_hooks = tensor._backward_hooks
    tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchange the memory and device of two like tensors; `tensor` keeps attributes and hooks.

    `tensor.data = other` cannot leave the meta device, and `torch.utils.swap_tensors` refuses
    tensors with weak references, as tracing leaves them.
    """
    hooks, accumulation_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    if isinstance(tensor, DTensor) and isinstance(other, DTensor):
        tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor
        tensor._spec, other._spec = other._spec, tensor._spec
    # Assigning registers the tables with the autograd record that came with the new contents.
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks, accumulation_hooks


def deepcopy_by_class(value: Any, memo: dict[Any, Any]) -> Any:
    """What `copy.deepcopy` does if the object itself has no `__deepcopy__`."""
    if hasattr(type(value), "__deepcopy__"):
        return type(value).__deepcopy__(value, memo)
    return copy._reconstruct(value, memo, *value.__reduce_ex__(4))  # type: ignore[attr-defined]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters. Assigning here skips the checks that refuse other tensors."""
    return module._parameters


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def impl_id(tensor: Tensor) -> int:
    """Changes when `swap_tensors`, which `Module.to` uses, replaces a tensor under its object."""
    return tensor._cdata


def spec_of(tensor: Any) -> Any:
    """A DTensor's mesh, placements and whole shape, without its data."""
    return tensor._spec


def dtensor_with(local: Tensor, spec: Any) -> DTensor:
    if spec.tensor_meta.dtype != local.dtype:
        spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def norms_of(tensors: list[Tensor], order: float) -> list[Tensor]:
    """One call and, where the device can, one kernel."""
    return list(torch._foreach_norm(tensors, order)) if tensors else []


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def take_contents(tensor: Any, source: Any) -> None:
    """What assigning to a DTensor's `.data` leaves out."""
    tensor._local_tensor, tensor._spec = source._local_tensor, source._spec


def has_storage(tensor: Tensor) -> bool:
    """Sparse tensors and those of `torch.func` have none."""
    return torch._C._has_storage(tensor)


def share_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def joined_mesh(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    """Two parts of one mesh as one, in the way that gives FSDP2 its own."""
    return DeviceMesh._concatenate([outer, inner])


def without_autocast() -> AbstractContextManager[Any]:
    """For every device type at once."""
    return torch._C._DisableAutocast()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work, which graphs have no rules for."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether Dynamo is at work on this thread, its setting-up of fake inputs included."""
    return torch._guards.TracingContext.try_get() is not None


def is_recording_graph() -> bool:
    """Whether some compiler is recording or functionalizing operators right now."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FUNCTIONAL))


def dtypes_of(node: Any) -> list[torch.dtype]:
    """Of the values whose gradients an autograd node takes."""
    return [each.dtype for each in node._input_metadata]
