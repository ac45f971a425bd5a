"""What a collective moves, and the buffers that it takes, by the runtime's own layouts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from shardpass.passes.ir.plan import PackedWeight, Plan, Unit, Weight
from shardpass.runtime.collectives import experts
from shardpass.runtime.collectives.layouts import Form, layout_of
from shardpass.runtime.collectives.overlaps import Overlaps, overlaps_in
from shardpass.runtime.shards import after_cast, holders, padded_shape
from shardpass.runtime.transport.backends import GlooTransport
from shardpass.runtime.transport.buffers import Piece, aligned_sizes

_SCALE_BYTES = 4


class Traffic(NamedTuple):
    #: The bytes of one rank's share, and those that it receives from the others.
    chunk: int
    received: int
    #: The sizes of the buffers that it holds: a gather until its free, a reduce until its wait.
    buffers: tuple[int, ...]
    #: Unsharded gradients that are sent from where they lie, and so live until the wait.
    sent_in_place: tuple[str, ...] = ()
    #: The buffers that a gather holds only until its wait, and one that it takes there.
    wire: tuple[int, ...] = ()
    late: int = 0
    #: The bytes of float8's scales, which a rank receives first, in a collective of their own.
    scales: int = 0


def shard_bytes(weight: Weight, world_size: int) -> int:
    return weight.chunk(world_size) * weight.dtype.itemsize


def unsharded_bytes(name: str, plan: Plan) -> int:
    unit, weight = _find(name, plan)
    return weight.gathered_numel * unit.dtype_of(weight).itemsize


def summed_bytes(name: str, plan: Plan) -> int:
    """Of an unsharded gradient, in the dtype of its reduce."""
    unit, weight = _find(name, plan)
    return weight.gathered_numel * after_cast(unit.dtype_of(weight), unit.sum_in).itemsize


def _find(name: str, plan: Plan) -> tuple[Unit, Weight]:
    unit = plan.home[name]
    return unit, unit.weights[unit.params.index(name)]


def of_gather(
    unit: Unit, names: Collection[str], ranks: int, cast_to: torch.dtype | None
) -> Traffic:
    def form(weight: Weight) -> Form:
        return _form(weight, unit, ranks, after_cast(weight.dtype, cast_to))

    plain, stacked, float8 = _sorted(unit, names, packs=True)
    layout = layout_of(tuple(map(form, plain)), ranks)
    narrow = sum(weight.chunk(ranks) for weight in float8)
    chunk, received = layout.chunk + narrow, layout.received + narrow * (ranks - 1)
    parts = 0
    for weight in stacked:
        own = form(weight)
        chunk += weight.chunk(ranks) * own.wire.itemsize
        received += exchanged(weight, ranks) * own.wire.itemsize
        is_ready = own.wire == weight.dtype and not unit.options.offload
        # Where experts do not divide evenly, the last rank pads its own.
        parts += max(
            _bytes(experts.gather_pieces(*_of_rank(weight, own, ranks, rank), rank, is_ready))
            for rank in (0, ranks - 1)
        )
    widened = _bytes([(weight.numel, unit.dtype_of(weight)) for weight in float8])
    tables, late = _bytes(layout.gather_pieces), _bytes(layout.late_pieces)
    packed = _bytes([(ranks * weight.chunk(ranks), torch.uint8) for weight in float8])
    buffers, wire = (0 if late else tables, widened, parts), (tables if late else 0, packed)
    scales = _SCALE_BYTES * len(float8) * (ranks - 1)
    return Traffic(chunk, received, buffers, wire=wire, late=late, scales=scales)


def of_reduce(
    unit: Unit,
    names: Collection[str],
    ranks: int,
    sum_in: torch.dtype | None,
    strided: Collection[str] = (),
    device_type: str = "",
) -> Traffic:
    """`strided` has the weights whose gradients are not contiguous."""

    def form(weight: Weight) -> Form:
        return _form(weight, unit, ranks, after_cast(unit.dtype_of(weight), sum_in))

    plain, stacked, _ = _sorted(unit, names, packs=False)
    layout = layout_of(tuple(map(form, plain)), ranks)
    in_place = layout.sent_in_place([weight.name not in strided for weight in plain])
    tables = [table for table, is_sent in zip(layout.tables, in_place, strict=True) if is_sent]
    chunk, received, parts = layout.chunk, layout.received, 0
    for weight in stacked:
        own, overlaps = _of_rank(weight, form(weight), ranks, 0)
        chunk += weight.chunk(ranks) * own.wire.itemsize
        received += sum(each.numel for each in overlaps.as_owner if each.peer) * own.wire.itemsize
        parts += _bytes(experts.reduce_pieces(own, overlaps, 0))
    scratch = scratch_bytes(layout.chunk, ranks, device_type)
    return Traffic(
        chunk,
        received,
        (_bytes(layout.reduce_pieces(in_place)), scratch, parts),
        tuple(plain[table.columns[0].position].name for table in tables),
    )


def exchanged(weight: Weight, world_size: int) -> int:
    """The elements of the first rank's experts that others keep."""
    return sum(each.numel for each in _overlaps(weight, world_size, 0).as_holder if each.peer)


def scratch_bytes(chunk: int, ranks: int, device_type: str) -> int:
    """What the transport takes for a sum of this many bytes. A device's library has its own."""
    is_gloo = device_type == "cpu"
    return _bytes(GlooTransport.scratch([(chunk, torch.uint8)], ranks)) if is_gloo else 0


def _sorted(
    unit: Unit, names: Collection[str], packs: bool
) -> tuple[list[Weight], list[Weight], list[Weight]]:
    """Those that lie in tables, those of which a rank has some experts, and float8 ones."""
    plain, stacked, float8, wanted = [], [], list[Weight](), set(names)
    for weight in unit.weights:
        if weight.name not in wanted:
            continue
        if weight.parts > 1:
            stacked.append(weight)
        elif packs and isinstance(weight, PackedWeight) and weight.is_float8:
            float8.append(weight)
        else:
            plain.append(weight)
    return plain, stacked, float8


def _form(weight: Weight, unit: Unit, ranks: int, wire: torch.dtype) -> Form:
    """On the first rank, whose shard is the largest."""
    shape = weight.shape if weight.parts == 1 else padded_shape(weight.shape, 0, weight.parts)
    own = padded_shape(weight.shape, weight.dim, ranks)
    return Form(shape, own, weight.dim, wire, unit.dtype_of(weight))


def _of_rank(weight: Weight, form: Form, ranks: int, rank: int) -> tuple[Form, Overlaps]:
    dim, own = weight.dim, list(form.own_shape)
    own[dim] = len(range(weight.shape[dim])[rank * own[dim] : (rank + 1) * own[dim]])
    return form._replace(own_shape=tuple(own)), _overlaps(weight, ranks, rank)


def _overlaps(weight: Weight, ranks: int, rank: int) -> Overlaps:
    return overlaps_in(weight.shape, weight.dim, holders(weight.parts, ranks), rank)


def _bytes(pieces: Sequence[Piece]) -> int:
    return sum(aligned_sizes(pieces))
