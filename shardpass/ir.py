"""What a pass of your own needs to read and edit a step graph. docs/passes.md has an example."""

from .passes.ir.plan import Context
from .passes.ops import (
    NodeKind,
    accumulate_grad,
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

__all__ = [
    "Context",
    "NodeKind",
    "accumulate_grad",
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
