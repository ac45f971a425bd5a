"""Faults in Dynamo that would reach users of shardpass. Private names, like compat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import config, utils
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, lists

_iter_contains: Any = getattr(utils, "iter_contains", None)
_stock_config_for_logging: Any = getattr(utils, "_get_dynamo_config_for_logging", None)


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


_MENDS = (
    (vars(utils), "iter_contains", _iter_contains, _contains),
    (vars(lists), "iter_contains", _iter_contains, _contains),
    (vars(utils), "_get_dynamo_config_for_logging", _stock_config_for_logging, _config_for_logging),
)


@contextmanager
def mended() -> Iterator[None]:
    """For the span of one call, so that the user's other code sees PyTorch as it is."""
    due = [mend for mend in _MENDS if mend[0].get(mend[1], 0) is mend[2]]
    for table, name, _, ours in due:
        table[name] = ours
    try:
        yield
    finally:
        for table, name, stock, _ in due:
            table[name] = stock


def prefer_oldest_graphs() -> None:
    """Where the guards of several graphs pass, Dynamo would take the one that it used last.

    This stays on for the process: Dynamo does not tell whether the user has asked for it too.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
