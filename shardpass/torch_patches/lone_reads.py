"""Functions of shards that one rank may be calling alone. It then gets plain, unsharded results.

A function that gathers holds a round anyway, which tells whether the rank is alone. One that works
on a rank's own rows asks only at its first call from a line of code. If all ranks were there, later
calls take that for granted, and note how to compute the result again: a rank may go on to read it
alone, when the others have already let go of theirs.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.passes.compat import has_values
from shardpass.runtime.compat import grad_of, local_of
from shardpass.runtime.session import Alone, Session
from shardpass.runtime.shard_server import (
    ShardServer,
    StorageRecord,
    Unreadable,
    geometry_of,
    number_of,
    record_of,
)
from shardpass.runtime.staleness import BY_STEPS, announce, rows_in

from .functions import Kwargs, Traits, tensors_in
from .gathered_views import base_of, is_gathered_view, unsharded
from .owners import as_a_step, session_on
from .unsharded_calls import call_unsharded
from .unsharded_values import is_replicated, meshes_of, unsharded_of

_NO_READS = ("detach", "data.__get__", "__dlpack__")
_ASSIGNMENTS = ("data.__set__", "grad.__set__")
_CONVERSIONS = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16")
#: These take only a shape, dtype or device from their other operand.
LIKE_OTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_COPIES = ("deepcopy", "clone", "zeros_like", "empty_like", "ones_like", *_CONVERSIONS)
_ON_THE_WAY = ("torch", "copy", "shardpass")
_LONGEST_CHAIN = 32
_CLIPPING, _FRAMES_TO_CLIPPING = inspect.unwrap(torch.nn.utils.clip_grad_norm_).__code__, 10
_sizes: dict[int, int] = {}
_SUMS: dict[str, Any] = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


class _Value(NamedTuple):
    """A sharded tensor as it was at some time. It does not keep the rows alive."""

    record: StorageRecord
    geometry: Any
    spec: Any
    writes: int

    @property
    def key(self) -> Any:
        return self.geometry, self.spec.tensor_meta.shape, self.writes

    @property
    def recipe(self) -> _Recipe | None:
        return self.record.recipes.get(self.key)


class _Recipe(NamedTuple):
    #: Takes a function that unshards a value, and returns the results.
    run: Callable[[Callable[[_Value], Tensor]], Any]
    place: int
    #: The state of the shards for which it holds.
    state: Any


def _value_of(tensor: DTensor) -> _Value:
    record = record_of(rows := rows_in(tensor))
    return _Value(record, geometry_of(rows), compat.spec_of(tensor), record.writes.count)


def _has_rows(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not is_replicated(tensor)


def _sharded(tensors: Iterable[Any]) -> list[DTensor]:
    return list(filter(_has_rows, map(base_of, tensors)))


def _free_session(tensors: list[DTensor]) -> Session | None:
    """That of these tensors, if it has all their rows, and is in no call of all its ranks."""
    if not tensors or BY_STEPS.is_running or compat.is_tracing():
        return None
    mesh, *others = meshes_of(tensors)
    session = session_on(mesh)
    if not (session and session.group.sockets) or (session.depth and not session.is_alone):
        return None
    is_within = all(other == mesh for other in others) and _size(mesh) == len(session.group.ranks)
    is_real = has_values(local_of(tensors[0])) and not compat.is_autograd_compiled()
    return session if is_within and is_real and session.attendance.is_in_its_thread else None


def _size(mesh: Any) -> int:
    """`mesh.size()` takes longer than most functions of a shard."""
    return _sizes.get(hash(mesh)) or _sizes.setdefault(hash(mesh), mesh.size())


def _identity(server: ShardServer, values: list[_Value]) -> int:
    for each in values:
        server.name_of(each.record)
    return hash(tuple([(each.record.identity, *each.spec.tensor_meta[:2]) for each in values]))


def _claim(read: str, tensors: Iterable[Any]) -> Session | None:
    """Let the next round tell whether this rank is alone with this read of these tensors."""
    with compat.without_subclasses():
        session = _free_session(sharded := _sharded(tensors))
    if session and not session.is_alone:
        values = [_value_of(tensor) for tensor in sharded]
        session.claim(read, _identity(session.server, values))
    return session


def is_alone_with(read: str, tensors: Iterable[Any]) -> bool:
    session = _claim(read, tensors)
    return session is not None and (session.is_alone or not _ask(session, read, read))


def _ask(session: Session, name: str, read: str) -> bool:
    """Copies stay sharded, so one rank's own must not pair with another that all go on to make."""
    if name in _COPIES and (claim := session.attendance.claim):
        lines = (
            line
            for frame, line in traceback.walk_stack(inspect.currentframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _ON_THE_WAY
        )
        session.attendance.claim = claim._replace(operands=f"{claim.operands}:{next(lines, 0)}")
    return session.ask(read)


def gather_or_fetch(
    read: str, tensor: DTensor, gather: Callable[[], Any], device: Any = None
) -> Any:
    """The result of `gather`, which has to meet the other ranks, or else the fetched tensor."""
    session = _claim(read, [tensor])
    try:
        if not (session and session.is_alone):
            return gather()
    except Alone:
        pass
    finally:
        if session:
            session.attendance.claim = None
    return fetched(tensor, device)


def fetched(tensor: Tensor, device: Any = None) -> Tensor:
    """The unsharded tensor, for a rank that has found itself alone."""
    with compat.without_subclasses():
        return unsharded(tensor, partial(_fetch, device=device))


def like(tensor: Tensor, copy: Tensor) -> Tensor:
    """A plain copy of a sharded tensor, as a parameter if that is one."""
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _fetch(tensor: DTensor, device: Any = None) -> Tensor:
    if is_replicated(tensor):
        return unsharded_of(tensor).to(device)
    session = session_on(tensor.device_mesh)
    assert session is not None
    with torch.no_grad(), compat.without_autocast():
        full = _whole(session.server, _value_of(tensor)).to(device or tensor.device)
    if torch.is_grad_enabled() and tensor.requires_grad:
        full = _WithoutGradient.apply(full.requires_grad_())
    return full


def _whole(server: ShardServer, value: _Value) -> Tensor:
    try:
        return _joined(server.parts_of(value.record, value.geometry, value.writes), value.spec)
    except Unreadable:
        if not ((recipe := value.recipe) and _is_current(server, recipe)):
            raise
    device = value.spec.mesh.device_type
    return tensors_in(recipe.run(lambda each: _whole(server, each).to(device)))[recipe.place].cpu()


def _is_current(server: ShardServer, recipe: _Recipe | None) -> bool:
    return recipe is not None and recipe.state == server.log.state


def _joined(parts: list[Tensor], spec: Any) -> Tensor:
    *outer, split = spec.placements
    if all(each.is_replicate() for each in outer):
        if type(split) is Shard:
            return torch.cat(parts, split.dim)
        if type(split) is Partial and split.reduce_op in _SUMS:
            return _SUMS[split.reduce_op](torch.stack(parts), 0).to(parts[0].dtype)
        if isinstance(order := getattr(split, "norm_type", None), (int, float)) and order:
            return torch.linalg.vector_norm(torch.stack(parts), order, 0)
    raise Unreadable(f"One rank alone cannot read a tensor with the placements {spec.placements}.")


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor) -> Tensor:
        return full.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise ShardpassError(
            "This loss has a parameter in it that the other ranks did not read at the same time, "
            "so its gradient cannot be averaged. Use the same parameters on every rank, and if a "
            "rank may be late, call torch.distributed.barrier() first."
        )


