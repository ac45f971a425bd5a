"""Whether a custom `autograd.Function` can be traced ahead of its backward.

Dynamo traces backward together with forward, and guards what it reads only then. State that is set
in between, such as a loss scale, would be missed. This reads the bytecode, and errs towards state.
"""

from __future__ import annotations

import dis
import enum
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch

_LIBRARIES = ("torch", "numpy", "shardpass", *sys.stdlib_module_names)
# Their Functions read only tables and sizes that are fixed at import, and launch Triton kernels.
_KERNEL_LIBRARIES = ("liger_kernel",)
_IMMUTABLE = (int, float, complex, str, bytes, tuple, frozenset, type(None), torch.device)
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def state_read_by(function: Any, trusts_constants: bool, seen: set[Any] | None = None) -> str:
    """The name of a variable that a function, or one that it calls, takes from outside; or "".

    With `trusts_constants`, a name that is bound to a number or a string does not count.
    """
    function, seen = inspect.unwrap(function), set() if seen is None else seen
    if not inspect.isfunction(function) or function in seen or is_library_code(function):
        return ""
    if _package_of(function) in _KERNEL_LIBRARIES:
        return ""
    seen.add(function)
    for name, value in _outside_values(function):
        if inspect.ismethod(value) and is_library_code(value.__func__):
            continue  # such as another Function's `apply`, which is looked at in its turn
        if inspect.isfunction(value):
            if inner := state_read_by(value, trusts_constants, seen):
                return inner
        elif not (_is_fixed(value) or (trusts_constants and isinstance(value, _IMMUTABLE))):
            return name
    return ""


def is_library_code(value: Any) -> bool:
    return _package_of(value) in _LIBRARIES


def _package_of(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def mentions(function: Any, attribute: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and attribute in code.co_names


def _is_fixed(value: Any) -> bool:
    """The user's own classes and modules are not, since they may be asked for any attribute."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    is_kernel = callable(value) and type(value).__module__.startswith(("torch._", "triton"))
    is_builtin = (inspect.isbuiltin(value) or isinstance(value, type)) and is_library_code(value)
    return is_kernel or is_builtin or isinstance(value, (torch.dtype, enum.Enum))


def _outside_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Globals and cells, followed through the attributes of modules and classes."""
    cells = inspect.getclosurevars(function).nonlocals
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from (
        ("a default argument", each) for each in defaults if not isinstance(each, _IMMUTABLE)
    )
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield step.argval, ModuleType(step.argval)
            table = {"LOAD_GLOBAL": function.__globals__, "LOAD_DEREF": cells}.get(step.opname, {})
            if not table or step.argval not in table:
                continue
            name, value = step.argval, table[step.argval]
            for following in steps[at + 1 :]:
                if following.opname not in _ATTRIBUTE or not isinstance(value, ModuleType | type):
                    break
                if getattr(value, "__name__", "").partition(".")[0] in _LIBRARIES:
                    break
                name, value = f"{name}.{following.argval}", getattr(value, following.argval, None)
            yield name, value


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
