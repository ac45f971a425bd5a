"""Small units that share a collective."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
from meshes import hybrid_mesh
from ranks import on_ranks, pool
from reference import assert_trains_alike, data, pair, rank
from tensor_memory import Regression, measure_training
from test_passes import NAMES, UNITS, context, halves_of, schedule

import shardpass
from benchmarks.tensor_memory import pooled_bytes
from shardpass.passes import verify
from shardpass.passes.errors import VerificationError
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.estimates.memory import Conditions, Run, predict_peak
from shardpass.passes.estimates.timeline import simulate
from shardpass.passes.ir import ops
from shardpass.passes.ir.plan import Context
from shardpass.passes.ir.sizes import Sizes
from shardpass.passes.pipeline import bind, choose_kept, names_read, run_passes
from shardpass.passes.planning.buckets import fill_buckets
from shardpass.passes.planning.budget import Search, required
from shardpass.runtime.consensus.agreement import GATHER, REDUCE, Request, grouped_differently

SLOW_TO_START = Hardware(link_latency=1e-2)
NO_LATENCY = Hardware(link_latency=1e-12)
CONDITIONS = Conditions(frozenset(NAMES.values()))
AMPLE = 2**30
WIDTH = 63

traced = cache(halves_of)


def plan_of(**options):
    return replace(context(**options).plan, may_regroup=True)


def with_options(plan, name, **options):
    changed = replace(plan.by_name[name], options=replace(plan.by_name[name].options, **options))
    return replace(plan, units=tuple(changed if u.name == name else u for u in plan.units))


def run_under(plan):
    halves = traced()
    kept = choose_kept(names_read(halves.forward, NAMES), names_read(halves.backward, NAMES), plan)
    forward, backward = bind(halves.forward, NAMES), bind(halves.backward, NAMES, is_backward=True)
    run_passes(forward, Context(plan, False, kept))
    run_passes(backward, Context(plan, True, kept))
    verify.verify_pair(forward, backward)
    return Run(forward, backward, 1, Sizes(halves.forward, {}))


def fastest(plan, budget=AMPLE, hardware=SLOW_TO_START):
    sizes = Sizes(traced().forward, {})
    return Search(traced(), NAMES, plan, sizes, hardware, CONDITIONS, run_under).fastest(budget)


def needed(plan):
    return required(predict_peak(plan, [run_under(plan)], CONDITIONS))


def test_a_bucket_is_one_collective_that_takes_less_time_and_more_memory():
    plain = plan_of(reshard_after_forward=True)
    paired = fill_buckets(plain, [UNITS], 2)
    run = run_under(paired)
    assert schedule(run.forward, *ops.STARTS) == "all_gather:a..b all_gather:c..d"
    assert schedule(run.backward, ops.reduce_scatter) == "reduce_scatter:c..d reduce_scatter:a..b"
    gathered = [ops.names_of(node) for node in ops.find(run.backward, ops.all_gather)]
    assert gathered == [("c.weight", "d.weight"), ("b.weight",)]
    before, after = (
        simulate(p, [run_under(p)], CONDITIONS, SLOW_TO_START) for p in (plain, paired)
    )
    assert after.bytes_moved == before.bytes_moved
    assert after.seconds == pytest.approx(6 * SLOW_TO_START.link_latency, rel=0.05)
    assert before.seconds == pytest.approx(11 * SLOW_TO_START.link_latency, rel=0.05)
    assert needed(paired) > needed(plain)


def test_buckets_grow_as_far_as_the_budget_allows():
    plan = plan_of(reshard_after_forward=True)
    found = []
    for size in (4, 2, 1):
        budget = needed(
            fill_buckets(plan_of(reshard_after_forward=True, prefetch=0), [UNITS], size)
        )
        found.append(fastest(plan, budget))
        assert needed(found[-1]) <= budget
    assert [list(each.buckets) for each in found] == [["a..d"], ["a..b", "c..d"], []]


@pytest.mark.parametrize(
    "hardware",
    [
        Hardware(link_bytes_per_second=1e3),  # the units are large for this link
        Hardware(memory_bytes_per_second=1e2),  # compute hides the latency
    ],
)
def test_no_bucket_where_it_would_gain_nothing(hardware):
    assert not fastest(plan_of(), hardware=hardware).buckets


def test_what_the_user_fixed_stays_out_of_buckets():
    assert not fastest(context().plan).buckets
    assert not fastest(plan_of(prefetch=1)).buckets
    for option in ({"offload": True}, {"reshard_after_forward": True}, {"prefetch": 1}):
        assert list(fastest(with_options(plan_of(), "b", **option)).buckets) == ["c..d"]


def test_the_verifier_knows_what_a_bucket_may_carry():
    plan = fill_buckets(plan_of(), [UNITS], 2)
    rules = [verify.collectives_carry_their_own_weights]
    forward = run_under(plan).forward
    with pytest.raises(VerificationError, match="'b' under options that are not its own"):
        verify.verify(forward, Context(with_options(plan, "b", offload=True)), rules, "a pass")
    ops.find(forward, ops.all_gather)[0].update_arg(1, "a")
    with pytest.raises(VerificationError, match=r"carries b\.bias, which travels in 'a\.\.b'"):
        verify.verify(forward, Context(plan), rules, "a pass")


def test_only_another_grouping_of_a_weight_counts_as_differing():
    bucket = Request(GATHER, model="m", unit="a..b", names=("a.weight", "b.weight"))
    alone = bucket._replace(unit="b", names=("b.weight",))
    assert grouped_differently([bucket, alone]) == {"m"}
    assert not grouped_differently([bucket, bucket._replace(kind=REDUCE, names=("a.weight",))])
    assert not grouped_differently([bucket, alone._replace(model="other")])


class Skipping(Regression):
    def forward(self, x, skip=()):
        return super(Regression, self).forward(x, skip).square().mean()


def sharded_pair(hardware=SLOW_TO_START, depth=4, **options):
    model, reference = pair(Skipping(depth, WIDTH), memory_budget=AMPLE, **options)
    model._shardpass.planner.hardware = hardware
    return model, reference


def loss(model, step=0, **kwargs):
    return model(data(4, WIDTH, step=step), **kwargs)


def accumulate(model, step, **kwargs):
    with getattr(model, "no_sync", nullcontext)():
        loss(model, step + 5, **kwargs).backward()
    return loss(model, step, **kwargs)


def buckets_of(model):
    return {unit.bucket for unit in shardpass.explain(model).units} - {None}


def collectives_in_a_step(model):
    with torch.profiler.profile() as profiler:
        loss(model).backward()
    model.zero_grad()
    labels = (event.name() for event in profiler.profiler.kineto_results.events())
    return Counter(
        label.removeprefix("shardpass::")
        for label in labels
        if label.startswith("shardpass::") and "wait" not in label
    )


@on_ranks(2)
def test_buckets_train_alike_and_are_reported():
    model, reference = sharded_pair(recompute=True)
    assert_trains_alike(model, reference, accumulate, steps=2)
    measured, report = measure_training(model, loss), shardpass.explain(model)
    assert report.peak_bytes == pytest.approx(measured, rel=0.02)
    assert report.memory.gathered == pytest.approx(pooled_bytes(model), rel=0.01)

    bucket = "blocks.0..blocks.3"
    assert collectives_in_a_step(model) == Counter(
        f"{kind}({unit})"
        for kind in ("all_gather", "reduce_scatter")
        for unit in (bucket, "(root)")
    )
    report = shardpass.explain(model)
    blocks = [unit for unit in report.units if unit.name]
    assert [(unit.bucket, len(unit.params)) for unit in blocks] == [(bucket, 4)] * 4
    assert all(u.options["recompute"] and u.measured_wait for u in blocks)
    assert not any(unit.options["reshard_after_forward"] for unit in blocks)
    assert sum(u.planned_wait for u in report.units) == pytest.approx(report.timeline.exposed)
    assert f"{bucket}  4 units" in str(report) and f"all_gather     {bucket}" in str(report)
    assert f"in bucket {bucket}" in report._repr_html_()


@on_ranks(2)
def test_a_bucket_with_a_weight_that_other_code_reads_too():
    def penalized(model, step):
        with ours._shardpass.whole_weights() if model is ours else nullcontext():
            return loss(model, step) + model.blocks[1].up.weight.square().sum()

    ours, reference = sharded_pair(depth=2)
    assert_trains_alike(ours, reference, penalized, steps=1)
    assert buckets_of(ours) == {"blocks.0..blocks.1"}


@pytest.mark.parametrize(("world_size", "cause"), [(2, "branch"), (4, "rates")])
def test_ranks_with_other_buckets_train_alike_and_then_give_them_up(world_size, cause):
    pool(world_size).run(train_apart, mesh_of=hybrid_mesh if world_size == 4 else None, cause=cause)


def train_apart(mesh_of, cause):
    has_none = cause == "rates" and rank() in (1, 2)
    hardware = NO_LATENCY if has_none else SLOW_TO_START
    model, reference = sharded_pair(hardware, depth=3, mesh=mesh_of and mesh_of())
    skip = (0,) if cause == "branch" and rank() else ()

    def run(each, step):
        return accumulate(each, step, skip=skip)

    # Were the ranks slower to notice, they would still have to get it right.
    with patch("shardpass.runtime.consensus.group.grouped_differently", return_value=set()):
        assert_trains_alike(model, reference, run, steps=1)
    assert buckets_of(model) == (set() if has_none else {f"blocks.{len(skip)}..blocks.2"})
    assert_trains_alike(model, reference, run, steps=2)
    assert not buckets_of(model)


@on_ranks(4)
def test_replicas_average_a_bucket_in_one_collective():
    model, reference = sharded_pair(depth=2, mesh=hybrid_mesh())
    assert_trains_alike(model, reference, accumulate, steps=2)
    counts = collectives_in_a_step(model)
    assert counts["all_reduce(blocks.0..blocks.1)"] == 1 and counts.total() == 6
    measured = measure_training(model, loss)
    assert shardpass.explain(model).peak_bytes == pytest.approx(measured, rel=0.01)
