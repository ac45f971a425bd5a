"""Which small units share a collective."""

from dataclasses import replace
from functools import cache, partial

import pytest
import small_graphs
import torch
from small_graphs import UNITS, schedule, step_of

from shardpass.passes import ops
from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.plan import Plan, Unit, Weight
from shardpass.passes.planning.buckets import fill_buckets
from shardpass.passes.planning.budget import Search, required
from shardpass.passes.planning.split import split_units
from shardpass.runtime.consensus.agreement import GATHER, REDUCE, Request, grouped_differently

SLOW_TO_START = Hardware(link_latency=1e-2)
recording = cache(small_graphs.recording_of)
plan_of = partial(small_graphs.plan_of, may_regroup=True)


def with_options(plan, name, **options):
    changed = replace(plan.by_name[name], options=replace(plan.by_name[name].options, **options))
    return replace(plan, units=tuple(changed if u.name == name else u for u in plan.units))


def run_under(plan):
    return step_of(recording(), plan)


def fastest(plan, budget=2**30, hardware=SLOW_TO_START):
    return Search(recording(), plan, hardware, run_under, budget).fastest()


def needed(plan):
    return required(run_under(plan).peak(recording()))


def test_a_bucket_is_one_collective_that_takes_less_time_and_more_memory():
    plain = plan_of(reshard_after_forward=True)
    paired = fill_buckets(plain, [UNITS], 2)
    run = run_under(paired)
    assert (
        schedule(run.forward, *ops.GATHERS, ops.reduce_scatter) == "all_gather:a..b all_gather:c..d"
    )
    assert schedule(run.backward, ops.reduce_scatter) == "reduce_scatter:c..d reduce_scatter:a..b"
    gathered = [ops.weights_of(node) for node in ops.find(run.backward, ops.all_gather)]
    assert gathered == [("c.weight", "d.weight"), ("b.weight",)]
    before, after = (run_under(p).timeline(recording(), SLOW_TO_START) for p in (plain, paired))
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
    assert not fastest(plan_of(may_regroup=False)).buckets
    assert not fastest(plan_of(prefetch=1)).buckets
    for option in ({"offload": True}, {"reshard_after_forward": True}, {"prefetch": 1}):
        assert list(fastest(with_options(plan_of(), "b", **option)).buckets) == ["c..d"]


def test_a_bucket_stops_at_its_most_bytes():
    assert list(fill_buckets(plan_of(), [UNITS], 4, most_bytes=100).buckets) == ["a..c"]


def test_only_another_grouping_of_a_weight_counts_as_differing():
    bucket = Request(GATHER, model="m", unit="a..b", names=("a.weight", "b.weight"))
    alone = bucket._replace(unit="b", names=("b.weight",))
    assert grouped_differently([bucket, alone]) == {"m"}
    assert not grouped_differently([bucket, bucket._replace(kind=REDUCE, names=("a.weight",))])
    assert not grouped_differently([bucket, alone._replace(model="other")])


def test_parts_have_unique_names_where_a_layers_weight_is_tied_elsewhere():
    def unit(name, *weights):
        return Unit(name, tuple(Weight(each, (4, 4), torch.float32) for each in weights))

    units = unit("", "a.x.bias", "b.x.bias"), unit("a", "a.x.weight", "a.y.weight", "a.z.weight")
    assert [part.name for part in split_units(Plan(units)).units] == ["", "a", "a.y", "a.z"]
