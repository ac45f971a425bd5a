"""The nodes with which a matmul of a gradient leaves out that gradient's rows of zeros."""

from __future__ import annotations

from torch import Tensor

from shardpass.passes.compat import has_values

#: With more of the rows than this, their copies would cost too much time and memory.
MOST_KEPT = 0.5


def nonzero_rows(gradient: Tensor) -> Tensor | None:
    """Their indices, for which the host waits, or `None` if there are too many."""
    if not has_values(gradient):
        return None
    rows = gradient.any(1).nonzero()[:, 0]
    return rows if len(rows) <= MOST_KEPT * len(gradient) else None


def mm_of_rows(left: Tensor, right: Tensor, rows: Tensor | None) -> Tensor:
    """`left @ right`, where the other rows of `left` are zero."""
    if rows is None:
        return left.mm(right)
    made = left.index_select(0, rows).mm(right)
    return made.new_zeros(len(left), right.shape[1]).index_copy_(0, rows, made)


def mm_over_rows(left: Tensor, right: Tensor, rows: Tensor | None) -> Tensor:
    """`left @ right`, where only these rows of `right` give terms that are not zero."""
    if rows is None:
        return left.mm(right)
    return left.t().index_select(0, rows).t().mm(right.index_select(0, rows))
