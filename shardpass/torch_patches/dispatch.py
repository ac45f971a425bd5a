"""Chooses how a function of shards runs.

DTensor loses writes to rows, takes plain scalars to be the same on all ranks, and answers `.item()`
with one rank's term. So a function runs in one of three ways: an elementwise write on each rank's
rows, what DTensor gets right by DTensor, and the rest on unsharded tensors.

All of this runs with `__torch_function__` switched off, and returns stock DTensors.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import is_exposed, local_of
from shardpass.runtime.staleness import TO_WEIGHTS, announce
from shardpass.sharding.tensor_parallel import own_part

from . import addresses, digests
from . import unsharded_values as values
from .assignments import reshape, set_data, set_grad
from .collectives import run_collective
from .compat import has_no_rule, with_python_dispatch
from .functions import Kwargs, Traits, is_recorded, tensors_in, traits_of
from .gathered_views import (
    base_of,
    has_no_rows,
    is_gathered_view,
    loses_writes,
    remember,
    unsharded,
)
from .local_rows import with_rows, write_rows
from .lone_reads import LIKE_OTHER
from .owners import session_on
from .unsharded_calls import call_unsharded
from .unsharded_values import is_partial, is_replicated


def dispatch(func: Any, traits: Traits, args: Any, kwargs: Kwargs) -> Any:
    if traits.name in _SPECIAL:
        return _SPECIAL[traits.name](func, *args, **kwargs)
    if traits.is_metadata:
        return func(*args, **kwargs)
    if traits.is_unknown:
        raise ShardpassError(
            f"{traits.name} cannot take a sharded tensor: it would get a copy, and what it does "
            "with that is unknown. Pass the tensor's full_tensor(), on every rank, and copy_ back "
            "what changes."
        )
    if _may_write_a_weight(traits, args, kwargs):
        announce(TO_WEIGHTS)
    if traits.is_collective:
        return run_collective(func, traits, args, kwargs)
    if args and not torch.is_grad_enabled():  # short cuts for optimizers and clipping
        first, is_step = args[0], traits.is_in_place and traits.is_elementwise
        if is_step and write_rows(func, traits, args, kwargs, first):
            return first
        if traits.name == "to" and isinstance(first, DTensor) and not is_gathered_view(first):
            return _made_from(first, func(*args, **kwargs))
        if traits.name == "_foreach_sqrt" and not any(map(has_no_rows, first)):
            roots = map(with_rows, func(list(map(own_part, first))), first)
            return tuple(map(_made_from, first, roots))
    with with_python_dispatch() if traits.gives_numbers else nullcontext():
        return _run(func, traits, args, kwargs)


def _may_write_a_weight(traits: Traits, args: Any, kwargs: Kwargs) -> bool:
    """Not so a function that is known only to read, or to write to a gradient or the like."""
    if "out" in kwargs or "inplace" in kwargs:
        return True
    if not (traits.is_in_place and traits.is_elementwise and args):
        return traits.is_in_place or not (traits.is_simple or traits.is_reduction)
    return any(
        isinstance(each, torch.nn.Parameter) or is_gathered_view(each) or is_exposed(each)
        for each in tensors_in(args[0])
        if isinstance(each, DTensor)
    )


def _made_from(source: Any, result: Any) -> Any:
    digests.pass_on(digests.carried_by(source), result, [source])
    return result


def _run(func: Any, traits: Traits, args: Any, kwargs: Kwargs) -> Any:
    operands = tensors_in(*args, *kwargs.values())
    if traits.name in LIKE_OTHER:
        operands = operands[:1]
    shared = [tensor for tensor in operands if isinstance(tensor, DTensor)]
    if not shared or shared[0].is_meta:
        return func(*args, **kwargs)
    written = kwargs.get("out")
    if traits.is_in_place or kwargs.get("inplace"):
        written = args[0] if args else operands[0]
    targets = [tensor for tensor in tensors_in(written) if isinstance(tensor, DTensor)]
    records = is_recorded(operands)
    if records and getattr(func, "__module__", None) == torch.nn.init.__name__:
        return torch.no_grad()(_run)(func, traits, args, kwargs)  # as they do themselves
    if traits.is_elementwise and not records and write_rows(func, traits, args, kwargs, written):
        return written
    if targets and records:
        result = _write_recorded(func, traits, args, kwargs, targets, operands)
    else:
        is_own, digest = _depends_on_rank(traits, args, kwargs, operands, shared)
        if is_own or written is not None or _is_beyond_dtensor(traits, shared, args, kwargs):
            result = call_unsharded(func, traits, args, kwargs, shared, targets, is_own)
        else:
            result = _by_dtensor(func, traits, args, kwargs, shared)
        digests.pass_on(digest, result, operands)
    if records and is_recorded(tensors_in(result)):
        _watch_gradients(shared)
    return result


def _watch_gradients(shared: list[DTensor]) -> None:
    for param in shared:
        if param.is_leaf and param.requires_grad and not compat.is_tracing():
            values.watch_gradient(param)


def _write_recorded(
    func: Any, traits: Traits, args: Any, kwargs: Kwargs, targets: list[Any], operands: list[Any]
) -> Any:
    plain = [tensor for tensor in operands if not isinstance(tensor, DTensor)]
    is_local = traits.is_elementwise and not any(map(has_no_rows, targets))
    if not is_local or any(t.requires_grad or t.numel() != 1 for t in plain):
        raise ShardpassError(
            f"{traits.name} cannot write to a sharded tensor while autograd records. Use the "
            "form that returns a new tensor, or torch.no_grad(), or shardpass.unshard(param)."
        )
    # Even for a replicated target, autograd will take the gradient to be the same on all ranks.
    digests.note(targets[0].device_mesh, digests.digest_of(traits.name, args, kwargs))
    return func(*args, **kwargs)


def _depends_on_rank(
    traits: Traits, args: Any, kwargs: Kwargs, operands: list[Any], shared: list[DTensor]
) -> tuple[bool, digests.Digest]:
    """Whether the result must be this rank's own, and the digest that any DTensor of it carries."""
    plain = [tensor for tensor in operands if not isinstance(tensor, DTensor)]
    records, are_scalars = is_recorded(operands), not any(tensor.ndim for tensor in shared)
    # Learning rates and the like must not make an unsharded tensor of every shard.
    is_own = bool(plain) and (records or are_scalars or any(t.numel() != 1 for t in plain))
    carried = digests.digest_of("", shared, {})
    if traits.keeps_values and traits.name != "stack":  # its numbers name devices
        digest = carried
    elif is_own and traits.name != "__getitem__":  # which may give a view
        return True, 0
    else:
        digest = digests.digest_of(traits.name, args, kwargs)
    if is_own or not records:
        return is_own, digest
    if are_scalars and traits.is_elementwise:
        # The zero that `sum` starts from need not cost a gather.
        given = (*args, *(value for value in kwargs.values() if not isinstance(value, bool)))
        numbers = [n for n in given if isinstance(n, Number) and (n or traits.name != "add")]
        return bool(numbers) or not digests.is_blank(carried), 0
    if digests.is_blank(digest):
        return False, 0
    mesh = shared[0].device_mesh
    if traits.takes_constants and digests.is_blank(carried):  # not worth a collective for each
        digests.note(mesh, digest)
        return False, 0
    return (True, digest) if digests.differs(mesh, f".{traits.name}()", digest) else (False, 0)


