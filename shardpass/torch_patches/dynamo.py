"""Faults in Dynamo that would reach users of shardpass. Private names, like compat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Number
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch import _meta_registrations as meta
from torch._dynamo import config, exc, utils
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, lists
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.distributed import ProcessGroup

from shardpass.compat import is_transforming

from . import own_compiles
from .compat import to_replace
from .function_state import is_library_code, mentions, state_read_by

_PLAIN = (Tensor, Number, str, NoneType, torch.SymInt, torch.dtype, torch.device, ProcessGroup)
_WAY_OUT = "Pass what backward needs to apply, as tensors or numbers."


def _contains(stock: Any, items: Iterable[Any], search: Any, *args: Any, **kwargs: Any) -> Any:
    """2.13 takes `2 in skip` for false once the numbers in `skip` have become symbolic."""
    items = list(items)
    if search.is_python_constant() and isinstance(search.as_python_constant(), (int, float)):
        for item in items:
            # The comparison adds the guard that the answer depends on.
            if isinstance(item, SymNodeVariable) and item.sym_num == search.as_python_constant():
                return ConstantVariable.create(True)
    return stock(items, search, *args, **kwargs)


def _config_for_logging(stock: Any) -> Any:
    """2.11 cannot write these functions as JSON, and prints a traceback for each compile."""
    with config.patch(ignore_logging_functions=set()):
        return stock()


def _apply(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces a custom Function wrongly in these cases, so it has to run eagerly."""
    function = self.fn_cls
    if torch.is_grad_enabled() and not is_library_code(function):
        # Under `fullgraph` the user has asked for a graph, with `torch.compile`'s constants.
        cause = _obstacle(function, [*args, *kwargs.values()], tx.output.root_tx.one_graph)
        if cause:
            name = f"the autograd.Function {function.__name__} {cause}"
            exc.unimplemented(gb_type=name, context="", explanation=_WAY_OUT, hints=[])
    return stock(self, tx, args, kwargs)


def _obstacle(function: Any, arguments: list[Any], is_one_graph: bool) -> str:
    if is_transforming():
        return "runs under torch.func"
    if state := state_read_by(function.backward, trusts_constants=is_one_graph):
        return f"reads {state} in backward"
    if is_one_graph:
        return ""
    for method in (function.forward, function.setup_context):
        if mentions(method, "set_materialize_grads"):
            return "tells missing gradients from zeros"
        if state := state_read_by(method, trusts_constants=True):
            return f"may keep {state} for backward"
    return "" if all(map(_is_plain, arguments)) else "takes an object that may change"


def _is_plain(argument: Any) -> bool:
    """Whether backward would find in an argument what forward did, had it been put on `ctx`."""
    if isinstance(argument, (lists.TupleVariable, lists.SizeVariable)) or (
        isinstance(argument, lists.ListVariable) and argument.source is None
    ):
        return all(map(_is_plain, argument.items))
    return issubclass(argument.python_type(), _PLAIN)


def _call_method(stock: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """From 2.13, Dynamo traces a hook on an activation ahead of backward, with today's state."""
    if name == "register_hook" and not (self.source or tx.output.root_tx.one_graph):
        exc.unimplemented(gb_type="a hook on an activation", context="", explanation="", hints=[])
    return stock(self, tx, name, *args, **kwargs)


def _grouped_mm(stock: Any, mat_a: Tensor, mat_b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The kernel takes float32 and float16 too, but its shape function only bfloat16."""
    is_unscaled = not args and kwargs.get("scale_a") is None
    if is_unscaled and mat_a.dtype == mat_b.dtype in (torch.float32, torch.float16):
        create = meta._create_grouped_mm_output_tensor
        return create(mat_a, mat_b, kwargs["offs"], kwargs["out_dtype"])
    return stock(mat_a, mat_b, *args, **kwargs)


#: Each mend gets the function that it replaces, and then that function's arguments.
_MENDS: list[tuple[Any, str, Any]] = [
    (utils, "iter_contains", _contains),
    (lists, "iter_contains", _contains),
    (AutogradFunctionVariable, "call_apply", _apply),
    (TensorVariable, "call_method", _call_method),
    (meta, "_meta_grouped_mm_common", _grouped_mm),
    *own_compiles.MENDS,
]
if hasattr(utils, "_get_dynamo_config_for_logging"):  # no result depends on this one
    _MENDS.append((utils, "_get_dynamo_config_for_logging", _config_for_logging))


@contextmanager
def mended() -> Iterator[None]:
    """For the span of one call, so that the user's other code sees PyTorch as it is."""
    found = [(owner, name, mend, to_replace(owner, name)) for owner, name, mend in _MENDS]
    due = [each for each in found if not hasattr(each[-1], "is_mended")]  # calls may nest
    for owner, name, mend, stock in due:
        setattr(owner, name, _around(stock, mend))
    try:
        yield
    finally:
        for owner, name, _, stock in due:
            setattr(owner, name, stock)


def _around(stock: Any, mend: Any) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        return mend(stock, *args, **kwargs)

    vars(function)["is_mended"] = True
    return function


def keep_class_of_data(kind: type) -> None:
    """Dynamo reads `.data` without `__torch_function__`, so for this class it must not at all."""
    stock = to_replace(TensorVariable, "method_attr_data")

    def data(self: Any, tx: Any) -> Any:
        if issubclass(self.class_type, kind):
            exc.unimplemented(gb_type=".data of a shard", context="", explanation="", hints=[])
        return stock(self, tx)

    TensorVariable.method_attr_data = data  # type: ignore[method-assign]


def prefer_oldest_graphs() -> None:
    """Where the guards of several graphs pass, Dynamo would take the one that it used last.

    This stays on for the process: Dynamo does not tell whether the user has asked for it too.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
