"""Logits, and what is computed from them row by row, as tensors that are made only when read.

They hold copies of the head's inputs, the unsharded weight among them. So a read needs no other
rank, and is right at any time, even after the optimizer's step. An operator with a narrow result
runs in tiles. Any other makes the tensor, which from then on has real memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from shardpass import compat
from shardpass.passes.compat import has_values, schema_of
from shardpass.passes.ir.aliasing import aliased_arguments
from shardpass.passes.ir.axes import Application
from shardpass.runtime.compat import version_of

from . import row_operators
from .compat import FakeTensor, forbid_address, take_memory_of, without_dispatch_modes
from .row_gradients import FromHead, Shortcut
from .rows import Detached, Operation, Reduction, Rows, whole
from .state import Numerics

aten = torch.ops.aten
_MEAN, _SUM = 1, 2
# An operator that only reads a view of this share of the rows, or less, does not make the rest.
_FEW = 8
_WATCHERS = (Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__)  # type: ignore[union-attr]
#: The narrow results of the function that is running. Autograd gives them nodes after we return.
_UNHOOKED: ContextVar[list[tuple[Tensor, Shortcut, set[Any]]] | None] = ContextVar(
    "unhooked", default=None
)


@dataclass(eq=False)
class Origin:
    """What all tensors share that come from one head."""

    #: What the memory model counts for them, and how much of that only another plan would need.
    counted: Sequence[Tensor] = ()
    spared: int = 0
    #: The operators that have made one of them, and who is told of the first.
    made_by: list[str] = field(default_factory=list)
    notify: Callable[[str], None] | None = None
    #: Whether a cross entropy leaves out the rows whose label is ignored.
    skips_rows: bool = False


class Memory:
    """The storage that a lazy tensor and its views will have."""

    def __init__(self, make: Callable[[], Tensor], like: Tensor, origin: Origin) -> None:
        self._make: Callable[[], Tensor] | None = make
        self.like, self.origin = like, origin
        self.value: Tensor | None = None

    @cached_property
    def recipe(self) -> Tensor:
        """For an output of a graph: a lazy tensor with the same values, if the graph gives one."""
        assert self._make is not None
        with torch.inference_mode(False), torch.no_grad():
            made, self._make = self._make(), None
        if not isinstance(made, Deferred):
            self.value = made
        return made

    def made(self, by: str) -> Tensor:
        if self.value is None:
            if self.origin.notify and not self.origin.made_by:
                self.origin.notify(by)
            self.origin.made_by.append(by)
            self.origin.spared = 0
            recipe = self.recipe
            self.value = recipe.plain() if isinstance(recipe, Deferred) else recipe
        return self.value


class Deferred(Tensor):
    memory: Memory
    #: Its layout, on the meta device, and a recipe for its rows. A graph's output has none yet.
    _like: Tensor
    _rows: Rows | None
    #: Once it has been read: an ordinary tensor with the same memory and layout.
    _plain: Tensor | None
    #: Autograd's nodes for the lazy tensors that it was computed from.
    _sources: set[Any] | None = None

    @staticmethod
    def of(memory: Memory, like: Tensor, rows: Rows | None, device: torch.device) -> Deferred:
        layout = like.shape, like.stride(), like.storage_offset()
        deferred = compat.make_wrapper_subclass(Deferred, *layout, dtype=like.dtype, device=device)
        forbid_address(deferred)
        deferred.memory, deferred._like, deferred._rows, deferred._plain = memory, like, rows, None
        return deferred

    @staticmethod
    def of_rows(rows: Rows, like: Tensor, origin: Origin, device: torch.device) -> Deferred:
        memory = Memory(partial(whole, rows, like, device), like, origin)
        return Deferred.of(memory, like, rows, device)

    def rows(self) -> Rows | None:
        """`None` once it has memory, to which anyone may have written."""
        if self._plain is None and self._rows is None and self.memory.value is None:
            recipe = self.memory.recipe
            self._rows = recipe.rows() if isinstance(recipe, Deferred) else None
        return self._rows if self._plain is None and self.memory.value is None else None

    @torch.compiler.disable
    def plain(self, by: str = "a use of its memory") -> Tensor:
        if self._plain is None:
            with torch.inference_mode(False), compat.without_subclasses():
                like, value = self._like, self.memory.made(by)
                offset = value.storage_offset() + like.storage_offset()
                self._become(value.as_strided(like.shape, like.stride(), offset).detach())
        assert self._plain is not None
        return self._plain

    def _become(self, plain: Tensor) -> None:
        self._plain = plain
        if not compat.is_fake(plain):
            with compat.without_subclasses():
                take_memory_of(self, plain)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Deferred, Tensor) for kind in types):  # which must have its turn
            args, kwargs = compat.tree_map_only(Deferred, _ordinary, (args, kwargs))
            return func(*args, **kwargs)
        if func in _WATCHERS and args[0]._rows:
            for head in args[0]._rows.heads:
                head.is_watched = True
        unhooked: list[tuple[Tensor, Shortcut, set[Any]]] = []
        outer = _UNHOOKED.set(unhooked)
        try:
            with compat.without_subclasses():
                result = func(*args, **kwargs)
        finally:
            _UNHOOKED.reset(outer)
        for narrow, shortcut, sources in unhooked:
            node: Any = narrow.grad_fn
            if _leads_only_to(node, sources) and version_of(narrow) == 0:
                node.register_prehook(shortcut)
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.without_subclasses():
            if op is aten.detach.default:
                return args[0]._detached()
            # Without autograd, as in inference mode, composite operators arrive whole.
            may_be_composite = torch.is_inference_mode_enabled()
            if may_be_composite and (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
            if op.namespace == "aten" and op.__name__.startswith("new_"):  # which read no values
                empty = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
                return op(empty, *args[1:], **kwargs)
            if compat.graph_task_id() == -1 and (found := _lazily(op, args, kwargs)) is not None:
                return found
            read = partial(Deferred._read_by, op=op)
            plain_args, plain_kwargs = compat.tree_map_only(Deferred, read, (args, kwargs))
            result = op(*plain_args, **plain_kwargs)
            written = aliased_arguments(op, args, kwargs, True)
            written = [each for each in written if isinstance(each, Deferred)]
            for each in written:  # whose shape or memory may be another now
                each._become(each.plain())
            owners = {id(each.plain()): each for each in written}
            return compat.tree_map_only(Tensor, lambda t: owners.get(id(t), t), result)

    def _detached(self) -> Deferred:
        with torch.inference_mode(self.is_inference()):
            rows = self._rows and Detached(self._rows)
            twin = Deferred.of(self.memory, self._like, rows, self.device)
            if self._plain is not None:
                twin._become(self._plain.detach())
        return twin

    def _read_by(self, op: Any) -> Tensor:
        schema = schema_of(op)
        only_reads = op.namespace == "aten" and not (_is_view(op) or schema.is_mutable)
        is_small = 0 < self.numel() * _FEW <= self.memory.like.numel()
        if only_reads and is_small and (rows := self.rows()):
            return whole(rows, self._like, self.device)
        return self.plain(str(op))

    def _is_as_recorded(self) -> bool:
        """Whether its gradient takes the way of its recipe. A custom Function's need not."""
        if not (self._rows and self._rows.heads):
            return False
        if self._sources is None:  # the head's own result
            return getattr(self.grad_fn, "head", None) is self._rows
        is_custom = isinstance(self.grad_fn, BackwardCFunction)
        return not is_custom and _leads_only_to(self.grad_fn, self._sources)

    @property
    def data(self) -> Tensor:
        with compat.without_subclasses():
            return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        self._become((value.plain() if isinstance(value, Deferred) else value).detach())

    # These reach for the memory without an operator.
    def untyped_storage(self) -> torch.UntypedStorage:
        return self.plain().untyped_storage()

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    const_data_ptr = data_ptr

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _ordinary(self).numpy(force=force)

    def as_subclass(self, cls: Any) -> Any:
        return _ordinary(self).as_subclass(cls)

    def __dlpack__(self, **options: Any) -> Any:
        return _ordinary(self).__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_ordinary(self))


