"""Optimizer state under the names of its parameters, laid out as PyTorch's `get_state_dict` does.

That function steps a fresh optimizer to have tensors to load into. Here they are made from what
the checkpoint holds, so a parameter has state afterwards exactly if it had when it was saved.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from shardpass.compat import compute_local_shape_and_global_offset, dtensor_like, tree_map_only
from shardpass.errors import ShardpassError
from shardpass.sharding.boxes import local_box, local_part
from shardpass.torch_patches.shard_tensor import as_shard_tensor
from shardpass.torch_patches.unsharded_steps import quantizes_state

from .names import listed, plain_name
from .objects import has_dtensor
from .stored import Stored, StoredTensor, read_all
from .tree import flatten

Optimizers = Optimizer | Sequence[Optimizer] | None

# Plain scalars in PyTorch's optimizers, which shapes cannot tell from a 0-dim parameter's moments.
COUNTERS = ("step", "mu_product", "eta", "mu")
#: Beside an optimizer's "state": the dtype that each parameter had when that was saved.
DTYPES = "shardpass_parameter_dtypes"


def as_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise ShardpassError(
                f"optimizer is a {type(each).__name__}. Pass an optimizer or a list of them; "
                "other state, such as a scheduler's state_dict(), belongs in extra=."
            )
    return optimizers


def state_by_name(model: nn.Module, optimizer: Optimizers) -> tuple[dict[str, Any], dict[int, Any]]:
    """Also, by their place in the list, the optimizers whose state has no such form."""
    state: dict[str, Any] = {}
    groups, unnamed = [], {}
    for place, (each, names) in enumerate(_with_names(model, optimizer)):
        packed = each.state_dict()
        if not _has_usual_form(packed):
            unnamed[place] = names, with_dtypes(each, packed)
            continue
        name_of: dict[int, str] = {}
        for group, group_names in zip(packed["param_groups"], names, strict=True):
            name_of.update(zip(group["params"], group_names, strict=True))
            groups.append({**group, "params": group_names})
        for key, values in packed["state"].items():
            name = name_of.get(key, key)
            if name in state:
                raise ShardpassError(f"Two optimizers have state for {name!r}. Save them apart.")
            if not isinstance(values, dict) or values:
                state[name] = values
    return {"state": state, "param_groups": groups} if state else {"param_groups": groups}, unnamed


def _has_usual_form(packed: Mapping[str, Any]) -> bool:
    """Wrappers add entries of their own, and some optimizers keep shards where no key leads."""
    if packed.keys() != {"state", "param_groups"}:
        return False
    of_parameters = {key for group in packed["param_groups"] for key in group["params"]}
    others = [value for key, value in packed["state"].items() if key not in of_parameters]
    leaves = (leaf for value in packed["state"].values() for _, leaf in flatten(value, ()))
    return not has_dtensor([others, [leaf for leaf in leaves if not isinstance(leaf, Tensor)]])


def read_state_dicts(
    model: nn.Module,
    optimizer: Optimizers,
    saved: Mapping[str, Any],
    unnamed: Mapping[int, Any],
    weights: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """For each optimizer, what `restore` takes. `weights` are the stored ones."""
    optimizers = _with_names(model, optimizer)
    saved_groups, saved_state = read_all(saved["param_groups"]), saved.get("state", {})
    count = sum(len(names) for place, (_, names) in enumerate(optimizers) if place not in unnamed)
    if count != len(saved_groups):
        raise ShardpassError(
            f"The optimizer has {count} parameter groups, and the saved one {len(saved_groups)}. "
            "Build it as it was, or load without it."
        )
    of_parameters = {name for group in saved_groups for name in group["params"]}
    state_dicts = []
    for place, (each, names) in enumerate(optimizers):
        if place in unnamed:
            if unnamed[place][0] != names:
                raise ShardpassError(
                    f"The saved {type(each).__name__} had other parameters, or in another order. "
                    "Build it as it was, or load without it."
                )
            state_dicts.append(unnamed[place][1])
            continue
        groups, saved_groups = saved_groups[: len(names)], saved_groups[len(names) :]
        state = {key: read_all(v) for key, v in saved_state.items() if key not in of_parameters}
        numbers: dict[str, int] = {}
        for ours, theirs, group_names in zip(each.param_groups, groups, names, strict=True):
            _check_group(each, ours, theirs, group_names)
            theirs["params"] = [numbers.setdefault(name, len(numbers)) for name in group_names]
            theirs.pop("param_names", None)  # in the saved order; the optimizer keeps its own
            for name, param in zip(group_names, ours["params"], strict=True):
                if name in saved_state:
                    was_sharded = getattr(weights.get(name), "was_sharded", None)
                    state[numbers[name]] = _read_state(saved_state[name], param, was_sharded)
        dtypes = [str(getattr(weights.get(name), "dtype", "")) for name in numbers]
        state_dicts.append({"state": state, "param_groups": groups, DTYPES: dtypes})
    return state_dicts


def with_dtypes(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `state_dict()`, with what `restore` needs beyond it."""
    return {**state_dict, DTYPES: [str(param.dtype) for param in parameters_of(optimizer)]}


