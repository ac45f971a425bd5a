"""Which axes an operator treats index by index, and where each of them lies in its results.

A rule labels the dimensions of operands and results, as `einsum` does. A dimension without a label
is mixed, and so are all those of an operator without a rule. A missing rule thus never costs a
number, only memory or time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardpass.passes.compat import is_same_size, schema_of, tree_leaves

from .aliasing import draws_numbers, named_arguments
from .sizes import example

Labels = Sequence[Hashable]
#: The labels of operands by the argument's name, and those of results. What is left out has none.
Signature = tuple[dict[str, Labels], Sequence[Labels]]

#: These keep the order of the elements, and so may also merge an axis with others or split it.
RESHAPES = frozenset({"view", "_unsafe_view", "unsqueeze", "squeeze"})
#: The argument in which an operator is given the shape of its result.
SHAPE_ARGUMENTS = {
    **dict.fromkeys(("view", "_unsafe_view", "expand", "new_zeros", "new_ones"), "size"),
    **dict.fromkeys(("slice_backward", "select_backward"), "input_sizes"),
}


class Axis(NamedTuple):
    """On pieces of its operands, cut along these dimensions, an operator makes pieces of results.

    An operand with `None` is needed whole. A result with `None` is the sum of what the pieces
    give or, for `mean`, their weighted average.
    """

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]


class Application:
    """An ATen operator with its arguments, which are tensors or nodes, and its result."""

    def __init__(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        schema = schema_of(op)
        self.op, self.name = op, schema.name.removeprefix("aten::") if schema else ""
        self.given = named_arguments(op, args, kwargs) if schema else {}
        #: The arguments that are tensors or stand for one, each after its name.
        self.operands = [
            (name, leaf)
            for name, value in self.given.items()
            for leaf in tree_leaves(value)
            if isinstance(example(leaf), Tensor)
        ]
        self.results = list(result) if isinstance(result, (tuple, list)) else [result]

    @staticmethod
    def of(node: fx.Node) -> Application:
        return Application(node.target, node.args, node.kwargs, example(node))

    def arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As `args` and `kwargs`, for another call of the operator."""
        keywords = {each.name for each in schema_of(self.op).arguments if each.kwarg_only}
        args = tuple(value for name, value in given.items() if name not in keywords)
        return args, {name: given[name] for name in given if name in keywords}

    def shape(self, name: str) -> Sequence[Any]:
        return example(tree_leaves(self.given[name])[0]).shape

    def axes(self) -> list[Axis]:
        rule = _RULES.get(self.name)
        if rule is None and torch.Tag.pointwise in getattr(self.op, "tags", ()):
            rule = _broadcasting
        if rule is None or draws_numbers(self.op, (), self.given):
            return []
        tensors = [each for each in self.results if each is not None]  # an unwanted gradient
        if not (tensors and all(isinstance(each, Tensor) for each in tensors)):
            return []
        of_operands, of_results = rule(self)
        of_results = [*of_results, *[()] * (len(self.results) - len(of_results))]
        labels = [*(of_operands.get(name, ()) for name, _ in self.operands), *of_results]
        tensors = [*(example(each) for _, each in self.operands), *self.results]
        found, count = [], len(self.operands)
        for label in dict.fromkeys(each for row in labels for each in row if each is not None):
            dims = tuple(row.index(label) if label in row else None for row in labels)
            sizes = [t.shape[dim] for t, dim in zip(tensors, dims, strict=True) if dim is not None]
            if all(is_same_size(size, sizes[0]) for size in sizes):
                found.append(Axis(dims[:count], dims[count:]))
        return found


def _dims(call: Application, ndim: int, name: str = "dim") -> set[int]:
    """No dimension stands for all, as in `sum()`."""
    given = call.given.get(name)
    dims = [given] if isinstance(given, int) else given or range(ndim)
    return {dim % max(ndim, 1) for dim in dims}


def _all_but(ndim: int, mixed: set[int]) -> list[int | None]:
    return [None if dim in mixed else dim for dim in range(ndim)]


