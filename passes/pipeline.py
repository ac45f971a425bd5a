"""The compiler, from one screen: the passes in order, and what holds after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

from torch import fx

from shardpass.errors import ShardpassError
from shardpass.runtime.shards import split_name

from . import verify
from .ir.modules import is_within
from .ir.plan import Context, Plan, Recompute
from .ir.recording import EXCHANGE, LOOKUP, REGION, VOTE, Compute, GraphCall, Site
from .ir.region import Chunking, CutGraph, Program, Region, RegionContext
from .transforms.activations import move_activations
from .transforms.attention import remake_attention_scores, tile_attention
from .transforms.cut import cut_regions
from .transforms.fuse import group_for_fusion
from .transforms.gather import insert_frees, insert_gathers
from .transforms.ignored_rows import skip_ignored_rows
from .transforms.lookups import look_up_rows, may_travel_by_rows
from .transforms.loss import chunk_loss
from .transforms.protect import copy_escaping_weights
from .transforms.prune import prune_backward
from .transforms.recompute import recompute, recomputing_unit
from .transforms.reduce import insert_accumulates, insert_all_reduces, insert_reduces
from .transforms.schedule import delay_reduce_waits, prefetch_gathers
from .transforms.simplify import simplify
from .transforms.stretches import tile_stretches
from .transforms.zero_rows import last_block, skip_zero_rows

StepPass = Callable[[fx.Graph, Context], Any]
Observer = Callable[[str, fx.Graph], None]


class Pass(NamedTuple):
    run: StepPass
    #: Rules that hold once this pass has run. They are checked after it and all later passes.
    provides: tuple[verify.Rule, ...] = ()


#: On a trace's forward and backward. They run once for all like blocks.
REGION_PASSES = [
    skip_ignored_rows,
    chunk_loss,
    remake_attention_scores,
    recompute,
    tile_attention,
    prune_backward,
    look_up_rows,
    tile_stretches,
    simplify,
    skip_zero_rows,
    copy_escaping_weights,
    cut_regions,
    group_for_fusion,
]

#: On the forward and the backward step graph. The user's passes follow.
STEP_PASSES = [
    Pass(insert_gathers, (verify.collectives_are_waited_on_once, verify.weights_come_from_gathers)),
    Pass(insert_frees, (verify.weights_are_freed_once_after_their_last_reader,)),
    Pass(insert_reduces, (verify.gradients_are_reduced_once, verify.one_reduce_is_in_flight)),
    Pass(prefetch_gathers),
    Pass(delay_reduce_waits),
    Pass(move_activations),
    Pass(insert_all_reduces, (verify.replicas_are_averaged_once,)),
    Pass(insert_accumulates, (verify.gradients_are_accumulated_once,)),
]


#: The passes that only save memory or time, and so may be turned off by name. A graph cannot run
#: without the others.
OPTIONAL = (
    *(skip_ignored_rows, skip_zero_rows, look_up_rows, simplify),
    *(chunk_loss, remake_attention_scores, recompute, tile_attention, tile_stretches),
    *(group_for_fusion, prefetch_gathers, delay_reduce_waits, move_activations),
)


def step_passes(plan: Plan, users: Sequence[StepPass] = ()) -> list[Pass]:
    passes = (*STEP_PASSES, *map(Pass, users))
    return [each for each in passes if name_of(each.run) not in plan.disabled]


def run_step_passes(
    graph: fx.Graph,
    context: Context,
    users: Sequence[StepPass] = (),
    observe: Observer | None = None,
) -> None:
    """Rewrite a step graph in place. `observe` sees it before the passes and after each."""
    rules: list[verify.Rule] = [
        verify.keywords_are_obeyed,
        verify.nodes_are_well_formed,
        verify.compute_keeps_its_order,
    ]
    if observe:
        observe("recorded", graph)
    for run, provides in step_passes(context.plan, users):
        name = name_of(run)
        try:
            run(graph, context)
        except Exception as error:
            raise ShardpassError(
                f"The pass {name} raised {type(error).__name__} on the {context.phase} step "
                f"graph: {error}"
            ) from error
        if observe:
            observe(name, graph)
        rules += provides
        verify.verify(graph, context, rules, after=name)


def name_of(run: Any) -> str:
    function = getattr(run, "func", run)  # a partial has no name of its own
    return getattr(function, "__name__", type(function).__name__)


class BoundRegion(NamedTuple):
    region: Region
    compute: Compute


class Bound(NamedTuple):
    """A captured call under a plan: its regions, with the weights named."""

    program: Program
    cut: CutGraph
    regions: list[BoundRegion]
    #: What its compute nodes do, in their order.
    computes: list[Compute]
    #: If it sends tokens: the vote that comes first, and all that the ranks must have in common.
    vote: Compute | None
    claim: str


def bind(call: GraphCall, plan: Plan) -> Bound:
    if (bound := plan.bound.get(call)) is None:
        bound = plan.bound[replace(call, sizes=())] = _bind(call, plan)
    return bound


def _bind(call: GraphCall, plan: Plan) -> Bound:
    program, names = _program(call, plan), call.site.names
    cut = program.backward if call.is_backward else program.forward
    assert cut is not None
    regions = []
    for region in cut.regions:
        reads = tuple(names[at] for at in sorted(region.reads))
        gradients = tuple(names[at] for at in region.gradients if names[at] not in call.shared)
        compute = Compute(REGION, reads, gradients)
        if region.exchange and "table" in region.exchange.meta:
            compute = compute._replace(kind=LOOKUP, table=names[region.exchange.meta["table"]])
        elif region.exchange:
            experts = plan.home[names[region.exchange.meta["experts"]]].agreed_as
            compute = compute._replace(kind=EXCHANGE, experts=experts)
        regions.append(BoundRegion(region, compute))
    vote, claim = _vote_on(regions, call.site, plan)
    computes = [*filter(None, [vote]), *(region.compute for region in regions)]
    return Bound(program, cut, regions, computes, vote, claim)


def _vote_on(regions: Sequence[BoundRegion], site: Site, plan: Plan) -> tuple[Compute | None, str]:
    exchanges = [
        (r.compute.experts, r.region.exchange)
        for r in regions
        if r.region.exchange and not r.compute.table
    ]
    if not exchanges and site.captured.ranks == 1:
        return None, ""
    first = exchanges[0][0] if exchanges else plan.home[site.weights[0]].agreed_as
    sent = [(unit, name_of(node.target), node.meta["work"]) for unit, node in exchanges]
    # A rank works for the others' tokens too, so it must not have pruned what they need.
    made = sorted(site.names[at] for each in regions for at in each.region.gradients)
    return Compute(VOTE, experts=first), str(crc32(repr((sent, made)).encode()))


def recompute_options(site: Site, plan: Plan, only_the_users: bool = False) -> dict[str, Recompute]:
    """Each unit's option, by its name from the traced module. "" stands for the units around it."""
    options = {
        unit.name: None
        if only_the_users and "recompute" in unit.decided
        else unit.options.recompute
        for unit in plan.near(site.module)
    }
    inner = {
        name[len(site.module) :].lstrip("."): option
        for name, option in options.items()
        if is_within(name, site.module)
    }
    around = recomputing_unit(site.module, options)
    return {**inner, "": None if around is None else options[around]}


