"""The names of a model's tensors, in files and in messages."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

# What torch.compile and checkpoint_wrapper put into names. PyTorch's checkpoints omit them too.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
#: Before the number of a stage, in the container that holds a list of them.
STAGE = "_shardpass_stage_"
_NAMES_SHOWN = 8


def plain_name(name: str) -> str:
    return ".".join(p for p in name.split(".") if p not in _WRAPPERS and not p.startswith(STAGE))


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): param for name, param in model.named_parameters()}
