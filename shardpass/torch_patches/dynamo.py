"""Faults in Dynamo that would reach users of shardpass. Private names, like compat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Number
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config, exc, utils
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, lists
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.distributed import ProcessGroup

from shardpass.compat import is_transforming

from .function_state import is_library_code, mentions, state_read_by

_iter_contains: Any = getattr(utils, "iter_contains", None)
_stock_config_for_logging: Any = getattr(utils, "_get_dynamo_config_for_logging", None)
_stock_apply: Any = AutogradFunctionVariable.call_apply
_stock_register_hook: Any = TensorVariable.method_register_hook
_PLAIN = (Tensor, Number, str, NoneType, torch.SymInt, torch.dtype, torch.device, ProcessGroup)
_WAY_OUT = "Pass what backward needs to apply, as tensors or numbers."


def _contains(items: Iterable[Any], search: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo takes `2 in skip` for false once the numbers in `skip` have become symbolic."""
    items = list(items)
    if search.is_python_constant() and isinstance(search.as_python_constant(), (int, float)):
        for item in items:
            # The comparison adds the guard that the answer depends on.
            if isinstance(item, SymNodeVariable) and item.sym_num == search.as_python_constant():
                return ConstantVariable.create(True)
    return _iter_contains(items, search, *args, **kwargs)


def _config_for_logging() -> Any:
    """2.11 cannot write these functions as JSON, and prints a traceback for each compile."""
    with config.patch(ignore_logging_functions=set()):
        return _stock_config_for_logging()


def _apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces a custom Function wrongly in these cases, so it has to run eagerly."""
    function = self.fn_cls
    if torch.is_grad_enabled() and not is_library_code(function):
        # Under `fullgraph` the user has asked for a graph, with `torch.compile`'s constants.
        cause = _obstacle(function, [*args, *kwargs.values()], tx.output.root_tx.one_graph)
        if cause:
            name = f"the autograd.Function {function.__name__} {cause}"
            exc.unimplemented(gb_type=name, context="", explanation=_WAY_OUT, hints=[])
    return _stock_apply(self, tx, args, kwargs)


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


def _register_hook(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """From 2.13, Dynamo traces such a hook ahead of backward, with the state that it finds now."""
    if not (self.source or tx.output.root_tx.one_graph):
        exc.unimplemented(gb_type="a hook on an activation", context="", explanation="", hints=[])
    return _stock_register_hook(self, tx, *args, **kwargs)


_MENDS = (
    (utils, "iter_contains", _iter_contains, _contains),
    (lists, "iter_contains", _iter_contains, _contains),
    (utils, "_get_dynamo_config_for_logging", _stock_config_for_logging, _config_for_logging),
    (AutogradFunctionVariable, "call_apply", _stock_apply, _apply),
    (TensorVariable, "method_register_hook", _stock_register_hook, _register_hook),
)


@contextmanager
def mended() -> Iterator[None]:
    """For the span of one call, so that the user's other code sees PyTorch as it is."""
    due = [mend for mend in _MENDS if vars(mend[0]).get(mend[1], 0) is mend[2]]
    for owner, name, _, ours in due:
        setattr(owner, name, ours)
    try:
        yield
    finally:
        for owner, name, stock, _ in due:
            setattr(owner, name, stock)


def keep_class_of_data(kind: type) -> None:
    """Dynamo reads `.data` without `__torch_function__`, so for this class it must not at all."""
    stock = TensorVariable.method_attr_data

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