def _ordinary(deferred: Deferred) -> Tensor:
    """With the same memory, and the same way for gradients."""
    deferred.plain()
    return deferred.view_as(deferred)


def _leads_only_to(node: Any, sources: set[Any]) -> bool:
    """Another subclass may have unwrapped an operand, and so hidden that it needs a gradient."""
    return node is not None and all(each in sources for each, _ in node.next_functions if each)


def _is_view(op: Any) -> bool:
    return op is aten._unsafe_view.default or any(r.alias_info for r in schema_of(op).returns)


def _lazily(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result, or `None` if it needs its operands whole."""
    if op.namespace != "aten" or schema_of(op).is_mutable:
        return None
    tensors = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    lazy = {id(t): rows for t in tensors if isinstance(t, Deferred) and (rows := t.rows())}
    plain = (Tensor, torch.nn.Parameter, FakeTensor)
    if not lazy or not all(id(t) in lazy or type(t) in plain for t in tensors):
        return None
    source: Any = next(each for each in tensors if id(each) in lazy)
    device = source.device
    if not source.numel() or kwargs.get("device", device) != device or kwargs.get("pin_memory"):
        return None
    return _LazyCall(op, source, tensors, lazy).result(args, kwargs)


class _LazyCall:
    """One call of an operator. `source` is its first lazy operand, and `lazy` has all by `id`."""

    def __init__(
        self, op: Any, source: Deferred, tensors: Sequence[Tensor], lazy: Mapping[int, Rows]
    ) -> None:
        self._op, self._source = op, source
        sources = [each for each in tensors if each.requires_grad and torch.is_grad_enabled()]
        self._nodes = {each.grad_fn for each in sources}
        self._is_recorded = all(isinstance(t, Deferred) and t._is_as_recorded() for t in sources)
        flowing = {id(each) for each in sources if self._is_recorded}
        self._lazy = {key: rows if key in flowing else Detached(rows) for key, rows in lazy.items()}

    def result(self, args: Any, kwargs: Any) -> Any:
        op, source, rows = self._op, self._source, self._lazy[id(self._source)]
        if op is aten.index.Tensor:
            found = args[0] is source and row_operators.looked_up(source, rows, args[1])
            return self._wrap(found[0], _meta(found[1], source.dtype)) if found else None
        divides = op is aten.nll_loss_forward.default and args[3] == _MEAN
        if divides and source.dtype == torch.float16:  # whose sum could overflow
            return None
        args = (*args[:3], _SUM, *args[4:]) if divides else args
        if (likes := _on_meta(op, args, kwargs)) is None:
            return None
        call, is_single = Application(op, args, kwargs, likes), isinstance(likes, Tensor)
        if selections := row_operators.selected(call, rows):
            results = list(map(self._wrap, selections, call.results))
            return results[0] if is_single else results
        first = call.results[0]
        if (recorded := row_operators.row_by_row(call, self._lazy)) is None or not first.numel():
            return None
        operation, are_sums = recorded
        has_rows = first.ndim == source.ndim and not are_sums[0]
        if has_rows and (_is_view(op) or 2 * first.shape[-1] > source.shape[-1]):
            return self._wrap(operation, first) if is_single else None
        narrow = self._in_tiles(call, operation, are_sums, divides)
        return narrow[0] if narrow and is_single else narrow

    def _wrap(self, rows: Rows, like: Tensor) -> Deferred:
        source = self._source
        if _is_view(self._op):
            with torch.inference_mode(source.is_inference()):
                made = Deferred.of(source.memory, like, rows, source.device)
        else:
            made = Deferred.of_rows(rows, like, source.memory.origin, source.device)
        made._sources = self._nodes
        return made

    def _in_tiles(
        self, call: Application, operation: Operation, are_sums: Sequence[bool], divides: bool
    ) -> tuple[Tensor, ...] | None:
        """Narrow results. If the first needs a gradient, it is to get a shortcut as its hook."""
        source, first, unhooked = self._source, call.results[0], _UNHOOKED.get()
        needs_grad = bool(self._nodes) and first.is_floating_point()
        if _is_view(call.op) or (needs_grad and (unhooked is None or not self._is_recorded)):
            return None
        count, is_mean = source.numel() // source.shape[-1], call.name == "mean"
        reduction = Reduction(operation, count, source.device, call.results, are_sums, is_mean)
        is_loss = call.op is aten.nll_loss_forward.default and call.given["self"] is source
        if is_loss and source.ndim == 2 and source.memory.origin.skips_rows:
            labels, ignored = call.given["target"], call.given["ignore_index"]
            if has_values(labels):
                reduction.only = (labels.long() != ignored).nonzero()[:, 0]
        is_scalar = needs_grad and are_sums[0] and first.numel() == 1
        shortcut = Shortcut(reduction, is_scalar)
        result, *others = shortcut.forward()
        result = result.clone()  # at version zero, so that a later write shows
        if divides:
            result, shortcut.divisor = result / others[0], others[0].detach()
        if needs_grad and unhooked is not None:
            unhooked.append((result, shortcut, self._nodes))
        return result, *others


def _meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with without_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    def like(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Deferred):
            return tensor._like
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        try:
            args, kwargs = compat.tree_map_only(Tensor, like, (args, kwargs))
            likes = op(*args, **{k: "meta" if k == "device" else v for k, v in kwargs.items()})
        except Exception:  # real tensors can do it, or raise the error that the user should see
            return None
    return likes if all(isinstance(each, Tensor) for each in compat.tree_leaves(likes)) else None


def head(hidden: Tensor, weight: Tensor, bias: Tensor | None, origin: Origin) -> Tensor:
    """`linear`, made when it is read. Nobody else may write to its operands."""
    like = _meta((*hidden.shape[:-1], len(weight)), weight.dtype)
    wrap = partial(Deferred.of_rows, like=like, origin=origin, device=hidden.device)
    return FromHead.apply(wrap, hidden.reshape(-1, hidden.shape[-1]), weight, bias)


def lazy_matmul(*operands: Tensor) -> Tensor:
    """In place of `mm` or `addmm`, in the graph that `defer` is given."""
    *bias, left, right = operands
    return head(left, right.t(), bias[0] if bias else None, Origin())


def defer(
    make: Callable[..., Tensor],
    inputs: tuple[Any, ...],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """An output of a graph that has computed its loss itself."""
    with without_dispatch_modes():
        like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    copies, numerics = compat.tree_map_only(Tensor, Tensor.clone, inputs), Numerics.current()

    def run() -> Tensor:
        with compat.without_autocast(), numerics.restored():
            return make(*copies)

    # At its full size, which another plan may need.
    origin = Origin([like], like.nbytes - sum(t.nbytes for t in copies if isinstance(t, Tensor)))
    return Deferred.of(Memory(run, like, origin), like, None, device)
