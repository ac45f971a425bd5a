"""A hook before a step may replace the step's arguments, and `self` is one of them.

So a step can run on a twin of the optimizer that has other tensors. The user's optimizer is never
changed, and an exception leaves nothing to put back.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=state)
    return twin


def groups_with(optimizer: Optimizer, params: Mapping[int, Tensor]) -> list[dict[str, Any]]:
    """With `params` in place of those with these ids, and no gradient in all other places."""
    idle = torch.empty(0, 0)
    return [
        {**group, "params": [params.get(id(param), idle) for param in group["params"]]}
        for group in optimizer.param_groups
    ]


def closure_in(args: Any, kwargs: dict[str, Any]) -> Any:
    return kwargs.get("closure", args[1] if args[1:] else None)