def _by_dtensor(func: Any, traits: Traits, args: Any, kwargs: Kwargs, shared: list[DTensor]) -> Any:
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if not has_no_rule(error):
            raise
        return call_unsharded(func, traits, args, kwargs, shared, [], False)
    if not traits.is_elementwise:
        _find_gathered_views(result, shared, func, args, kwargs)
    # Once DTensor has put the ranks' rows together, no later read would compare their digests.
    unsure = [
        t for t in shared if not (is_replicated(t) or digests.is_blank(digests.carried_by(t)))
    ]
    if unsure and not traits.name.startswith("new_"):
        results = [each for each in tensors_in(result) if isinstance(each, DTensor)]
        if any(map(is_replicated, results)):
            digests.meet(unsure[0].device_mesh, f".{traits.name}()", unsure)
    return result


def full_tensor(tensor: DTensor) -> Tensor:
    """DTensor would take the gradient of the result to be the same on all ranks."""
    check_rows_match(base_of(tensor))
    if not is_recorded([tensor]):
        return unsharded(tensor)
    _watch_gradients([base_of(tensor)])
    return unsharded(tensor, values.UnshardedForRank.apply)


def check_rows_match(tensor: DTensor) -> None:
    """For a gather of DTensor's own. Without a claim, one replica alone could not meet all."""
    mesh = tensor.device_mesh
    if is_replicated(tensor) or not (session := session_on(mesh)) or session.group.failure:
        return
    if session.group.replicas is None or session.attendance.claim:
        digests.meet(mesh, "gather", [tensor])
    else:
        digests.note(mesh, digests.carried_by(tensor))


