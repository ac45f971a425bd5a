"""Symbolic sizes as plain data, and the guards that tracing adds on them.

A trace is right only for sizes that pass those guards. So a hit adds them again, and counts only if
all that is then assumed of the sizes is just what was assumed when the trace was saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sympy

from . import compat

_ARITHMETIC = (sympy.Add, sympy.Mul, sympy.Pow, sympy.Rational)
_LOGIC = (sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge, sympy.And, sympy.Or)
_FUNCTIONS = {kind.__name__: kind for kind in (*_ARITHMETIC, *_LOGIC, *compat.SIZE_FUNCTIONS)}


@lru_cache(maxsize=1024)
def encode_expression(expression: Any) -> Any:
    """A number, a symbol's name, or a function's name followed by its arguments."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return expression.name
    kind = type(expression)
    if expression.is_Rational:
        return ("Rational", expression.p, expression.q)
    if _FUNCTIONS.get(kind.__name__) is not kind:
        raise ValueError(f"a size is computed with {kind.__name__}")
    return (kind.__name__, *map(encode_expression, expression.args))


def decode_expression(data: Any) -> Any:
    if isinstance(data, int):
        return sympy.Integer(data)
    if isinstance(data, str):
        return compat.symbol_named(data)
    return _FUNCTIONS[data[0]](*map(decode_expression, data[1:]))


def assumptions() -> list[list[str]]:
    """All that the frame being compiled takes for granted about its symbols."""
    return [sorted(map(sympy.srepr, facts)) for facts in compat.facts_about_sizes()]


def guard_count() -> int:
    return len(compat.size_guards())


def guards_since(count: int) -> list[Any]:
    return [encode_expression(guard) for guard in compat.size_guards()[count:]]


def add_guards(guards: Sequence[Any]) -> None:
    for guard in guards:
        compat.add_size_guard(decode_expression(guard))
