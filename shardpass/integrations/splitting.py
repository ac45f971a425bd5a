"""Unsharded tensors, as frameworks and their older checkpoints have them, into shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass.checkpoint.optimizers import COUNTERS, restore
from shardpass.checkpoint.stored import plain_values
from shardpass.compat import tree_map_only
from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import local_part
from shardpass.torch_patches.shard_tensor import as_shard_tensor
from shardpass.torch_patches.unsharded_values import rows_of


def split_like(value: Tensor, param: Tensor) -> Tensor:
    """`value` laid out as `param` is, if it has that shape."""
    if value.shape != param.shape or _layout(value) == _layout(param):
        return value
    full = value.full_tensor() if isinstance(value, DTensor) else value
    if not isinstance(param, DTensor):
        return full
    return as_shard_tensor(rows_of(plain_values(full.detach()), param))


def _layout(tensor: Tensor) -> Any:
    if not isinstance(tensor, DTensor):
        return None
    return tensor.device_mesh, tensor.placements, local_part(tensor).device


@contextmanager
def accepting_unsharded_tensors(model: nn.Module) -> Iterator[None]:
    """Lets `load_state_dict`, of the model or any part, take what an unsharded model would."""

    def split(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(state.get(prefix + name), Tensor):
                state[prefix + name] = split_like(state[prefix + name], param)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(split))
        yield


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """`optimizer.load_state_dict`, for state that was saved whole or in other shards."""
    if "param_groups" not in saved:  # a wrapper's own layout, in which shards stay as they were
        return restore(optimizer, saved)
    sizes, saved_sizes = (
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if sizes != saved_sizes:
        raise ShardpassError(
            f"The optimizer has groups of {sizes} parameters, and the saved one of {saved_sizes}. "
            "Build it as it was, or load the weights alone."
        )
    state = dict(saved["state"])
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if key in state:
                state[key] = _split_state(state[key], param)
    return restore(optimizer, {**saved, "state": state})


def point_at_shards(optimizer: Optimizer, shards: Mapping[Any, nn.Parameter]) -> None:
    """Move an optimizer over to the shards, with its state: Adagrad has some from the start."""
    for group in optimizer.param_groups:
        group["params"][:] = [shards.get(param, param) for param in group["params"]]
    for old, new in shards.items():
        if old is not new and old in optimizer.state:
            optimizer.state[new] = _split_state(optimizer.state.pop(old), new)


def _split_state(state: Any, param: Tensor) -> Any:
    def split(value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: split_like(tensor, param), value)

    if not isinstance(state, dict):
        return split(state)
    return {name: value if name in COUNTERS else split(value) for name, value in state.items()}
