"""Context parallelism in the IR: the exchange among the ranks that share a batch's positions."""

from __future__ import annotations

from typing import Any


def trade(rank: int, ranks: int, moves: Any, *tensors: Any) -> Any:
    """Turn what each rank has of these tensors into what it wants, by a `Move` for each.

    The function only names the node, which `runtime/positions.py` runs.
    """
