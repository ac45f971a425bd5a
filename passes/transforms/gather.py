"""Gather whole weights just before their first reader, and free them after their last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from shardpass.passes.ir import ops
from shardpass.passes.ir.modules import is_within
from shardpass.passes.ir.plan import Context, PackedWeight, Plan, Unit


def insert_gathers(graph: fx.Graph, context: Context) -> None:
    """One gather for each run of readers of a unit, of the weights that they read."""
    to_reclaim = set(context.kept if context.phase == "backward" else ())
    for unit, readers in _runs_of_readers(graph, context):
        read = {name for reader in readers for name in ops.weights_of(reader)}
        names = tuple(name for name in context.plan.by_name[unit].params if name in read)
        start = ops.reclaim if unit in to_reclaim else ops.all_gather
        to_reclaim.discard(unit)
        with graph.inserting_before(readers[0]):
            handle = ops.insert(graph, start, unit, unit, names)
            handle.kwargs = _on_the_way(context.plan.by_name[unit], names)
            wholes = ops.insert(graph, ops.wait, unit, handle)
        for reader in readers:
            reader.args = (*reader.args, wholes)


def insert_frees(graph: fx.Graph, context: Context) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    to_carry = set(context.plan.carried if context.phase == "backward" else ())
    for handle in reversed(ops.find(graph, *ops.GATHERS)):
        (wholes,), unit = handle.users, ops.unit_of(handle)
        is_kept = unit in context.kept and context.phase == "forward"
        with graph.inserting_after(max(wholes.users, key=position.__getitem__)):
            release = ops.insert(graph, ops.keep if is_kept else ops.free, unit, handle)
        if unit in to_carry:
            to_carry.remove(unit)
            release.kwargs = {"unless_accumulating": True}


def choose_kept(
    in_forward: Sequence[str], in_backward: Sequence[str], plan: Plan
) -> frozenset[str]:
    """The units that stay gathered between a forward and a backward that read these weights."""
    read, unknown = plan.group(in_forward), plan.group(set(in_backward) - set(in_forward))
    again = [unit for unit in plan.group(in_backward) if unit not in unknown]
    options = {unit: plan.by_name[unit].options.reshard_after_forward for unit in again}
    kept = {unit for unit, reshard in options.items() if reshard is False}
    # A call that spans the model ends with the unit that backward needs first: freeing that one
    # would not lower the peak. A call of a single block cannot know that it is the last.
    spans_model = len(read) > max(2, len({unit.travels_as for unit in plan.units}) // 2)
    if spans_model and again and options[again[0]] is None:
        kept.add(again[0])
    return frozenset(kept)


def _runs_of_readers(graph: fx.Graph, context: Context) -> list[tuple[str, list[fx.Node]]]:
    nodes = ops.compute_nodes(graph)
    reads = [context.plan.group(ops.weights_of(node)) for node in nodes]
    runs: list[tuple[str, list[fx.Node]]] = []
    latest: dict[str, tuple[int, list[fx.Node]]] = {}

    def stays(unit: str, earlier: int, later: int) -> bool:
        """Within one graph, around its own inner units as in FSDP, or across one other unit."""
        is_kept = unit in context.kept and context.phase == "forward"
        if is_kept or nodes[earlier].meta["piece"] == nodes[later].meta["piece"]:
            return True
        others = {other for read in reads[earlier + 1 : later] for other in read}
        return len(others) < 2 or all(is_within(other, unit) for other in others)

    for index, node in enumerate(nodes):
        for unit in reads[index]:
            if unit in latest and stays(unit, latest[unit][0], index):
                readers = latest[unit][1]
            else:
                runs.append((unit, readers := []))
            readers.append(node)
            latest[unit] = index, readers
    return runs


def _on_the_way(unit: Unit, names: Sequence[str]) -> dict[str, Any]:
    """A cast, or a copy from the host, is the same copy that fills the collective's buffer."""
    weights = [weight for weight in unit.weights if weight.name in names]
    cast = {unit.dtype_of(weight) for weight in weights if unit.dtype_of(weight) != weight.dtype}
    packers = sorted({w.subclass for w in weights if isinstance(w, PackedWeight)})
    steps = {
        "from_host": unit.options.offload,
        "cast_to": cast and cast.pop(),
        "packed_by": ", ".join(packers),
    }
    return {key: value for key, value in steps.items() if value}