def run(func: Any, traits: Traits, args: Any, kwargs: Kwargs, together: Callable[[], Any]) -> Any:
    """`together` is how the function runs if all ranks call it. `__torch_function__` is off."""
    name = traits.name
    if name in _NO_READS or traits.is_unknown or _changes_nothing(func, name, args, kwargs):
        return together()
    if _is_clipping():
        with as_a_step() if traits.is_in_place else nullcontext():
            return together()
    operands = tensors_in(*args, *kwargs.values())[: 1 if name in LIKE_OTHER else None]
    if not (session := _free_session(sharded := _sharded(operands))):
        return together()
    written = [kwargs.get("out")]
    if traits.is_opaque:
        written = operands
    elif traits.is_in_place or kwargs.get("inplace") or name in _ASSIGNMENTS:
        written.append(args[0] if args else operands[0])
    if targets := [each for each in tensors_in(written) if isinstance(each, DTensor)]:
        if session.attendance.has_gone_ahead and not session.depth:
            session.wait_for_readers()
        return _write(session.server, name, _sharded(targets), together)
    values = [_value_of(tensor) for tensor in sharded]
    try:
        result, call = _read_together(session, traits, values, together)
    except Alone:
        pass
    else:
        _note_results(session.server, func, traits, args, kwargs, call, values, result)
        return result
    shared = [each for each in operands if isinstance(each, DTensor)]
    result = call_unsharded(func, traits, args, kwargs, shared, [], True, _fetch)
    if isinstance(result, np.ndarray):  # a write to it would reach no shard
        result.flags.writeable = False
    return result