def _find_gathered_views(
    result: Any, shared: list[DTensor], func: Any, args: Any, kwargs: Kwargs
) -> None:
    for index, view in enumerate(tensors_in(result)):
        is_new = isinstance(view, DTensor) and not any(view is each for each in shared)
        if is_new and loses_writes(view, shared[0]):
            remember(view, shared[0], func, args, kwargs, index)


def _is_beyond_dtensor(traits: Traits, shared: list[DTensor], args: Any, kwargs: Kwargs) -> bool:
    if traits.gives_numbers or traits.is_random or traits.is_opaque:
        return True
    if any(map(is_gathered_view, shared)):
        return True
    if traits.needs_all_rows or (traits.name == "__getitem__" and _has_list(args[1])):
        return True
    if any(map(values.is_partial_norm, shared)) and not traits.keeps_values:
        return True
    # Many of DTensor's gradients are wrong on uneven shards, so only the simplest are trusted.
    orders = (*args[1:2], kwargs.get("p"), kwargs.get("ord")) if "norm" in traits.name else ()
    is_simple = traits.is_simple and all(order in (None, 1, 2, "fro") for order in orders)
    # Their backward may communicate, and NCCL cannot send what is on the host.
    is_simple &= not (traits.is_reduction and any(map(values.is_offloaded, shared)))
    if is_recorded(shared) and not all(map(is_replicated, shared)) and not is_simple:
        return True
    # A norm of partial norms is then the same on all ranks, so that one alone may log it.
    return traits.is_reduction and any(is_partial(t) or values.has_empty_shards(t) for t in shared)


def _has_list(index: Any) -> bool:
    return isinstance(index, list) or (isinstance(index, tuple) and any(map(_has_list, index)))


def _reduce_each(func: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """One small tensor with an empty shard must not cause a gather of all others.

    DTensor is asked once for each layout how its result is laid out. The rest runs on local parts.
    """
    traits, layouts, results = traits_of(func), dict[Any, list[int]](), {}
    for at, tensor in enumerate(tensors):
        if (
            isinstance(tensor, DTensor)
            and not is_gathered_view(tensor)
            and not is_recorded([tensor])
        ):
            layouts.setdefault(compat.spec_of(tensor), []).append(at)
    for places in layouts.values():
        if not _is_beyond_dtensor(traits, [first := tensors[places[0]]], (), {}):
            spec = compat.spec_of(func([first], *args, **kwargs)[0])
            parts = func([local_of(tensors[at]) for at in places], *args, **kwargs)
            for at, part in zip(places, parts, strict=True):
                results[at] = _made_from(tensors[at], compat.dtensor_with(part, spec))
    return tuple(
        results[at] if at in results else _run(func, traits, ([tensor], *args), kwargs)[0]
        for at, tensor in enumerate(tensors)
    )


def _format(func: Any, tensor: DTensor, spec: str) -> str:
    if not spec:
        return repr(tensor)
    return format(dispatch(Tensor.item, traits_of(Tensor.item), (tensor,), {}), spec)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "__format__": _format,
    "grad.__set__": set_grad,
    "data.__set__": set_data,
    **dict.fromkeys(("t_", "transpose_", "squeeze_", "unsqueeze_"), reshape),
    **dict.fromkeys(("data_ptr", "const_data_ptr"), addresses.address),
    **dict.fromkeys(("untyped_storage", "storage", "_typed_storage"), addresses.storage),
    **dict.fromkeys(("numpy", "__array__"), addresses.as_array),
    "__dlpack__": addresses.refuse,
    "share_memory_": addresses.share_memory,
    "is_shared": addresses.is_shared,
    "_foreach_norm": _reduce_each,
    "_foreach_max": _reduce_each,
    "_amp_foreach_non_finite_check_and_unscale_": values.unscale,
}
