"""Private PyTorch names that the passes need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx.graph import _BoxedCodeGen
from torch.utils._python_dispatch import _disable_current_modes

# Flattens nested arguments; it has no public home yet.
from torch.utils._pytree import tree_leaves

from shardpass.runtime.compat import storage_id

__all__ = ["storage_id", "tree_leaves"]

_LIKELY = "shardpass_likely_sizes"


def schema_of(target: object) -> Any:
    """An operator's schema, the only record of what it aliases and writes; `None` for others."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def expression_of(number: torch.SymInt) -> Any:
    """A symbolic size as SymPy has it. Arithmetic on the size itself would add guards."""
    return number.node.expr


def expect(unknown: torch.SymInt, likely: int | torch.SymInt) -> None:
    """Estimates take a size that depends on data to be `likely`. No guard ever does."""
    table = vars(unknown.node.shape_env).setdefault(_LIKELY, {})
    table[unknown.node.expr] = likely.node.expr if isinstance(likely, torch.SymInt) else likely


def likely_expression_of(number: torch.SymInt, share: float = 1) -> Any:
    """With this share of what is likely, for each size that depends on data."""
    likely = getattr(number.node.shape_env, _LIKELY, None)
    if likely and share != 1:
        likely = {key: size * sympy.Rational(share) for key, size in likely.items()}
    return sympy.sympify(number.node.expr.xreplace(likely)) if likely else number.node.expr


def hint_of(number: torch.SymInt) -> int:
    """The value that a symbolic size had while tracing, or zero if it depends on data."""
    if number.node.hint is not None:
        return number.node.hint
    known = getattr(number.node.shape_env, "backed_var_to_val", {})
    value = sympy.sympify(likely_expression_of(number).xreplace(known))
    return int(value) if value.is_number else 0


def has_hint(size: Any) -> bool:
    """Whether a size follows from those of the inputs, and not from data."""
    return not isinstance(size, torch.SymInt) or size.node.hint is not None


def plain_size(size: Any) -> Any:
    """A number, or an expression that compares without a guard."""
    expression = expression_of(size) if isinstance(size, torch.SymInt) else size
    return int(expression) if isinstance(expression, sympy.Integer) else expression


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """Of two plain sizes, if it is whole in every call that the trace serves."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    quotient, remainder = sympy.fraction(sympy.cancel(sympy.sympify(dividend) / divisor))
    return plain_size(quotient) if remainder == 1 else None


def is_same_size(first: Any, second: Any) -> bool:
    """In every call that the trace serves. `==` would add a guard."""
    ours, theirs = plain_size(first), plain_size(second)
    return ours == theirs or (not isinstance(ours - theirs, int) and (ours - theirs).expand() == 0)


def is_same_stride(first: Any, second: Any) -> bool:
    """PyTorch makes strides of `max(1, size)`, which matters only if the tensor is empty."""

    def of_sizes(stride: Any) -> Any:
        stride = plain_size(stride)
        if isinstance(stride, int):
            return stride
        return stride.replace(
            lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args,
            lambda part: sum(part.args) - 1,
        )

    return is_same_size(of_sizes(first), of_sizes(second))


@contextmanager
def on_traced_values() -> Iterator[None]:
    """For operators on a trace's fake tensors. A dry run's mode knows no symbolic sizes."""
    with _disable_current_modes(), enable_python_dispatcher():
        yield


def box_inputs(graph: fx.Graph) -> None:
    """Its code will take one list and empty it, so that each input dies after its last use."""
    graph.set_codegen(_BoxedCodeGen())