def _seen_from(site: Site, modules: Sequence[str]) -> tuple[str, ...]:
    """Those that meet the traced module, by their names from it. "" stands for all of it."""
    if any(is_within(site.module, name) for name in modules):
        return ("",)
    return tuple(n[len(site.module) :].lstrip(".") for n in modules if is_within(n, site.module))


def _resending_units(site: Site, plan: Plan) -> tuple[str, ...]:
    if site.captured.ranks == 1 and all(split_name(name)[1] == 1 for name in site.weights):
        return ()
    options = recompute_options(site, plan, only_the_users=True)
    return tuple(unit for unit, option in options.items() if option is True)


def _program(call: GraphCall, plan: Plan) -> Program:
    captured, numbers = call.site.captured, dict[str, int]()
    options = recompute_options(call.site, plan, only_the_users=call.is_checkpointed)
    context = RegionContext(
        tuple(
            (at, numbers.setdefault(plan.home[name].name, len(numbers)))
            for at, name in call.site.names.items()
        ),
        tuple(options.items()) if any(options.values()) else (),
        # Pruning leaves forward as it is, so that shares the program of the likely backward.
        call.absent if call.is_backward else captured.likely_absent,
        call.unwanted,
        captured.operators,
        captured.is_compiled,
        # An eager checkpoint's recompute may run under another plan, and must save the same.
        Chunking(captured.likely_absent, plan.defers_above)
        if plan.chunks_loss and not call.is_checkpointed
        else None,
        _seen_from(call.site, [u.name for u in plan.near(call.site.module) if u.options.in_tiles]),
        _resending_units(call.site, plan),
        plan.remakes_scores and not call.is_checkpointed,
        plan.tiles_attention and not call.is_checkpointed,
        captured.likely_absent if plan.skips_rows and not call.is_checkpointed else None,
        frozenset(at for at, name in call.site.names.items() if may_travel_by_rows(name, plan))
        - call.outgrown,
        plan.world_size,
        _seen_from(call.site, last_block(plan)) if plan.skips_rows else (),
    )
    key = context, plan.disabled
    program = captured.programs.get(key)
    if program is None:
        graphs = captured.graphs.copy()
        for run in REGION_PASSES:
            if name_of(run) not in plan.disabled:
                run(graphs, context)
        program = captured.programs[key] = Program(graphs, call.site.names)
    return program
