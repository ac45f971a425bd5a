"""Expert parallelism in the IR: parts of stacked weights, and the exchanges of tokens.

A graph that sends tokens reads only this rank's experts of a stacked weight. That part has a name
of its own, so the passes gather and reduce it as they do any weight.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from .lookups import LOOKUPS
from .positions import trade

# The nodes of a region graph. The functions only name them: `runtime/tokens.py` runs them.


def count_tokens(offsets: Any, parts: int, count: Any, in_rounds: bool = False) -> Any:
    """Tell each expert's rank how many of this rank's `count` rows it will get.

    Returns the route, and for the rows that will arrive: their order by expert, the offsets at
    which each expert's rows end, and each row's expert.
    """


def dispatch(route: Any, order: Any, *rows: Any) -> Any:
    """Send rows that are sorted by expert to those experts' ranks."""


def combine(route: Any, order: Any, count: Any, *rows: Any) -> Any:
    """Send rows back, to make `count` again on each rank. `meta["rounds"]` may have `Rounds`."""


class Rounds(NamedTuple):
    """How a `combine` computes the rows that did not travel in the first round."""

    #: Takes the order, the offsets and the experts of a round's rows, those rows, and constants.
    #: Returns the rows that go back, and then a term for each sum.
    body: fx.GraphModule
    offsets_dtype: torch.dtype
    #: How many of each follow the combine's first three arguments. The constants come last.
    rows: int
    sums: int
    sent: int

    def split(self, values: Any) -> list[Any]:
        first, second = self.rows + self.sums, self.rows + self.sums + self.sent
        return [
            values[: self.rows],
            values[self.rows : first],
            values[first:second],
            values[second:],
        ]


EXCHANGES = (count_tokens, dispatch, combine, trade, *LOOKUPS)


def is_exchange(node: fx.Node) -> bool:
    return node.target in EXCHANGES


def is_grouped(node: fx.Node) -> bool:
    """Whether a node is PyTorch's grouped matmul, or a library's stand-in for it."""
    return node.op == "call_function" and "grouped_mm" in getattr(node.target, "__name__", "")
