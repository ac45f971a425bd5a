"""Frozen weights of a quantized tensor subclass. Their integers are sharded, and not their scales.

Such a weight is taken apart, and put together whenever its module reads it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardpass import compat

from .subclasses import obstacle


class Assembly(nn.Module):
    """Makes a tensor subclass of its integer parts, and of the others, which are its buffers."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.names, self.context = weight.__tensor_flatten__()
        self.kind, self.size, self.stride = type(weight), weight.shape, weight.stride()
        self.sharded = _integer_parts(weight)
        for name in self.names:
            if name not in self.sharded:
                self.register_buffer(name, getattr(weight, name).detach().clone())

    def forward(self, *integers: Tensor) -> Tensor:
        parts = {**dict(self.named_buffers()), **dict(zip(self.sharded, integers, strict=True))}
        return self.assemble(parts)

    def assemble(self, parts: Mapping[str, Tensor]) -> Tensor:
        ordered = {name: parts[name] for name in self.names}
        return self.kind.__tensor_unflatten__(ordered, self.context, self.size, self.stride)

    def right_inverse(self, weight: Any) -> tuple[Tensor, ...]:
        return tuple(getattr(weight, name) for name in self.sharded)


@contextmanager
def taken_apart(model: nn.Module, ignored: Collection[int]) -> Iterator[None]:
    """For good, unless the body raises."""
    before = []
    for module in list(model.modules()):
        table = dict(compat.parameter_table(module))
        names = [n for n, p in table.items() if id(p) not in ignored and _can_be_taken_apart(p)]
        if names and not parametrize.is_parametrized(module):
            before.append((module, type(module), table))
            for name in names:
                with torch.no_grad():
                    parametrize.register_parametrization(
                        module, name, Assembly(table[name]), unsafe=True
                    )
    try:
        yield
    except BaseException:
        for module, kind, table in before:
            module.__class__ = kind
            del module.parametrizations
            compat.parameter_table(module).clear()
            compat.parameter_table(module).update(table)
        raise


def assemble_in(state: dict[str, Any], model: nn.Module) -> None:
    """Give an unsharded `state_dict()` the keys and classes that it had before sharding."""
    for path, assembly in model.named_modules():
        if isinstance(assembly, Assembly):
            own = path.removesuffix(".0")
            keys = {name: f"{path}.{name}" for name in assembly.names}
            keys |= {name: f"{own}.original{at}" for at, name in enumerate(assembly.sharded)}
            if all(key in state for key in keys.values()):
                name = "".join(own.rsplit("parametrizations.", 1))
                state[name] = assembly.assemble({n: state.pop(key) for n, key in keys.items()})


def _can_be_taken_apart(param: Any) -> bool:
    if param is None or param.requires_grad or not hasattr(param, "__tensor_flatten__"):
        return False
    parts = [getattr(param, name) for name in param.__tensor_flatten__()[0]]
    is_flat = all(type(part) is Tensor for part in parts) and not hasattr(param, "device_mesh")
    return is_flat and bool(_integer_parts(param)) and bool(obstacle(param, is_split=False))


def _integer_parts(weight: Any) -> list[str]:
    """Mixed precision would round the floating-point ones."""
    names = weight.__tensor_flatten__()[0]
    return [name for name in names if not getattr(weight, name).is_floating_point()]
