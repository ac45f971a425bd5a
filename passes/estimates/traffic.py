"""What a collective moves, and the buffers that it takes from the runtime's pool."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import PackedWeight, Plan, Unit, Weight

_SMALL_CHUNK_BYTES = 64 * 1024
_SMALL_WEIGHT_BYTES = 1024 * 1024
_SCALE_BYTES = 4


def is_small(chunk_bytes: int, world_size: int) -> bool:
    """Whether to copy a weight into a shared message costs less than a message of its own."""
    return chunk_bytes < _SMALL_CHUNK_BYTES or chunk_bytes * world_size < _SMALL_WEIGHT_BYTES


class Traffic(NamedTuple):
    #: The bytes of one rank's share.
    chunk: int
    #: The sizes of the buffers that it holds: a gather until its free, a reduce until its wait.
    buffers: tuple[int, ...]
    #: Whole gradients that are sent from where they lie, and so live until the wait.
    sent_in_place: tuple[str, ...] = ()
    #: The bytes of gradient shards that share a message, and are copied apart when it arrives.
    unpacked: int = 0
    #: For float8 weights: the buffer that they arrive in, which is held only until the wait,
    #: and the bytes of one rank's scales, which go first in a collective of their own.
    wire: int = 0
    scales: int = 0
    #: For experts that stay in place: their part of `chunk`, and what a rank receives for them.
    staying: int = 0
    exchanged: int = 0

    def received(self, world_size: int) -> int:
        return (self.chunk - self.staying) * (world_size - 1) + self.exchanged


def shard_bytes(weight: Weight, world_size: int) -> int:
    return weight.chunk(world_size) * weight.dtype.itemsize


def whole_bytes(name: str, plan: Plan) -> int:
    unit = plan.home[name]
    return next(
        w.gathered_numel * unit.dtype_of(w).itemsize for w in unit.weights if w.name == name
    )


def summed_bytes(name: str, plan: Plan) -> int:
    """Of a whole gradient, in the dtype of its reduce."""
    unit = plan.home[name]
    weight = next(weight for weight in unit.weights if weight.name == name)
    return weight.gathered_numel * _reduce_dtype(unit, weight).itemsize


def _reduce_dtype(unit: Unit, weight: Weight) -> torch.dtype:
    return getattr(unit.options.mixed_precision, "reduce_dtype", None) or unit.dtype_of(weight)


def of_gather(handle: fx.Node, plan: Plan) -> Traffic:
    return of_weights(plan.by_name[ops.unit_of(handle)], ops.weights_of(handle), plan.world_size)


def of_weights(unit: Unit, names: Collection[str], world_size: int) -> Traffic:
    itemsizes = {w: unit.dtype_of(w).itemsize for w in unit.weights if w.name in names}
    experts = {w: itemsizes.pop(w) for w in list(itemsizes) if w.parts > 1}
    staying = sum(w.chunk(world_size) * n for w, n in experts.items())
    parts = sum(_gather_buffer(w, unit, world_size) * n for w, n in experts.items())
    float8 = {w for w in itemsizes if isinstance(w, PackedWeight) and w.is_float8}
    chunks = {w: w.chunk(world_size) * n for w, n in itemsizes.items() if w not in float8}
    # Small weights, and those split on a later dimension, arrive interleaved by rank. They are
    # copied apart within the same buffer.
    small = [w for w, chunk in chunks.items() if is_small(chunk, world_size)]
    copied = {*(small if len(small) > 1 else ()), *(w for w in chunks if w.dim)}
    plain = world_size * sum(chunk * (2 if w in copied else 1) for w, chunk in chunks.items())
    narrow = sum(weight.chunk(world_size) for weight in float8)
    widened = sum(weight.numel * itemsizes[weight] for weight in float8)
    return Traffic(
        sum(chunks.values()) + narrow + staying,
        tuple(size for size in (plain, widened, parts) if size),
        wire=world_size * narrow,
        scales=_SCALE_BYTES * len(float8),
        staying=staying,
        exchanged=sum(exchanged(w, world_size) * n for w, n in experts.items()),
    )


def exchanged(weight: Weight, world_size: int) -> int:
    """The elements of a rank's experts that others keep, and as many come back as gradients."""
    own = weight.chunk(world_size) // (weight.parts if weight.dim else 1)
    return max(weight.gathered_numel - own, 0)


def _gather_buffer(weight: Weight, unit: Unit, world_size: int) -> int:
    """In elements: the rank's experts, the shard cast for sending, and pieces that lie apart."""
    is_copied = unit.dtype_of(weight) != weight.dtype or unit.options.offload
    if not weight.dim and weight.parts == world_size and not is_copied:
        return 0 if weight.shape[0] % world_size == 0 else weight.gathered_numel
    apart = weight.gathered_numel if weight.dim else 0
    return weight.gathered_numel + apart + weight.chunk(world_size) * is_copied


def of_reduce(handle: fx.Node, plan: Plan, strided: Collection[str], device_type: str) -> Traffic:
    """`strided` has the weights whose gradients are not contiguous."""
    world_size, unit = plan.world_size, plan.by_name[ops.unit_of(handle)]
    names = ops.weights_of(handle)
    total, staged, unpacked, in_place = 0, 0, 0, []
    staying = pieces = received_parts = 0
    for weight in (weight for weight in unit.weights if weight.name in names):
        dtype = _reduce_dtype(unit, weight)
        numel = weight.chunk(world_size)
        chunk = numel * dtype.itemsize
        total += chunk
        if weight.parts > 1:
            staying += chunk
            received_parts += (own := exchanged(weight, world_size) * dtype.itemsize)
            pieces += 2 * own  # those that it sends, and those that it gets
            continue
        is_ready = numel * world_size == weight.numel and weight.name not in strided
        is_ready &= dtype != torch.float16 or world_size == 1  # which is divided first
        is_alone = len(names) == 1 or not is_small(chunk, world_size)
        unpacked += 0 if is_alone else chunk
        if is_ready and is_alone and not weight.dim and dtype == unit.dtype_of(weight):
            in_place.append(weight.name)
        else:
            staged += chunk * world_size
    received = received_apart(total - staying, world_size, device_type)
    buffers = tuple(size for size in (staged, received, pieces) if size)
    return Traffic(
        total, buffers, tuple(in_place), unpacked, staying=staying, exchanged=received_parts
    )


def received_apart(chunk: int, ranks: int, device_type: str) -> int:
    """The host's transport receives each other rank's term apart, the first into the sum itself."""
    return chunk * max(ranks - 2, 0) if device_type == "cpu" else 0


def pool_bytes(events: Iterable[tuple[object, int]]) -> int:
    """The size at which the runtime's pool settles, if every step repeats these events.

    An event is an owner with the size that it takes, or with zero when it gives all back. The pool
    hands out its smallest idle buffer that fits, or else outgrows its largest, and never shrinks.
    """
    events = list(events)
    idle: list[int] = []
    while True:
        before, taken = sorted(idle), dict[object, list[int]]()
        for owner, size in events:
            if not size:
                idle += taken.pop(owner, ())
                continue
            found = min((b for b in idle if b >= size), default=max(idle, default=0))
            if idle:
                idle.remove(found)
            taken.setdefault(owner, []).append(max(found, size))
        idle += [size for sizes in taken.values() for size in sizes]
        if sorted(idle) == before:
            return sum(idle)
