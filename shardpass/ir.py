"""What a pass of your own needs to read and edit a step graph. docs/passes.md has an example."""

from .passes.ir.ops import (
    all_gather,
    all_reduce,
    all_to_all,
    eager,
    free,
    from_host,
    keep,
    reclaim,
    reduce_scatter,
    sum_gradients,
    to_host,
    units_of,
    vote,
    wait,
    weights_of,
)
from .passes.ir.plan import Context

__all__ = [
    "Context",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "eager",
    "free",
    "from_host",
    "keep",
    "reclaim",
    "reduce_scatter",
    "sum_gradients",
    "to_host",
    "units_of",
    "vote",
    "wait",
    "weights_of",
]
