"""Gather unsharded weights just before their first reader, and free them after their last."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from shardpass.passes import ops
from shardpass.passes.ir.modules import is_within
from shardpass.passes.ir.plan import Context, Plan


def insert_gathers(graph: fx.Graph, context: Context) -> None:
    """One gather for each run of readers of a unit, of the weights that they read."""
    to_reclaim = set(context.kept if context.phase == "backward" else ())
    for unit, readers in _runs_of_readers(graph, context):
        read = {name for reader in readers for name in ops.weights_of(reader)}
        names = tuple(name for name in context.plan.by_name[unit].params if name in read)
        start = ops.reclaim if unit in to_reclaim else ops.all_gather
        to_reclaim.discard(unit)
        with graph.inserting_before(readers[0]):
            keywords = start.defaults(context.plan.by_name[unit], names)
            if start is ops.reclaim and unit in context.kept_as:  # a pass may have changed it
                keywords["cast_to"] = context.kept_as[unit].get("cast_to")
            handle = ops.insert(graph, start, unit, unit, names, **keywords)
            unsharded = ops.insert(graph, ops.wait, unit, handle)
        for reader in readers:
            reader.args = (*reader.args, unsharded)


def insert_frees(graph: fx.Graph, context: Context) -> None:
    to_carry = set(context.plan.carried if context.phase == "backward" else ())
    for handle in reversed(ops.find(graph, *ops.GATHERS)):
        (unsharded,), unit = handle.users, ops.unit_of(handle)
        is_kept = unit in context.kept and context.phase == "forward"
        reader = max(unsharded.users)
        with graph.inserting_after(reader):
            release = ops.insert(graph, ops.keep if is_kept else ops.free, unit, handle)
        if unit in to_carry:
            to_carry.remove(unit)
            release.kwargs = {"unless_accumulating": True}
        elif not (context.is_planned or is_kept) and _may_be_read_next(reader):
            release.kwargs = {"unless_read_next": True}


def _may_be_read_next(reader: fx.Node) -> bool:
    """As by a module that a loop calls. A reduce would rather have the buffer."""
    is_last = reader is ops.notes_of(reader.graph).order[-1]
    return is_last and not ops.stop_of(reader).compute.gradients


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
        if is_kept or ops.stop_of(nodes[earlier]).piece == ops.stop_of(nodes[later]).piece:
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
