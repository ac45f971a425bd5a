"""The nodes of a region graph that stand for a lookup in a table that is never gathered.

The functions only name them: `passes/ops/rows.py` runs them. `meta["table"]` has the position of
the weight, and `meta["bytes"]` those of one rank's message for each index.
"""

from __future__ import annotations

from typing import Any


def fetch_rows(indices: Any) -> Any:
    """Returns the rows, as its only result."""


def send_rows(indices: Any, grads: Any, padding_idx: int) -> Any:
    """Start to add these gradients of the rows to their owners' shards."""


LOOKUPS = (fetch_rows, send_rows)
