"""Small units that share a collective."""

from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from meshes import hybrid_mesh
from ranks import on_ranks, pool
from reference import assert_trains_alike, data, pair, rank
from tensor_memory import Regression, measure_training
from torch.autograd import DeviceType

import shardpass
from benchmarks.tensor_memory import pooled_bytes
from shardpass.passes.estimates.hardware import Hardware

SLOW_TO_START = Hardware(link_latency=1e-2)
NO_LATENCY = Hardware(link_latency=1e-12)
AMPLE = 2**30
WIDTH = 63


class Skipping(Regression):
    def forward(self, x, skip=()):
        return super(Regression, self).forward(x, skip).square().mean()


def sharded_pair(hardware=SLOW_TO_START, depth=4, **options):
    model, reference = pair(Skipping(depth, WIDTH), memory_budget=AMPLE, **options)
    model._shardpass.runner.planner.hardware = hardware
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
    events = profiler.profiler.kineto_results.events()
    # On a GPU each label is repeated on the device's timeline.
    labels = (event.name() for event in events if event.device_type() == DeviceType.CPU)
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
        with ours._shardpass.unsharded_weights() if model is ours else nullcontext():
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
    with patch("shardpass.runtime.negotiation.grouped_differently", return_value=set()):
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


@on_ranks(2)
def test_buckets_need_no_budget():
    model, reference = pair(Skipping(18, WIDTH))
    assert_trains_alike(model, reference, accumulate, steps=2)
    assert len(buckets_of(model)) == 5
    assert collectives_in_a_step(model)["reduce_scatter(blocks.4..blocks.7)"] == 1