def _is_clipping() -> bool:
    """All ranks do that, and meet before they write. Most steps have it, so it must stay cheap."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), _FRAMES_TO_CLIPPING)
    return any(frame.f_code is _CLIPPING for frame, _ in frames)


def _changes_nothing(func: Any, name: str, args: Any, kwargs: Kwargs) -> bool:
    if name not in _CONVERSIONS or "memory_format" in kwargs or not isinstance(args[0], DTensor):
        return False
    probe = _empty_like((rows := local_of(args[0])).dtype, rows.device)
    return not tensors_in(*args[1:]) and func(probe, *args[1:], **kwargs) is probe


@cache
def _empty_like(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _write(server: ShardServer, name: str, targets: list[DTensor], write: Callable[[], Any]) -> Any:
    def records() -> list[StorageRecord]:
        found = map(grad_of, targets) if name == "grad.__set__" else targets
        return [record_of(rows_in(each)) for each in found if isinstance(each, DTensor)]

    written = records()
    announce(*(record.writes for record in written))
    try:
        return write()
    finally:
        if name in _ASSIGNMENTS:  # the count goes on in the new storage
            count, written = max((each.writes.count for each in written), default=0), records()
            for record in written:
                record.writes.count = max(record.writes.count, count)
                announce(record.writes)
        server.end_write(written)


def _read_together(
    session: Session, traits: Traits, values: list[_Value], together: Callable[[], Any]
) -> tuple[Any, int]:
    """The result, and a number that stands for the function and its operands."""
    read, call = f".{traits.name}()", _identity(session.server, values)
    try:
        if session.is_alone:  # within its call of a model
            raise Alone
        if not session.claim(read, call):
            if _is_called_by_shardpass():
                session.attendance.claim = None
            elif not (traits.gives_numbers or _ask(session, traits.name, read)):
                raise Alone
        return together(), call
    finally:
        session.attendance.claim = None


def _is_called_by_shardpass() -> bool:
    """Its own code knows which ranks run it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        is_on_the_way = module.startswith(("torch.", "copy", __package__))
        if not (is_on_the_way or frame.f_code.co_name == "__torch_function__"):
            return module.startswith("shardpass.")
    return False


def _note_results(
    server: ShardServer,
    func: Any,
    traits: Traits,
    args: Any,
    kwargs: Kwargs,
    call: int,
    values: list[_Value],
    result: Any,
) -> None:
    results = enumerate(tensors_in(result))
    made = {at: _value_of(tensor) for at, tensor in results if _has_rows(tensor)}
    if not made:
        return
    options = [each for each in (*args, *kwargs.values()) if isinstance(each, (int, float))]
    numbers = hash((*options, *[each.record.numbers + each.writes for each in values]))
    rows = [(each.record, each.geometry) for each in made.values()]
    server.name_results(hash((number_of(traits.name), call)), numbers, rows)
    given = tensors_in(*args, *kwargs.values())
    depth = 1 + max([each.record.depth for each in values])
    is_known = len(given) == len(values) and not any(map(is_gathered_view, given))
    if not is_known or traits.is_random or depth > _LONGEST_CHAIN:
        return
    by_id = dict(zip(map(id, given), values, strict=True))
    again = partial(_run_again, func, *_replaced(Tensor, lambda t: by_id[id(t)], (args, kwargs)))
    viewed, state = {each.record for each in values}, server.log.state
    for at, value in made.items():
        if value.record not in viewed:
            value.record.depth = depth
        elif not _is_new_view(server, value, values):
            continue
        value.record.recipes[value.key] = _Recipe(again, at, state)


def _is_new_view(server: ShardServer, view: _Value, operands: list[_Value]) -> bool:
    """No tensor may be made from a view of itself."""
    is_base = view.geometry == view.record.geometry or view.key in [each.key for each in operands]
    return not (is_base or _is_current(server, view.recipe))


def _run_again(func: Any, args: Any, kwargs: Kwargs, full: Callable[[_Value], Tensor]) -> Any:
    args, kwargs = _replaced(_Value, full, (args, kwargs))
    return func(*args, **kwargs)


def _replaced(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is dict:
        return {key: _replaced(kind, change, each) for key, each in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_replaced(kind, change, each) for each in tree)
    return tree