def _broadcast_to(labels: Labels, shape: Sequence[Any], own: Sequence[Any]) -> Labels:
    skipped = len(shape) - len(own)
    pairs = zip(own, shape[skipped:], labels[skipped:], strict=True)
    return [label if is_same_size(size, whole) else None for size, whole, label in pairs]


def _broadcasting(call: Application) -> Signature:
    shape = call.results[0].shape
    if any(example(each).ndim > len(shape) for _, each in call.operands):
        return {}, []
    labels = range(len(shape))
    operands = {name: _broadcast_to(labels, shape, call.shape(name)) for name, _ in call.operands}
    return operands, [labels] * len(call.results)


def _alike(call: Application, mixed: set[int]) -> Signature:
    """For operands and results that all have the same dimensions, of which `mixed` are mixed."""
    ndim = call.results[0].ndim
    if any(example(each).ndim != ndim for _, each in call.operands):
        return {}, []
    labels = _all_but(ndim, mixed)
    return {name: labels for name, _ in call.operands}, [labels] * len(call.results)


def _along(call: Application) -> Signature:
    return _alike(call, _dims(call, call.results[0].ndim))


def _slice(call: Application) -> Signature:
    """One that leaves the size as it is takes everything."""
    return _alike(call, set())


def _pad(call: Application) -> Signature:
    ndim, widths = call.results[0].ndim, map(example, call.given["pad"])
    return _alike(
        call, {ndim - 1 - at // 2 for at, n in enumerate(widths) if not is_same_size(n, 0)}
    )


def _reduce(call: Application, is_sum: bool = False) -> Signature:
    ndim = len(call.shape("self"))
    reduced = _dims(call, ndim)
    labels = _all_but(ndim, reduced)
    kept = labels if call.results[0].ndim == ndim else [d for d in labels if d is not None]
    return {"self": range(ndim) if is_sum else labels}, [kept] * len(call.results)


def _extreme(call: Application) -> Signature:
    return _broadcasting(call) if "other" in call.given else _reduce(call)


def _take_out(call: Application) -> Signature:
    ndim = len(call.shape("self"))
    labels = _all_but(ndim, _dims(call, ndim))
    return {"self": labels}, [[dim for dim in labels if dim is not None]] * len(call.results)


def _put_in(call: Application) -> Signature:
    ndim = call.results[0].ndim
    labels = _all_but(ndim, _dims(call, ndim))
    return {call.operands[0][0]: [dim for dim in labels if dim is not None]}, [labels]


def _permute(call: Application) -> Signature:
    ndim = call.results[0].ndim
    order = [dim % ndim for dim in call.given.get("dims", range(ndim))]
    if ndim > 1 and call.name != "permute":
        first, second = call.given.get("dim0", 0), call.given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return {"self": range(ndim)}, [order]


def _reshape(call: Application) -> Signature:
    source, result = example(call.given["self"]), call.results[0]
    if source.dtype != result.dtype:
        return {}, []
    # It would drop the axis of a piece that has only one index.
    squeezed = _dims(call, source.ndim) if call.name == "squeeze" else ()

    def place(shape: Sequence[Any], dim: int) -> tuple[Any, Any]:
        return shape[dim], math.prod(shape[dim + 1 :])

    def origin(dim: int) -> int | None:
        ours = place(result.shape, dim)
        if is_same_size(ours[0], 1) or is_same_size(result.numel(), 0):
            return None
        dims = (each for each in range(source.ndim) if each not in squeezed)
        return next((d for d in dims if all(map(is_same_size, ours, place(source.shape, d)))), None)

    labels = list(map(origin, range(result.ndim)))
    return {"self": [dim if dim in labels else None for dim in range(source.ndim)]}, [labels]


def _fill(call: Application) -> Signature:
    """Its operand gives only the dtype, and so may come in pieces too."""
    shape, own = call.results[0].shape, call.shape("self")
    labels = range(len(shape))
    return {"self": _broadcast_to(labels, shape, own) if len(own) == len(shape) else ()}, [labels]


def _matmul(call: Application) -> Signature:
    batch = "b" * (call.results[0].ndim - 2)
    *bias, (left, _), (right, _) = call.operands
    inner = None if bias else "k"  # each piece would add the bias
    operands: dict[str, Labels] = {left: [*batch, "m", inner], right: [*batch, inner, "n"]}
    result = [*batch, "m", "n"]
    for name, value in bias:
        operands[name] = _broadcast_to(result, call.results[0].shape, example(value).shape)
    return operands, [result]


def _likelihood(call: Application) -> Signature:
    """The mean's divisor depends on the labels, so pieces cannot be averaged by their sizes."""
    is_each, is_mean = (call.given["reduction"] == number for number in (0, 1))
    is_backward = "grad_output" in call.given
    if len(call.shape("self")) != 2 or (is_mean and not is_backward):
        return {}, []
    each = ["n"] if is_each else []
    operands: dict[str, Labels] = {"self": ["n", None], "target": ["n"], "grad_output": each}
    return operands, [["n", None] if is_backward else each]


def _normalize(call: Application) -> Signature:
    ndim = len(call.shape("input"))
    labels = _all_but(ndim, set(range(ndim - len(call.given["normalized_shape"]), ndim)))
    operands: dict[str, Labels] = dict.fromkeys(("input", "grad_out", "mean", "rstd"), labels)
    if "grad_out" in call.given:  # the gradients of weight and bias are sums
        return operands, [() if call.results[0] is None else labels]
    return operands, [labels] * len(call.results)


def _look_up(call: Application) -> Signature:
    """Rows of a table, by one tensor of their numbers."""
    indices = tree_leaves(call.given["indices"])
    if len(indices) != 1 or example(indices[0]).dtype not in (torch.int32, torch.int64):
        return {}, []
    labels = range(example(indices[0]).ndim)
    return {"indices": labels}, [labels]


def _sum_by_index(call: Application) -> Signature:
    labels = () if call.given["scale_grad_by_freq"] else range(len(call.shape("indices")))
    return {"grad_output": labels, "indices": labels}, []


def _attend(call: Application) -> Signature:
    """By queries. The gradients of keys and values are sums over them."""
    if call.given.get("is_causal"):  # a piece would take its first query for the first of all
        return {}, []
    shape = call.shape("query")
    labels = [*[None] * (len(shape) - 2), "q", None]
    operands: dict[str, Labels] = {"query": labels, "grad_out": labels}
    if call.given["attn_mask"] is not None:
        operands["attn_mask"] = _broadcast_to(labels, shape, call.shape("attn_mask"))
    return operands, [labels] if call.results[0].ndim == len(shape) else [labels[-1:]]


def _for(rule: Callable[[Application], Signature], names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


#: Beside the operators that PyTorch tags as pointwise.
_RULES: dict[str, Callable[[Application], Signature]] = {
    **_for(_broadcasting, "_to_copy alias clone detach expand masked_fill masked_fill_"),
    **_for(_broadcasting, "zeros_like ones_like empty_like gelu silu softplus"),
    **_for(_along, "_softmax _safe_softmax _log_softmax glu cumsum topk"),
    **_for(_along, "_softmax_backward_data _log_softmax_backward_data"),
    **_for(_along, "gather scatter_add cat split split_with_sizes"),
    **_for(_slice, "slice slice_backward"),
    **_for(_pad, "constant_pad_nd"),
    **_for(partial(_reduce, is_sum=True), "sum mean"),
    **_for(_reduce, "logsumexp amax amin argmax argmin any all var std linalg_vector_norm"),
    **_for(_extreme, "max min"),
    **_for(_take_out, "select unbind"),
    **_for(_put_in, "stack select_backward"),
    **_for(_permute, "t transpose permute"),
    **dict.fromkeys(RESHAPES, _reshape),
    **_for(_fill, "new_zeros new_ones"),
    **_for(_matmul, "mm addmm bmm baddbmm"),
    **_for(_likelihood, "nll_loss nll_loss_forward nll_loss_backward"),
    **_for(_normalize, "native_layer_norm _fused_rms_norm"),
    **_for(_normalize, "native_layer_norm_backward _fused_rms_norm_backward"),
    **_for(_look_up, "index embedding"),
    **_for(_sum_by_index, "embedding_dense_backward"),
    **_for(_attend, "scaled_dot_product_attention shardpass::attention_backward"),
}
