"""The class of parameters between calls, and of every DTensor that is computed from them.

DTensor loses writes to rows, takes plain scalars to be the same on all ranks, and answers `.item()`
with one rank's term. So a function runs in one of three ways: an elementwise write on each rank's
rows, what DTensor gets right by DTensor, and the rest on whole tensors.

This needs `__torch_function__`: it sits above autograd, and torch 2.11 never calls a DTensor
subclass's `__torch_dispatch__`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardpass import compat
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.compat import local_of, version_of, without_subclasses
from shardpass.sharding.boxes import local_box, local_part
from shardpass.sharding.tensor_parallel import own_part

from . import whole_values as values
from .compat import (
    allow_foreach,
    has_no_rule,
    never_compile,
    same_layout,
    view_base,
    with_python_dispatch,
)
from .dynamo import keep_class_of_data
from .functions import Traits, call_with, tensors_in, traits_of
from .owners import OWING, Pickling, Touches, Tracing, session_on
from .whole_values import is_partial, is_replicated, rows_of, whole_of

Kwargs = dict[str, Any]
_stock_grad: Any = Tensor.grad
#: These take only a shape, dtype or device from their other operand.
_LIKE_OTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_PICKS = ("__getitem__", "select", "narrow")


def _augmented(name: str) -> Callable[[Tensor, Any], Tensor]:
    """`penalty += loss` differs by rank, so it cannot stay in a tensor that all ranks share."""

    def method(tensor: Tensor, other: Any) -> Tensor:
        is_new = not tensor.ndim and torch.is_grad_enabled() and tensor.grad_fn is not None
        return getattr(tensor, name if is_new else f"{name}_")(other)

    return method


@torch.compiler.disable
def _complete_gradient(tensor: Tensor) -> None:
    for owner in list(OWING):
        owner.complete_gradient(tensor)


def _get_grad(tensor: Tensor) -> Tensor | None:
    if OWING:
        _complete_gradient(tensor)
    with without_subclasses():
        return mark(_stock_grad.__get__(tensor))


def _assign_grad(tensor: Tensor, value: Tensor | None) -> None:
    if value is None and not OWING:
        with without_subclasses():
            _stock_grad.__set__(tensor, None)
    else:
        _stock_grad.__set__(tensor, value)


class ShardTensor(DTensor):
    __slots__ = ()
    # Optimizers read these for each parameter, and `__torch_function__` takes microseconds.
    grad = property(_get_grad, _assign_grad, _stock_grad.__delete__)
    is_sparse = False
    __iadd__, __isub__, __imul__, __itruediv__ = map(_augmented, ("add", "sub", "mul", "div"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})

    def to_local(self, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            Touches.count += 1
        return DTensor.to_local(self, **kwargs)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return mark(DTensor.redistribute(self, *args, **kwargs))

    # Autograd works below `__torch_function__`, so compiled code must expect stock gradients.
    def __coerce_tangent_metadata__(self) -> DTensor:
        return DTensor.__coerce_tangent_metadata__(_unmarked(self))

    def __coerce_same_metadata_as_tangent__(self, spec: Any, expected_type: Any = None) -> Any:
        return DTensor.__coerce_same_metadata_as_tangent__(_unmarked(self), spec)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> DTensor:
        Tracing.has_seen_a_shard = True
        return mark(DTensor.__tensor_unflatten__(*args))


class _GatheredView(ShardTensor):
    """A view that needs other ranks' rows. It is only a copy, so each use takes it anew."""

    __slots__ = ()

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return ShardTensor.redistribute(mark(self.clone()), *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class _RankScalar(Tensor):
    """This rank's own number, such as a loss with a penalty, with a DTensor's ways to read it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _as_base_class(cls, Tensor, func, args, kwargs or {})
        return result if traits_of(func).is_metadata else _rank_scalar(result, args)

    def full_tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    to_local = full_tensor

    def redistribute(self, *args: Any, **kwargs: Any) -> Tensor:
        return self


allow_foreach(ShardTensor)
keep_class_of_data(ShardTensor)
never_compile(ShardTensor.__torch_function__)
never_compile(_RankScalar.__torch_function__)
_origins = WeakIdKeyDictionary()  # a gathered view -> its base, and how to take it from the whole


def mark(tensor: Any) -> Any:
    """In place, which keeps the tensor's identity and its place in autograd."""
    if type(tensor) is DTensor:
        tensor.__class__ = ShardTensor
    return tensor


def _unmarked(tensor: DTensor) -> Any:
    with without_subclasses():
        return tensor.detach()


def _marked(result: Any, operands: Any) -> Any:
    given = set(map(id, operands))
    for tensor in tensors_in(result):
        if id(tensor) not in given:
            mark(tensor)
    return result


def _rank_scalar(result: Any, args: Any) -> Any:
    if type(result) is Tensor and not result.ndim and not any(result is arg for arg in args):
        result.__class__ = _RankScalar
    return result


def _as_base_class(kind: type, base: type, func: Any, args: Any, kwargs: Kwargs) -> Any:
    """For functions that record the class, or run code that must still see other subclasses."""
    ours = [(t, type(t)) for t in tensors_in(*args, *kwargs.values()) if isinstance(t, kind)]
    for tensor, _ in ours:
        tensor.__class__ = base
    try:
        return func(*args, **kwargs)
    finally:
        for tensor, own in ours:
            tensor.__class__ = own


def _dispatch(func: Any, args: Any, kwargs: Kwargs) -> Any:
    traits = traits_of(func)
    if traits.name in _UNMARKED:
        if traits.name == "__reduce_ex__" and Pickling.refusal and not is_replicated(args[0]):
            raise ShardpassError(Pickling.refusal)
        result = _as_base_class(ShardTensor, DTensor, func, args, kwargs)
        if traits.name != "grad":
            return _marked(result, ())
        pairs = zip(args[1], result, strict=True)
        return tuple(mark(grad) if isinstance(of, ShardTensor) else grad for of, grad in pairs)
    with without_subclasses():
        if traits.name in _SPECIAL:
            return _SPECIAL[traits.name](func, *args, **kwargs)
        if traits.is_metadata:
            return func(*args, **kwargs)
        Touches.count += 1
        if args and not torch.is_grad_enabled():  # short cuts for optimizers and clipping
            first, is_step = args[0], traits.is_in_place and traits.is_elementwise
            if is_step and _write_rows(func, args, kwargs, first):
                return first
            if traits.name == "to" and type(first) is ShardTensor:
                return mark(func(*args, **kwargs))
            if traits.name == "_foreach_sqrt" and not any(map(_needs_whole, first)):
                return tuple(map(_like, func(list(map(own_part, first))), first))
        with with_python_dispatch() if traits.gives_numbers else nullcontext():
            return _run(func, traits, args, kwargs)


def _run(func: Any, traits: Traits, args: Any, kwargs: Kwargs) -> Any:
    operands = tensors_in(*args, *kwargs.values())
    if traits.name in _LIKE_OTHER:
        operands = operands[:1]
    shared = [tensor for tensor in operands if isinstance(tensor, DTensor)]
    if not shared or shared[0].is_meta:
        return _marked(func(*args, **kwargs), operands)
    written = kwargs.get("out")
    if traits.is_in_place or kwargs.get("inplace"):
        written = args[0] if args else operands[0]
    targets = [tensor for tensor in tensors_in(written) if isinstance(tensor, DTensor)]
    is_recorded = _is_recorded(operands)
    if is_recorded and getattr(func, "__module__", None) == torch.nn.init.__name__:
        return torch.no_grad()(_run)(func, traits, args, kwargs)  # as they do themselves
    if traits.is_elementwise and not is_recorded and _write_rows(func, args, kwargs, written):
        return written
    plain = [tensor for tensor in operands if not isinstance(tensor, DTensor)]
    is_own = bool(plain)
    if not any(tensor.ndim for tensor in shared):
        # A factor may differ by rank too. The zero that `sum` starts from need not cost a gather.
        numbers = [n for n in args if isinstance(n, (int, float)) and (n or traits.name != "add")]
        is_own |= is_recorded and traits.is_elementwise and bool(numbers)
    elif is_own and not is_recorded:
        # Learning rates and the like must not make a whole tensor of every shard.
        is_own = any(tensor.numel() != 1 for tensor in plain)
    if targets and is_recorded:
        is_local = traits.is_elementwise and not any(map(_needs_whole, targets))
        if not is_local or any(t.requires_grad or t.numel() != 1 for t in plain):
            raise ShardpassError(
                f"{traits.name} cannot write to a sharded tensor while autograd records. Use the "
                "form that returns a new tensor, or torch.no_grad(), or shardpass.unshard(param)."
            )
        result = func(*args, **kwargs)
    elif is_own or written is not None or _is_beyond_dtensor(traits, shared, args, kwargs):
        result = _on_wholes(func, traits, args, kwargs, shared, targets, is_own)
    else:
        try:
            result = _marked(func(*args, **kwargs), operands)
        except (RuntimeError, NotImplementedError) as error:
            if not has_no_rule(error):
                raise
            result = _on_wholes(func, traits, args, kwargs, shared, targets, is_own)
        for index, view in enumerate(() if traits.is_elementwise else tensors_in(result)):
            if type(view) is ShardTensor and _loses_writes(view, shared[0]):
                _remember(view, shared[0], func, args, kwargs, index)
    for param in shared if is_recorded and _is_recorded(tensors_in(result)) else ():
        if param.is_leaf and param.requires_grad and not compat.is_tracing():
            values.watch_gradient(param)
    return result


def _loses_writes(result: DTensor, source: DTensor) -> bool:
    """DTensor gathers to take some of the rows, and a write to a partial sum replaces its terms."""
    if compat.share_memory(local_of(result), local_of(source)):
        return result is not source and is_partial(source)
    return view_base(result) is view_base(source)


def _is_recorded(operands: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)


def _needs_whole(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and (type(tensor) is _GatheredView or is_partial(tensor))


def _like(part: Tensor, like: Tensor) -> Tensor:
    return (
        mark(compat.dtensor_with(part, compat.spec_of(like))) if isinstance(like, DTensor) else part
    )


def _is_beyond_dtensor(traits: Traits, shared: list[DTensor], args: Any, kwargs: Kwargs) -> bool:
    if traits.gives_numbers or traits.is_random or _GatheredView in map(type, shared):
        return True
    if traits.needs_all_rows or (traits.name == "__getitem__" and _has_list(args[1])):
        return True
    if any(map(values.is_partial_norm, shared)) and not traits.keeps_values:
        return True
    # Many of DTensor's gradients are wrong on uneven shards, so only the simplest are trusted.
    orders = (*args[1:2], kwargs.get("p"), kwargs.get("ord")) if "norm" in traits.name else ()
    is_simple = traits.is_simple and all(order in (None, 1, 2, "fro") for order in orders)
    if _is_recorded(shared) and not all(map(is_replicated, shared)) and not is_simple:
        return True
    # A norm of partial norms is then the same on all ranks, so that one alone may log it.
    return traits.is_reduction and any(is_partial(t) or values.has_empty_shards(t) for t in shared)


def _has_list(index: Any) -> bool:
    return isinstance(index, list) or (isinstance(index, tuple) and any(map(_has_list, index)))


def _write_rows(func: Any, args: Any, kwargs: Kwargs, written: Any) -> bool:
    """Run an elementwise write on this rank's rows, if it needs no others."""
    is_foreach = isinstance(written, (list, tuple))
    targets = written if is_foreach else (written,)
    if not any(isinstance(t, DTensor) for t in targets) or any(map(_needs_whole, targets)):
        return False

    def part(arg: Any) -> Any:
        if is_foreach and isinstance(arg, (list, tuple)):
            return list(map(_part_for, targets, arg))
        return _part_for(None if is_foreach else written, arg) if isinstance(arg, Tensor) else arg

    func(*map(part, args), **{key: part(value) for key, value in kwargs.items()})
    increment_version(targets)
    return True


def _part_for(target: Any, operand: Any) -> Any:
    """The elements of an operand that meet this rank's part of `target`."""
    if not isinstance(target, DTensor):
        return _whole(operand)
    if operand is target or _is_laid_out_as(operand, target):
        return local_of(operand)
    if not isinstance(operand, Tensor) or not (operand := _whole(operand)).ndim:
        return operand
    return local_box(target).view(operand.expand(target.shape))


def _is_laid_out_as(tensor: Any, like: DTensor) -> bool:
    return type(tensor) in (ShardTensor, DTensor) and same_layout(tensor, like)


def _base_of(tensor: DTensor) -> DTensor:
    return _base_of(_origins[tensor][0]) if type(tensor) is _GatheredView else tensor


def _whole(tensor: Any, gather: Callable[[DTensor], Tensor] = whole_of) -> Any:
    if type(tensor) is _GatheredView:
        base, take = _origins[tensor]
        return take(_whole(base, gather))
    return gather(tensor) if isinstance(tensor, DTensor) else tensor


def _remember(view: Any, base: Any, func: Any, args: Any, kwargs: Kwargs, index: int) -> None:
    def take(whole: Tensor) -> Tensor:
        views = call_with(lambda each: whole if each is base else each, func, args, kwargs)
        return tensors_in(views)[index]

    view.__class__, _origins[view] = _GatheredView, (base, take)


def _on_wholes(
    func: Any,
    traits: Traits,
    args: Any,
    kwargs: Kwargs,
    shared: list[DTensor],
    targets: list[DTensor],
    is_own: bool,
) -> Any:
    """Run as if unsharded. With `is_own`, the result may differ by rank, and so is plain."""
    first, mesh = shared[0], shared[0].device_mesh
    bases = {id(base): base for base in map(_base_of, shared)}
    is_local = all(map(is_replicated, bases.values())) or compat.is_tracing()
    if not is_local and (session := session_on(mesh)):
        action = f".{traits.name}() of a value from sharded tensors"
        if _is_recorded(shared) and not is_own and traits.name in _PICKS:
            # The result counts as the same on all ranks, and its gradient too.
            action += f" with {[arg for arg in args if not tensors_in(arg)]}"
        session.meet(f"{action} (a collective: every rank must do it)")
    # A draw that autograd records, as in dropout, is this rank's own.
    is_own |= traits.is_random and traits.name[-5:] != "_like" and _is_recorded(shared)
    gather = values.WholeForRank.apply if is_own else whole_of
    wholes = {key: gather(base) for key, base in bases.items()}
    versions = {key: version_of(whole) for key, whole in wholes.items()}
    seen = {id(tensor): _whole(tensor, lambda base: wholes[id(base)]) for tensor in shared}
    result = call_with(lambda each: seen.get(id(each), each), func, args, kwargs)
    # Ranks may be seeded differently, and replicas must stay equal.
    agreed = partial(values.from_first_rank, mesh=mesh) if traits.is_random else lambda each: each
    written = {id(_base_of(target)) for target in targets}
    changed = [k for k, whole in wholes.items() if k in written or version_of(whole) != versions[k]]
    parts = [local_of(bases[key]) for key in changed]
    if any(compat.share_memory(*pair) for pair in combinations(parts, 2)):
        raise ShardpassError(
            f"{traits.name} writes to two views of one sharded tensor. Write to one at a time."
        )
    for key in changed:
        values.write_back(bases[key], agreed(wholes[key]))
    given = {id(tensor): tensor for tensor in tensors_in(*args, *kwargs.values())}
    given |= {id(seen[id(tensor)]): tensor for tensor in shared}
    indices = {id(tensor): index for index, tensor in enumerate(tensors_in(result))}

    def wrap(value: Tensor) -> Tensor:
        if id(value) in given:
            return given[id(value)]
        if compat.share_memory(value, seen[id(first)]):
            view = DTensor.from_local(value, mesh)
            _remember(view, first, func, args, kwargs, indices[id(value)])
            return view
        if is_own:
            return _rank_scalar(value, ())
        if value.requires_grad:
            return mark(DTensor.from_local(value, mesh))
        if value.shape == first.shape and not _needs_whole(first):
            return mark(rows_of(agreed(value), first))
        return mark(DTensor.from_local(agreed(value), mesh))

    return compat.tree_map_only(Tensor, wrap, result)


def _laid_out_as(tensor: DTensor, value: Tensor) -> DTensor:
    values.check_shape(tensor, value)
    if isinstance(value, DTensor) and _is_laid_out_as(value, tensor):
        return value
    with torch.no_grad():
        whole = _whole(value)
    if is_partial(tensor):
        return DTensor.from_local(whole.detach(), tensor.device_mesh)
    return rows_of(whole, tensor)


def _set_data(func: Any, tensor: DTensor, value: Tensor) -> None:
    if not isinstance(tensor, DTensor):
        raise ShardpassError(
            "A plain tensor cannot take a sharded one as its .data. Assign its full_tensor(), on "
            "every rank, or make the other with torch.empty_like(param)."
        )
    Touches.count += 1
    # No copy into the old memory: users keep `param.data` to put it back later.
    value = _laid_out_as(tensor, value)
    value = compat.dtensor_with(local_part(value).contiguous(), compat.spec_of(value))
    _replace_contents(tensor, value)


def _replace_contents(tensor: DTensor, value: DTensor) -> DTensor:
    """Returns the old contents, which earlier views go on to see."""
    old = mark(tensor.detach())
    if type(tensor) is _GatheredView:
        old.__class__, _origins[old] = _GatheredView, _origins.pop(tensor)
    _origins.update(
        {view: (old, take) for view, (base, take) in _origins.items() if base is tensor}
    )
    tensor.data, tensor.__class__ = value, ShardTensor
    compat.take_contents(tensor, value)
    return old


def _set_grad(func: Any, tensor: DTensor, value: Tensor | None) -> None:
    if OWING:
        _complete_gradient(tensor)
    func(tensor, None if value is None else _laid_out_as(tensor, value))


def _reshape(func: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """DTensor has no rule for most of these. The tensor becomes a view of what it was."""
    name = traits_of(func).name[:-1]
    if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad:
        raise ShardpassError(
            f"{name}_ cannot reshape a sharded parameter in place. Resize parameters before "
            f"shard_compile, or use {name}."
        )
    take = getattr(Tensor, name)
    view = DTensor.from_local(take(_whole(tensor), *args, **kwargs), tensor.device_mesh)
    old = _replace_contents(tensor, view)
    _remember(tensor, old, take, (old, *args), kwargs, 0)
    return tensor


def _reduce_each(func: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """One small tensor with an empty shard must not make all others whole.

    DTensor is asked once for each layout how its result is laid out. The rest runs on local parts.
    """
    traits, layouts, results = traits_of(func), dict[Any, list[int]](), {}
    for at, tensor in enumerate(tensors):
        if type(tensor) is ShardTensor and not _is_recorded([tensor]):
            layouts.setdefault(compat.spec_of(tensor), []).append(at)
    for places in layouts.values():
        if not _is_beyond_dtensor(traits, [first := tensors[places[0]]], (), {}):
            spec = compat.spec_of(func([first], *args, **kwargs)[0])
            parts = func([local_of(tensors[at]) for at in places], *args, **kwargs)
            for at, part in zip(places, parts, strict=True):
                results[at] = mark(compat.dtensor_with(part, spec))
    return tuple(
        results[at] if at in results else _run(func, traits, ([tensor], *args), kwargs)[0]
        for at, tensor in enumerate(tensors)
    )


def _format(func: Any, tensor: DTensor, spec: str) -> str:
    return format(_dispatch(Tensor.item, (tensor,), {}), spec) if spec else repr(tensor)


_UNMARKED = {"grad", "backward", "__deepcopy__", "__reduce_ex__"}
_SPECIAL: dict[str, Callable[..., Any]] = {
    "__format__": _format,
    "grad.__set__": _set_grad,
    "data.__set__": _set_data,
    **dict.fromkeys(("t_", "transpose_", "squeeze_", "unsqueeze_"), _reshape),
    "_foreach_norm": _reduce_each,
    "_foreach_max": _reduce_each,
    "_amp_foreach_non_finite_check_and_unscale_": values.unscale,
}
