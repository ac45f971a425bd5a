"""Edits that `nn.Module` offers, and that would otherwise fail on shards or lose what they hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.capture.stand_in import StandIn
from shardpass.errors import ShardpassError
from shardpass.sharding.slots import STATE
from shardpass.sharding.tensor_parallel import stand_in_of
from shardpass.torch_patches.shard_tensor import ShardTensor, as_shard_tensor
from shardpass.torch_patches.unsharded_values import rows_of

_MOVE = "Module.to.<locals>.convert"


def allow_edits(root: nn.Module) -> None:
    for module in root.modules():
        is_sharded = any(isinstance(param, DTensor) for param in module.parameters(recurse=False))
        if is_sharded and STATE in vars(module) and compat.CONVERT not in vars(module):
            module.register_load_state_dict_pre_hook(_split_unsharded_values)
            vars(module)[compat.CONVERT] = Conversion(module)


def _split_unsharded_values(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take unsharded tensors. `state` is its own copy of the user's."""
    # With `assign=True`, a new copy of a model must know its slots before their parameters change.
    _ = vars(module)[STATE].slots
    for name, param in compat.parameter_table(module).items():
        full: Any = state.get(prefix + name)
        is_plain = isinstance(full, Tensor) and not isinstance(full, DTensor)
        if isinstance(param, ShardTensor) and is_plain and full.shape == param.shape:
            state[prefix + name] = as_shard_tensor(rows_of(full, param))
        elif isinstance(param, ShardTensor) and isinstance(full, DTensor):
            _check_is_ours(prefix + name, full, param)
            if type(full) is DTensor:  # with `assign=True` it becomes the parameter
                state[prefix + name] = as_shard_tensor(full.detach())


def _check_is_ours(name: str, value: DTensor, param: DTensor) -> None:
    """A pickled DTensor has only the rows of the rank that saved it, and remembers its place."""
    theirs, ours = value.device_mesh.get_coordinate(), param.device_mesh.get_coordinate()
    if value.device_mesh != param.device_mesh or theirs is None or ours is None:
        return
    places = zip(value.placements, theirs, ours, strict=True)
    if any(first != second and not split.is_replicate() for split, first, second in places):
        raise ShardpassError(
            f"The state dict has another rank's rows of {name!r}, as when one rank alone saves its "
            "state_dict(). Save with shardpass.save, or save shardpass.full_state_dict(model)."
        )


class Conversion:
    """Stands in a module's `__dict__` for the method behind `to`, `float` and the like.

    That swaps the contents of a tensor subclass for new ones even if nothing changes, which drops
    its hooks and attributes, and cuts it out of the autograd graph.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @torch.compiler.disable
    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        module = self.module
        method = getattr(type(module), compat.CONVERT)
        params = dict(module.named_parameters(recurse=False))
        with torch.no_grad():
            changed = next((name for name, p in params.items() if _changes(convert, p)), None)
        is_in_call = any(isinstance(stand_in_of(param), StandIn) for param in params.values())
        if changed and is_in_call:
            raise ShardpassError(
                f"Parameter {changed!r} of a {type(module).__name__} cannot change its dtype or "
                "device during a call of the model. Convert the model between calls."
            )
        is_stock = method in (getattr(kind, compat.CONVERT) for kind in (nn.Module, nn.RNNBase))
        if not changed and (is_in_call or is_stock):
            return self._convert_the_rest(convert, *args, **kwargs)
        attached = [(p, dict(vars(p))) for p in params.values() if isinstance(p, DTensor)]
        try:
            return method(module, convert, *args, **kwargs)
        finally:
            for param, attributes in attached:
                vars(param).update(attributes)
                compat.register_hooks_again(param)

    def _convert_the_rest(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if recurse:
            for child in self.module.children():
                getattr(child, compat.CONVERT)(convert)
        for name, buffer in list(self.module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(self.module, name, convert(buffer))
        return self.module


def _changes(convert: Callable[[Tensor], Tensor], param: Tensor) -> bool:
    """`to("cpu:0")`, which is Accelerate's device on CPUs, copies a tensor and changes nothing."""
    if isinstance(param, ShardTensor) and getattr(convert, "__qualname__", "") == _MOVE:
        probe = torch.empty((2,) * param.ndim, dtype=param.dtype, device=param.device)
        made = convert(probe)
        return (made.dtype, made.device, made.stride()) != (
            probe.dtype,
            probe.device,
            probe.stride(),
        )
    return convert(param) is not param
