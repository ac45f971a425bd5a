"""FSDP2's `fully_shard`, with its order of calls.

Each call shards what it is given, since nothing tells whether a call on a module around it will
follow. Such a call takes over the shards, so the outermost module ends up as one sharded model.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard

from shardpass.compat import joined_mesh
from shardpass.errors import ShardpassError
from shardpass.execution.controls import UNIT_CALL, UNIT_OPTIONS, add_controls
from shardpass.execution.model import ShardedModel, sharded_models_in
from shardpass.sharding.mesh import resolve_mesh
from shardpass.sharding.policy import Together
from shardpass.sharding.slots import STATE

from . import compat
from .forwarding import forward_to, tie_to_shards
from .options import Options, shard_the_rest

_FULL_PRECISION, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()
_OF_UNITS = ("reshard_after_forward", "mixed_precision", "offload", "prefetch", "recompute")


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    **options: Any,
) -> Any:
    """Make a unit of a module, or of a list of modules, and return it. Call it on inner ones first.

    The arguments are those of `torch.distributed.fsdp.fully_shard`. The call on the outermost
    module also takes the other options of `shard_compile`, such as `memory_budget`.
    """
    members: list[Any] = module if isinstance(module, list) else [module]
    _check(members, options)
    root = nn.ModuleList(members) if isinstance(module, list) else module
    mesh = resolve_mesh(_data_parallel_part(mesh, dp_mesh_dims) if dp_mesh_dims else mesh, root)
    if type(reshard_after_forward) is int:  # the number of ranks to stay sharded over
        reshard_after_forward = reshard_after_forward > 1
    options = {
        "reshard_after_forward": reshard_after_forward,
        "mixed_precision": None if mp_policy == _FULL_PRECISION else mp_policy,
        "offload": isinstance(offload_policy, CPUOffloadPolicy),
        "mesh": mesh,
        **options,
    }
    own = {name: options[name] for name in _OF_UNITS if name in options}

    def placement(param: nn.Parameter) -> Any:
        return (shard_placement_fn and shard_placement_fn(param)) or Shard(0)

    tie_to_shards(root)
    ignored = set(map(id, ignored_params or ()))
    merged = [state for state in sharded_models_in(root) if _merges(state, root, mesh, ignored)]
    if any(STATE in vars(each) and vars(each)[STATE] not in merged for each in members):
        raise ShardpassError(
            f"This {type(members[0]).__name__} is already part of a sharded model. Call "
            "fully_shard on inner modules first, and on each module once."
        )
    options |= {"policy": _policy(root, members, own, merged), "shard_placement_fn": placement}
    ignore = [param for param in root.parameters() if id(param) in ignored]
    forward_to(shard_the_rest(root, ignore, merged, options))
    for member in members:
        member.__dict__.update({UNIT_OPTIONS: dict(own), UNIT_CALL: id(members[0])})
        if not isinstance(member, FSDPModule):
            member.__class__ = _as_fsdp_module(member.__class__)
            compat.give_empty_fsdp_state(member)
    if STATE in vars(root):
        add_controls(vars(root)[STATE])
    return module


def _check(members: list[Any], options: Mapping[str, Any]) -> None:
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise ShardpassError("fully_shard takes an nn.Module, or a list of them.")
    Options("fully_shard", options)
    if "policy" in options or "ignore" in options:
        raise ShardpassError(
            "fully_shard takes neither policy nor ignore. Its calls choose the units, and "
            "ignored_params what is left out."
        )


def _data_parallel_part(mesh: Any, dims: Any) -> DeviceMesh:
    if not dims.shard_names:
        raise ShardpassError("dp_mesh_dims names nothing to shard over. Set its shard=.")
    shards = compat.flat_part(mesh, dims.shard_names)
    if not dims.replicate_names:
        return shards
    return joined_mesh(compat.flat_part(mesh, dims.replicate_names), shards)


def _merges(state: ShardedModel, root: nn.Module, mesh: DeviceMesh, ignored: set[int]) -> bool:
    """One on another mesh, or that `shard_compile` has made, stays a model of its own."""
    is_list = isinstance(state.root, nn.ModuleList) and UNIT_OPTIONS not in vars(state.root)
    modules = set(root.modules())
    tops = state.root.children() if is_list else [state.root]
    is_inside = all(top in modules and UNIT_OPTIONS in vars(top) for top in tops)
    is_ignored = any(id(shard.param) in ignored for shard in state.engine.shards.values())
    return is_inside and state.mesh == mesh and not is_ignored


def _policy(
    root: nn.Module, members: list[nn.Module], own: dict[str, Any], merged: list[ShardedModel]
) -> Callable[[str, nn.Module], Any]:
    lists: dict[int, dict[str, dict[str, Any]]] = {}
    for name, module in root.named_modules():
        if module in members:
            lists.setdefault(id(members[0]), {})[name] = own
        elif UNIT_OPTIONS in vars(module) and vars(module).get(STATE) in merged:
            lists.setdefault(vars(module)[UNIT_CALL], {})[name] = vars(module)[UNIT_OPTIONS]
    answers: dict[str, Any] = {}
    for units in lists.values():
        first, *others = units
        for name, options in units.items():
            answers[name] = Together(f"{first}..{others[-1]}", options) if others else options
    answers.pop("", None)  # the root is a unit in any case
    return lambda name, module: answers.get(name)


@cache
def _as_fsdp_module(cls: Any) -> type:
    """`FSDPModule` comes last, so that only `isinstance` notices it."""
    own = {
        "__module__": cls.__module__,
        "__new__": lambda kind, *args, **kwargs: object.__new__(kind),
        **compat.WITHOUT_FSDP_STATE,
    }
    return type(cls)(cls.__name__, (cls, FSDPModule), own)
