"""Notices when ranks put different values into a tensor of which each holds only some rows.

Unsharded, each rank would go on with a copy of its own. Shards would mix the rows of all those
copies, so that is refused. To ask the other ranks at each operator would cost an optimizer most of
its time. Instead a computed tensor carries a digest of the numbers and plain tensors that went into
it, and each write adds one to a sum, which ranks compare in a round that they hold anyway.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass import compat
from shardpass.runtime.session import READ, Alone, Session

from .compat import view_base
from .functions import Kwargs, tensors_in
from .owners import session_on
from .rank_scalar import RankScalar
from .unsharded_values import across_ranks, is_replicated, meshes_of

#: 0 if nothing went in that may differ. It stays a tensor where reading it would stall a device.
Digest = Any
_KEY = "_shardpass_digest"
#: Stands for the parameters that a tensor comes from, since ranks could mix up two of one shape.
_ORIGIN = "_shardpass_origin"
_PRIME = 2**31 - 1
_ROW = 1021  # odd, so that a change to the high bits of all elements does not cancel
_UNSURE = (Number, slice, torch.SymInt, torch.SymFloat)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def digest_of(name: str, args: Iterable[Any], kwargs: Kwargs) -> Digest:
    """Of all in a call that may differ by rank."""
    options = (v for key, v in kwargs.items() if key != "device" and not isinstance(v, bool))
    if compat.is_tracing():  # where values are unknown, and only whether there are any counts
        given = compat.tree_leaves((*args, *options))
        return int(
            any(
                isinstance(each, _UNSURE) or _KEY in getattr(each, "__dict__", ()) for each in given
            )
        )
    numbers: list[complex] = []
    digest = _digest_of((*args, *options), numbers)
    if numbers:
        digest = digest + 1 + zlib.crc32(f"{name}{numbers}".encode()) % _PRIME
    return digest


def _digest_of(values: Iterable[Any], numbers: list[complex]) -> Digest:
    digest = 0
    for value in values:
        if isinstance(value, Tensor):
            inner = carried_by(value) if isinstance(value, DTensor) else checksum(value)
        elif isinstance(value, (list, tuple)):
            inner = _digest_of(value, numbers)
        elif isinstance(value, slice):
            inner = _digest_of((value.start, value.stop, value.step), numbers)
        else:
            if isinstance(value, Number):
                numbers.append(complex(value))  # type: ignore[call-overload]
            continue
        digest = (31 * digest + inner) % _PRIME
    return digest


def checksum(tensor: Tensor) -> Digest:
    """Of the bits of a plain tensor, and of their places. Integer sums are exact in any order."""
    is_dense = type(tensor) in (Tensor, nn.Parameter, RankScalar) and tensor.layout == torch.strided
    if not is_dense or tensor.is_meta or not compat.has_storage(tensor) or not tensor.numel():
        return 1
    if tensor.is_cpu and tensor.numel() == 1:
        return 1 + zlib.crc32(repr(complex(tensor.item())).encode()) % _PRIME
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    bits = flat.as_strided(flat.shape, (1,)).view(_INTEGERS.get(flat.itemsize, torch.int32))
    end = len(bits) - len(bits) % _ROW
    rows = bits[:end].view(-1, _ROW)
    sums = torch.cat([rows.sum(0, dtype=bits.dtype), rows.sum(1, dtype=bits.dtype), bits[end:]])
    total = 1 + (sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum() % _PRIME
    return int(total) if total.is_cpu else total


def is_blank(digest: Digest) -> bool:
    return isinstance(digest, int) and not digest


def carried_by(tensor: DTensor) -> Digest:
    return vars(tensor).get(_KEY, 0)


def carry(tensor: DTensor, digest: Digest) -> None:
    vars(tensor)[_KEY] = digest


def pass_on(digest: Digest, result: Any, operands: list[Any]) -> None:
    given, origin = set(map(id, operands)), sum(map(_origin_of, operands)) % _PRIME
    for tensor in tensors_in(result):
        if isinstance(tensor, DTensor) and id(tensor) not in given:
            vars(tensor)[_ORIGIN] = origin
            if not is_blank(digest):
                carry(tensor, digest)


def label(param: Tensor, name: str) -> None:
    vars(param)[_ORIGIN] = zlib.crc32(name.encode())


def _origin_of(tensor: Tensor) -> int:
    return vars(tensor).get(_ORIGIN, 0) if isinstance(tensor, DTensor) else 0


def _of_rows(tensor: DTensor) -> Digest:
    """What must be the same on all ranks for their rows to make one tensor."""
    return 0 if is_replicated(tensor) else carried_by(tensor) + _origin_of(tensor)


def note(mesh: DeviceMesh, digest: Digest) -> None:
    """All ranks must have noted the same, in any order, by the time that they next meet."""
    if not compat.is_tracing() and (session := session_on(mesh)):
        session.group.writes = session.group.writes + digest


def note_write(targets: Iterable[Any], digest: Digest) -> None:
    """A write counts even without a digest, since one rank alone may be making it."""
    mesh, origins = None, 0
    for target in targets:
        if not isinstance(target, DTensor):
            continue
        if not is_replicated(target):
            mesh, origins = mesh or target.device_mesh, origins + _origin_of(target)
        elif not is_blank(digest):  # each rank has a copy of its own, as if unsharded
            carry(target, digest)
            if isinstance(base := view_base(target), DTensor) and base is not target:
                carry(base, carried_by(base) + digest)
    if mesh is not None:
        note(mesh, digest + origins + 1)


def note_step(optimizer: Optimizer) -> list[Session]:
    """A step may run on local or gathered tensors, so no function of a shard sees its options.

    Returns the sessions of its shards.
    """
    sessions = set()
    with compat.without_subclasses():
        for group in optimizer.param_groups:
            digest = digest_of("step", map(group.get, optimizer.defaults), {}) + 1
            shards = [param for param in group["params"] if isinstance(param, DTensor)]
            for mesh in set(meshes_of(shards)):
                note(mesh, digest)
                sessions.add(session_on(mesh))
    return sorted(filter(None, sessions), key=lambda session: session.group.ranks)


def meet(mesh: DeviceMesh, action: str, operands: Iterable[DTensor] = ()) -> None:
    """Before rows travel: raise unless all ranks are here, with rows of the same tensors."""
    if not compat.is_tracing() and (session := session_on(mesh)):
        note(mesh, digest := sum(map(_of_rows, operands)))
        try:
            session.meet(f"{action} {READ}")
        except Alone:
            note(mesh, -digest)
            raise


def differs(mesh: DeviceMesh, action: str, digest: Digest) -> bool:
    """Asks the other ranks at once. Compiled code cannot, and must expect the worst."""
    if compat.is_tracing():
        return True
    meet(mesh, action)
    own = torch.tensor([int(digest), -int(digest)], device=mesh.device_type)
    return bool(across_ranks(own, mesh, "max").sum())
