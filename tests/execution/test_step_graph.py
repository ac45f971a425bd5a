"""One pair of step graphs at any depth: it is what runs, people can read it, and passes edit it."""

import re
import runpy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from architectures import llama, text
from ranks import on_ranks, slow
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_close,
    assert_no_buffer_is_held,
    assert_trains_alike,
    bytes_moved,
    data,
    link_of,
    pair,
    rank,
    square_loss,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass
from shardpass import ShardpassError, ir

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_pass.py"


def stack(depth, has_breaks):
    model = Stack(depth)
    if has_breaks:
        model.blocks[1] = BreakingBlock()
        model.blocks[depth // 2 - 1].up.register_forward_hook(
            torch.compiler.disable(lambda m, x, y: y * m.bias)
        )
    return model


def seen_by_the_transport(model, action):
    """The kind of each collective, and the elements that one rank puts into it."""
    seen, transport = [], link_of(model).transport

    def watch(kind):
        def start(tables, *rest):
            seen.append((kind, sum(table.shape[1] for table in tables)))
            return getattr(type(transport), kind)(transport, tables, *rest)

        return start

    with mock.patch.multiple(
        transport, all_gather=watch("all_gather"), reduce_scatter=watch("reduce_scatter")
    ):
        action()
    return seen


def shown_by_the_dump(model):
    rows = {name: -(-len(p) // 2) * p.shape[1:].numel() for name, p in model.named_parameters()}
    return [
        (node.target.__name__, sum(rows[name] for name in ir.weights_of(node)))
        for graph in shardpass.explain(model).graphs
        for node in graph.graph.nodes
        if node.target in (ir.all_gather, ir.reduce_scatter)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("has_breaks", [False, True])
@pytest.mark.parametrize("depth", [2, 32])
@on_ranks(2)
def test_the_transport_sees_the_collectives_of_the_dump_in_order(depth, has_breaks):
    for options in ({}, {"prefetch": 2}):
        torch.manual_seed(0)
        model, reference = pair(stack(depth, has_breaks), **options)
        assert_trains_alike(model, reference, square_loss, steps=1 + has_breaks)
        shown, group = shown_by_the_dump(model), model._shardpass.engine.group
        rounds = group.rounds
        assert seen_by_the_transport(model, lambda m=model: square_loss(m, 0).backward()) == shown
        assert group.rounds - rounds == 4
        report = shardpass.explain(model)
        assert len(report.graphs) == 2 and report.ran_as_planned
        assert ("Data-dependent" in report.graphs[0].code) == has_breaks
        model.zero_grad()
        assert_trains_alike(model, reference, square_loss, steps=1)


@pytest.mark.slow
@on_ranks(2)
def test_the_dump_of_a_deep_llama_is_short_and_shows_its_prefetching():
    model = llama(num_hidden_layers=32, use_cache=False)
    shardpass.shard_compile(model, policy=type(model.model.layers[0]), prefetch=2)
    model(**text(0)).loss.backward()
    report = shardpass.explain(model)
    dump = str(report)
    assert len(dump.splitlines()) < 100 and not report.ran_as_planned
    assert re.search(r"wait +model.layers.0 .*\n +all_gather +model.layers.2 ", dump)
    assert re.search(r"layers \d to 29: the same", dump)
    assert re.search(r"eager +modeling_llama.py:\d+: the loop over 32 blocks", dump)
    assert len(list(report.graphs[0].children())) == 4  # embedding, block, norm, head


def gather_everything_first(graph, context):
    start = next(iter(graph.nodes))
    for node in list(graph.nodes):
        if node.target is ir.all_gather and node is not start and context.phase == "forward":
            start.append(start := node)


def note_shapes(seen, graph, context):
    for node in list(graph.nodes):
        if (
            node.target is ir.wait
            and context.phase == "forward"
            and "blocks.1" in ir.units_of(node)
        ):
            with graph.inserting_after(node):
                graph.call_function(lambda w: seen.append(w["blocks.1.up.weight"].shape), (node,))


@pytest.mark.slow
@pytest.mark.parametrize("depth", [3, 18])
@on_ranks(2)
def test_a_pass_of_the_users_is_predicted_shown_and_run(depth):
    seen = []
    passes = [
        lambda graph, _: graph.eliminate_dead_code(),
        gather_everything_first,
        partial(note_shapes, seen),
    ]
    model, reference = pair(Stack(depth), policy=Block, passes=passes)
    planned = shardpass.explain(model, args=(data(4, WIDTH),))
    assert_trains_alike(model, reference, square_loss, steps=2)
    assert set(seen) == {(WIDTH + 4, WIDTH)}
    assert [g.code for g in planned.graphs] == [g.code for g in shardpass.explain(model).graphs]
    nodes = [
        n.target for n in planned.graphs[0].graph.nodes if n.target in (ir.all_gather, ir.wait)
    ]
    assert nodes == [ir.all_gather] * (depth + 1) + [ir.wait] * (depth + 1)
    shown = shown_by_the_dump(model)
    assert seen_by_the_transport(model, lambda: square_loss(model, 0).backward()) == shown
    plain = shardpass.shard_compile(Stack(depth), policy=Block)
    assert (
        planned.memory.gathered > shardpass.explain(plain, args=(data(4, WIDTH),)).memory.gathered
    )


def free_too_early(graph, context):
    if context.phase == "backward" and rank() == 1:
        free = next(node for node in graph.nodes if node.target is ir.free)
        next(user for user in free.args[0].users if user.target is ir.wait).append(free)


@pytest.mark.parametrize("depth", [3, 18])
@on_ranks(2)
def test_a_pass_that_frees_too_early_is_refused_by_the_first_call_on_every_rank(depth):
    model = shardpass.shard_compile(Stack(depth), passes=[free_too_early])
    for _ in range(2):
        with pytest.raises(ShardpassError, match=r"free_too_early .* after their last reader"):
            square_loss(model, 0)
    assert_no_buffer_is_held(model)


@on_ranks(2)
def test_bad_passes_are_refused_by_shard_compile():
    with pytest.raises(ShardpassError, match="a list of functions"):
        shardpass.shard_compile(Stack(), passes=free_too_early)
    with pytest.raises(ShardpassError, match=r"The ranks differ.*free_too_early"):
        shardpass.shard_compile(Stack(), passes=[free_too_early] * rank())


@on_ranks(2)
def test_the_examples_pass_gathers_the_head_early():
    gather_early = runpy.run_path(str(EXAMPLE))["gather_early"]
    model, reference = pair(Stack(5), policy=["blocks.*", "head"], passes=[gather_early("head", 3)])
    assert_trains_alike(model, reference, square_loss, steps=1)
    forward, _ = shardpass.explain(model).graphs
    order = [ir.units_of(n) for n in forward.graph.nodes if n.target is ir.all_gather]
    assert order.index(("head",)) < order.index(("blocks.4",))


class Synchronizing(Block):
    @torch.compiler.disable
    def synchronize(self, x):
        torch.distributed.barrier()
        return x

    def forward(self, x):
        return self.synchronize(super().forward(x))


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, slow("1GiB")])
@on_ranks(2)
def test_one_rank_may_retrace_around_the_models_own_collectives(budget):
    blocks = nn.Sequential(*(Synchronizing() for _ in range(3)))
    model, reference = pair(blocks, memory_budget=budget, timeout=30)

    def run(each, step):
        return each(data(4 + rank() * (step > 1), WIDTH, step=step)).square().mean()

    assert_trains_alike(model, reference, run, steps=4)


def narrow_the_wire(graph, context):
    for node in graph.nodes:
        if node.target is ir.all_gather:
            node.update_kwarg("cast_to", torch.bfloat16)
        elif node.target is ir.reduce_scatter:
            node.update_kwarg("sum_in", torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("has_breaks", [False, True])
@on_ranks(2)
def test_a_pass_sets_the_dtypes_on_the_wire_in_planned_and_unplanned_steps(has_breaks):
    model, reference = pair(stack(4, has_breaks), passes=[narrow_the_wire], policy=Block)
    with torch.no_grad():
        for param in reference.parameters():
            param.copy_(param.bfloat16())
    transport, dtypes, planned = link_of(model).transport, set(), set()

    def watch(kind):
        def start(tables, *rest):
            dtypes.update((kind, table.dtype) for table in tables)
            return getattr(type(transport), kind)(transport, tables, *rest)

        return start

    kinds = ("all_gather", "reduce_scatter")
    for skip in ([], [], [], [rank()]):
        losses = []
        for each in (model, reference):
            each.zero_grad()
            with mock.patch.multiple(transport, **{kind: watch(kind) for kind in kinds}):
                losses.append(each(data(4, WIDTH), skip).square().mean())
                losses[-1].backward()
        planned.add(shardpass.explain(model).ran_as_planned)
        assert_close(*losses)
        halves = [torch.empty_like(reference.head.bias, dtype=torch.bfloat16) for _ in range(2)]
        torch.distributed.all_gather(halves, reference.head.bias.grad.bfloat16())
        assert torch.equal(model.head.bias.grad.full_tensor(), (sum(halves) / 2).float())
    assert dtypes == {(kind, torch.bfloat16) for kind in kinds}
    assert planned == ({False, True} if has_breaks else {True})


@on_ranks(2)
def test_a_pass_that_drops_a_cast_sends_the_stored_dtype_for_the_same_result():
    def drop_casts(graph, context):
        for node in graph.find_nodes(op="call_function", target=ir.all_gather):
            node.kwargs = {}

    results = []
    for passes in ([], [drop_casts]):
        torch.manual_seed(0)
        precision = MixedPrecisionPolicy(torch.bfloat16)
        model = shardpass.shard_compile(Stack(), mixed_precision=precision, passes=passes)
        moved, _ = bytes_moved(model, lambda m=model: results.append(m(data(4, WIDTH))))
        results.append(moved)
    assert torch.equal(results[0], results[2]) and results[3] == 2 * results[1]


@on_ranks(2)
def test_a_write_to_a_weight_that_travelled_narrow_rounds_no_other_element():
    model, reference = pair(nn.Embedding(5, 4, max_norm=100.0), passes=[narrow_the_wire])
    model(torch.arange(3))
    assert torch.equal(model.weight.full_tensor(), reference.weight)
