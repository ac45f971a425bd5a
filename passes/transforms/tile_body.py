"""The graph for one tile: each operator, rewritten for a matrix of some of the rows.

An operator that has no rule here is not row-wise. So a missing rule costs memory, never a number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size
from shardpass.passes.ir.aliasing import is_random, memory_roots, named_arguments, written_by
from shardpass.passes.ir.sizes import is_contiguous
from shardpass.passes.ir.tiles import Rows, sum_dtype

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
# The order of the elements stays, so a matrix of rows stays the same matrix.
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias"}
_ELEMENTWISE = {"_to_copy", "clone", "masked_fill_", "zeros_like", "ones_like", "empty_like"}
_ALONG_A_ROW = {
    *("_log_softmax", "_softmax", "_log_softmax_backward_data", "_softmax_backward_data"),
    *("logsumexp", "sum", "mean", "amax", "amin", "argmax", "gather", "scatter_add"),
}
_WHOLE = (0, 2**63 - 1)


class NotRowWise(Exception):
    """These nodes cannot run in tiles. The graph still computes what it did."""


def name_of(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    return packet.__name__ if packet and node.target.namespace == "aten" else ""  # type: ignore[union-attr]


def example(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


class Body:
    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.graph = fx.Graph()
        self._tile = self.graph.placeholder("tile")
        #: The placeholder for each value from outside, and for how that is cut up, if it is.
        self.inputs: dict[tuple[fx.Node, Rows | None], fx.Node] = {}
        #: The length of a sequence and the part of it that stays, if rows are shifted.
        self.length: Any = 1
        self.kept = slice(None)
        product = next(node for node in nodes if node.target in PRODUCTS)
        self._counts = {False: example(product).shape[0]}
        self._values: dict[fx.Node, tuple[fx.Node, Rows]] = {}
        #: For a sum over rows: the call of the tile that adds this tile's part, but for its index.
        self._sums: dict[fx.Node, fx.Node] = {}
        self._has_writes = any(map(written_by, nodes))
        for node in nodes:
            if not self._sums.keys().isdisjoint(node.all_input_nodes) or is_random(node):
                raise NotRowWise(f"{node} needs all rows")
            self._add(node)
            node.meta["has_rows"] = node in self._values

    def hand_back(self, index: int, node: fx.Node) -> list[Any] | None:
        """Make a node's value a result. Returns its shape, if the result has another."""
        value = example(node)
        if node in self._sums:
            self._sums.pop(node).update_arg(1, index)
            return list(value.shape) if value.ndim and node.target not in PRODUCTS else None
        matrix, rows = self._values[node]
        if rows.is_transposed or not is_contiguous(value):
            raise NotRowWise(f"{node} is laid out by columns")
        self._call("put", index, matrix, rows.is_shifted)
        is_matrix = value.ndim == 2 and is_same_size(value.shape[1], rows.width)
        return None if is_matrix else list(value.shape)

    def _add(self, node: fx.Node) -> None:
        name = name_of(node)
        given = named_arguments(node.target, node.args, node.kwargs) if name else {}
        if node.target in PRODUCTS:
            self._product(node)
        elif name == "t" and example(node).ndim == 2:
            matrix, rows = self._inside(node.args[0])
            self._values[node] = matrix, rows._replace(is_transposed=not rows.is_transposed)
        elif name in _RESHAPES:
            self._reshape(node)
        elif name in ("slice", "slice_backward"):
            self._slice(node, given)
        elif name in ("nll_loss", "nll_loss_backward"):
            self._likelihood(node, given)
        elif name in ("sum", "mean") and not _is_last(given.get("dim"), example(node.args[0])):
            self._sum_over_rows(node, given)
        elif name in _ALONG_A_ROW:
            self._along_rows(node, given)
        elif name in ("expand", "new_zeros"):
            rows = self._rows_of(node)
            source = self._operand(node.args[0], node, rows)
            shape = self._call("shape", rows.width, rows.is_shifted)
            self._define(node, rows, node.target, source, shape, **node.kwargs)
        elif name in _ELEMENTWISE or (name and torch.Tag.pointwise in node.target.tags):  # type: ignore[union-attr]
            rows = self._rows_of(node)
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda n: self._operand(n, node, rows)
            )
            self._define(node, rows, node.target, *args, **kwargs)
        else:
            raise NotRowWise(f"{node} has no rule")

    def _product(self, node: fx.Node) -> None:
        *bias, left, right = cast(tuple[fx.Node, ...], node.args)
        rows = self._values[left][1] if left in self._values else None
        if (rows and rows.is_transposed) or right in self._values:
            other = rows or self._inside(right)[1]
            if bias:
                raise NotRowWise(f"{node} adds to a sum over rows")
            across = Rows(_width(example(left).shape[0]), other.is_shifted, is_transposed=True)
            along = Rows(_width(example(right).shape[1]), other.is_shifted)
            first = self.graph.call_function(aten.t.default, (self._matrix(left, across),))
            self._sums[node] = self._call("add_product", None, first, self._matrix(right, along))
            return
        rows = self._rows_of(node)
        matrix = self._matrix(left, rows._replace(width=_width(example(left).shape[1])))
        added = [self._operand(each, node, rows) for each in bias]
        self._define(node, rows, node.target, *added, matrix, self._input(right), **node.kwargs)

    def _reshape(self, node: fx.Node) -> None:
        matrix, rows = self._inside(node.args[0])
        if rows != self._rows_of(node) or example(node).dtype != example(node.args[0]).dtype:
            raise NotRowWise(f"{node} mixes rows")
        self._values[node] = matrix, rows

    def _slice(self, node: fx.Node, given: dict[str, Any]) -> None:
        source, is_forward = node.args[0], name_of(node) == "slice"
        (matrix, rows), whole = self._inside(source), example(source if is_forward else node)
        start, end, dim = given["start"] or 0, given["end"], given["dim"] % whole.ndim
        end = _WHOLE[1] if end is None else end
        if (
            given["step"] != 1
            or rows.is_transposed
            or not all(type(n) is int for n in (start, end))
        ):
            raise NotRowWise(f"{node} is no plain slice")
        if (start, end) == _WHOLE:
            self._values[node] = matrix, rows
        elif dim == whole.ndim - 1:
            self._require_last_is_width(source, rows)
            rows = rows._replace(width=_width(example(node).shape[-1]))
            shape = [] if is_forward else [self._call("shape", rows.width, rows.is_shifted)]
            self._define(node, rows, node.target, matrix, *shape, 1, start, end, 1)
        else:
            self._require_last_is_width(source, rows)
            shift = slice(start, end), whole.shape[dim]
            count = math.prod(example(node if is_forward else source).shape[:-1])
            is_first = True not in self._counts
            is_same = is_first or (shift[0] == self.kept and is_same_size(shift[1], self.length))
            # A tile's shifted rows are a copy, so a write would not reach the others.
            is_shared = self._has_writes and is_forward and _is_written_through(node)
            if dim != whole.ndim - 2 or rows.is_shifted == is_forward or not is_same or is_shared:
                raise NotRowWise(f"{node} is not the one shift of all sequences")
            (self.kept, self.length), self._counts[True] = shift, count
            moved = self._call("shift" if is_forward else "unshift", matrix)
            self._values[node] = moved, rows._replace(is_shifted=is_forward)

    def _likelihood(self, node: fx.Node, given: dict[str, Any]) -> None:
        matrix, rows = self._inside(given["self"])
        self._require_last_is_width(given["self"], rows)

        def vector(source: fx.Node) -> fx.Node:
            column = self._matrix(source, rows._replace(width=1))
            return self.graph.call_function(aten.select.int, (column, 1, 0))

        is_each = given["reduction"] == 0
        args = {
            k: self._input(v) for k, v in given.items() if k in ("weight", "total_weight") and v
        }
        args |= {"self": matrix, "target": vector(given["target"])}
        if gradient := given.get("grad_output"):
            args["grad_output"] = vector(gradient) if is_each else self._input(gradient)
        result = self.graph.create_node(node.op, node.target, tuple((given | args).values()))
        if gradient:
            self._values[node] = result, rows
        elif is_each:
            self._define(node, rows._replace(width=1), aten.unsqueeze.default, result, 1)
        else:
            self._sums[node] = self._call("add", None, result, False, rows.is_shifted)

    def _sum_over_rows(self, node: fx.Node, given: dict[str, Any]) -> None:
        (matrix, rows), ndim = self._inside(node.args[0]), example(node.args[0]).ndim
        dims = sorted(dim % ndim for dim in given.get("dim") or range(ndim))
        if len(dims) < ndim:
            self._require_last_is_width(node.args[0], rows)
        if rows.is_transposed or dims != list(range(max(len(dims), ndim - 1))):
            raise NotRowWise(f"{node} sums over some of the rows")
        # A tile's sum may overflow in float16 where the mean of all rows does not.
        dtype = given["dtype"] or sum_dtype(example(node).dtype)
        total = self.graph.call_function(aten.sum.dim_IntList, (matrix, [0]), {"dtype": dtype})
        if len(dims) == ndim:
            total = self.graph.call_function(node.target.overloadpacket.default, (total,))  # type: ignore[union-attr]
        self._sums[node] = self._call("add", None, total, name_of(node) == "mean", rows.is_shifted)

    def _along_rows(self, node: fx.Node, given: dict[str, Any]) -> None:
        source, rows = example(node.args[0]), self._rows_of(node)
        if not _is_last(given.get("dim"), source):
            raise NotRowWise(f"{node} does not work along a row")
        for key, value in given.items():
            if isinstance(value, fx.Node):
                own = rows._replace(width=_width(example(value).shape[-1]))
                self._require_last_is_width(value, own)
                given[key] = self._matrix(value, own)
        given["dim"] = 1 if isinstance(given["dim"], int) else [1]
        given |= {"keepdim": True} if "keepdim" in given else {}
        first, *rest = given.items()
        self._define(node, rows, node.target, first[1], **dict(rest))

    def _operand(self, source: Any, node: fx.Node, rows: Rows) -> fx.Node:
        """Of an elementwise operator: a number, a vector for all rows, or rows of its own."""
        value, result = example(source), example(node)
        if source not in self._values:
            if not isinstance(value, Tensor) or not value.ndim:
                return self._input(source)
            is_vector = all(is_same_size(size, 1) for size in value.shape[:-1])
            if is_vector and (
                is_same_size(value.shape[-1], 1) or self._has_rows(result.shape[:-1], rows)
            ):
                return self.graph.call_function(
                    aten.reshape.default, (self._input(source), [1, -1])
                )
        own = self._rows_with(value, rows.is_shifted)
        leading = zip(value.shape[:-1], result.shape, strict=False)
        if own is None or value.ndim != result.ndim or not all(is_same_size(*p) for p in leading):
            raise NotRowWise(f"{source} is broadcast across rows")
        return self._matrix(source, own)

    def _rows_of(self, node: fx.Node) -> Rows:
        inside = [self._values[s][1].is_shifted for s in node.all_input_nodes if s in self._values]
        for is_shifted in inside[:1] or self._counts:
            if rows := self._rows_with(example(node), is_shifted):
                return rows
        raise NotRowWise(f"{node} has other rows")

    def _rows_with(self, value: Any, is_shifted: bool) -> Rows | None:
        if not isinstance(value, Tensor) or not value.ndim:
            return None
        if self._has_rows(value.shape[:-1], Rows(0, is_shifted)):
            return Rows(_width(value.shape[-1]), is_shifted)
        return Rows(1, is_shifted) if self._has_rows(value.shape, Rows(0, is_shifted)) else None

    def _has_rows(self, sizes: Sequence[Any], rows: Rows) -> bool:
        return is_same_size(math.prod(sizes), self._counts[rows.is_shifted])

    def _require_last_is_width(self, node: Any, rows: Rows) -> None:
        if rows.is_transposed or not self._has_rows(example(node).shape[:-1], rows):
            raise NotRowWise(f"the last dimension of {node} counts rows")

    def _inside(self, node: Any) -> tuple[fx.Node, Rows]:
        if node not in self._values:
            raise NotRowWise(f"{node} is made outside")
        return self._values[node]

    def _matrix(self, node: Any, rows: Rows) -> fx.Node:
        if node not in self._values:
            return self._call("take", self._input(node, rows), rows.is_shifted)
        if self._values[node][1] != rows:
            raise NotRowWise(f"{node} lies otherwise")
        return self._values[node][0]

    def _input(self, node: Any, rows: Rows | None = None) -> fx.Node:
        if node in self._values:
            raise NotRowWise(f"{node} is needed whole")
        if (node, rows) not in self.inputs:
            with self.graph.inserting_after(next(reversed(self.inputs.values()), self._tile)):
                self.inputs[node, rows] = self.graph.placeholder(f"input_{len(self.inputs)}")
        return self.inputs[node, rows]

    def _define(self, node: fx.Node, rows: Rows, target: Any, /, *args: Any, **kwargs: Any) -> None:
        self._values[node] = self.graph.call_function(target, args, kwargs), rows

    def _call(self, method: str, *args: Any) -> fx.Node:
        return self.graph.call_method(method, (self._tile, *args))


def _width(size: Any) -> int:
    if not isinstance(size, int) or not size:
        raise NotRowWise("the width of a row varies")
    return size


def _is_last(dim: Any, value: Tensor) -> bool:
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    return value.ndim > 1 and dims in ([-1], [value.ndim - 1])


def _is_written_through(view: fx.Node) -> bool:
    """Whether anything writes to the memory of a view after it was taken."""
    roots, node = memory_roots(view.graph), view
    while (node := node.next).op != "root":
        if any(roots[written] is roots[view] for written in written_by(node)):
            return True
    return False