def restore(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """`load_state_dict`, which by itself would cast all state to its parameter's dtype.

    That is right only for state that had its parameter's dtype when it was saved.
    """
    optimizer.load_state_dict({key: v for key, v in state_dict.items() if key != DTYPES})
    if "param_groups" not in state_dict:
        return
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    dtypes = dict(zip(keys, state_dict.get(DTYPES, ()), strict=False))
    is_quantized = quantizes_state(getattr(optimizer, "optimizer", optimizer))
    for param, key in zip(parameters_of(optimizer), keys, strict=True):
        saved = state_dict["state"].get(key)
        if is_quantized and saved:
            # Until the next step quantizes it again, the device may have no room for it.
            optimizer.state[param].update(
                {name: _on_the_host(v) for name, v in saved.items() if isinstance(v, DTensor)}
            )
        elif param in optimizer.state and dtypes.get(key):
            loaded = optimizer.state[param]
            optimizer.state[param] = _uncast(loaded, saved, param.dtype, dtypes[key])


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _uncast(loaded: Any, saved: Any, cast_to: torch.dtype, saved_param_dtype: str) -> Any:
    def inner(ours: Any, theirs: Any) -> Any:
        return _uncast(ours, theirs, cast_to, saved_param_dtype)

    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        was_cast = loaded.dtype == cast_to != saved.dtype and loaded.shape == saved.shape
        if was_cast and str(saved.dtype) != saved_param_dtype:
            return saved.to(loaded.device, copy=not isinstance(saved, DTensor))
    elif isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({key: inner(value, saved.get(key)) for key, value in loaded.items()})
    elif type(loaded) is type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(loaded)(map(inner, loaded, saved))
    return loaded


def _on_the_host(state: DTensor) -> DTensor:
    return as_shard_tensor(dtensor_like(local_part(state).cpu(), state))


def regrouped(model: nn.Module, optimizer: Optimizers, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What was saved under another split of the model, in the groups that these optimizers have."""
    saved_groups, groups = read_all(saved["param_groups"]), []
    settings = {
        name: {key: v for key, v in group.items() if key not in ("params", "param_names")}
        for group in saved_groups
        for name in group["params"]
    }
    for each, names in _with_names(model, optimizer):
        for ours, group_names in zip(each.param_groups, names, strict=True):
            if lacking := [name for name in group_names if name not in settings]:
                raise ShardpassError(
                    f"No saved optimizer has {listed(lacking)}. Load without the optimizer."
                )
            found = {repr(settings[name]): name for name in group_names}
            if len(found) > 1:
                raise ShardpassError(
                    f"{listed(found.values())} were saved with different settings, and are now in "
                    "one parameter group. Group them as they were."
                )
            own = settings[group_names[0]] if group_names else ours
            groups.append({**own, "params": group_names})
    kept = {name for group in groups for name in group["params"]}
    state = {k: v for k, v in saved.get("state", {}).items() if k in kept or k not in settings}
    return {"state": state, "param_groups": groups}


def _with_names(model: nn.Module, optimizer: Optimizers) -> list[tuple[Optimizer, list[list[str]]]]:
    names = {param: plain_name(name) for name, param in model.named_parameters()}
    named = []
    for each in as_list(optimizer):
        for param in parameters_of(each):
            if param not in names:
                raise ShardpassError(
                    f"The optimizer has a parameter of shape {tuple(param.shape)} that the model "
                    "does not. Build it from model.parameters(), or pass an nn.ModuleDict of all "
                    "that it trains."
                )
        named.append((each, [[names[p] for p in group["params"]] for group in each.param_groups]))
    return named


def _check_group(
    optimizer: Optimizer, ours: dict[str, Any], theirs: dict[str, Any], names: list[str]
) -> None:
    if differing := set(names) ^ set(theirs["params"]):
        raise ShardpassError(
            f"The optimizer and the saved one differ in whether a group has "
            f"{listed(sorted(map(str, differing)))}. Build it as it was, or load without it."
        )
    # A new PyTorch adds settings and so do schedulers, but only another algorithm swaps some.
    lacking = optimizer.defaults.keys() - theirs.keys()
    foreign = [key for key in theirs if key not in ours and not key.endswith("_lr")]
    if lacking and foreign:
        raise ShardpassError(
            f"The saved optimizer is of another kind than this {type(optimizer).__name__}: it has "
            f"{listed(foreign)}, and lacks {listed(sorted(lacking))}. Build it as it was, or load "
            "without it."
        )


def _read_state(saved: Any, param: Tensor, param_was_sharded: bool | None) -> Any:
    def read(stored: Stored, name: str) -> Any:
        if isinstance(param, DTensor) and isinstance(stored, StoredTensor):
            follows = name not in COUNTERS and _broadcasts(stored.shape, param.shape)
            if stored.was_sharded if param_was_sharded else follows:
                return read_sharded(stored, param)
        return stored.read()

    if not isinstance(saved, dict):
        return read_all(saved)
    return {
        name: tree_map_only(Stored, partial(read, name=name), value)
        for name, value in saved.items()
    }


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def read_sharded(stored: StoredTensor, param: DTensor) -> DTensor:
    """Split like the parameter along the dimensions that it shares, as factored moments are."""

    def fits(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        if dim is None:
            return False
        if len(stored.shape) == param.ndim:
            return stored.shape[dim] == param.shape[dim]
        is_flattened = stored.shape == (param.numel(),)
        return is_flattened and dim == 0 and param.shape[0] % param.device_mesh.size() == 0

    mesh, placements = param.device_mesh, [p if fits(p) else Replicate() for p in param.placements]
    sizes, _ = compute_local_shape_and_global_offset(stored.shape, mesh, placements)
    full = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    layout = DTensor.from_local(
        full.new_empty(sizes), mesh, placements, shape=full.shape, stride=full.stride()
    )
    # Not through `from_local`, which would move an offloaded part to the mesh's device.
    local = torch.empty(sizes, dtype=stored.dtype, device=local_part(param).device)
    stored.read_into(local, local_box(layout))
    return as_shard_tensor(dtensor_like(local, layout))
