"""What a report holds beside the plan: timeline, measured waits, DOT, and dry runs."""

import random
import shutil
import subprocess
import time
from collections import deque
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from ranks import DEVICE, on_ranks, pool
from reference import WIDTH, Block, Stack, both_modes, bytes_moved, capture, data, rank
from tensor_memory import Regression
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.fx.immutable_collections import immutable_dict
from torch.profiler import profile

import shardpass
from shardpass.passes.estimates.hardware import MACHINES, Hardware
from shardpass.passes.estimates.memory import peak_of


def step(model):
    model(data(4, WIDTH)).sum().backward()


@on_ranks(2)
def test_the_heading_counts_the_units():
    for policy, count in (([], "1 unit"), ("blocks.*", "3 units")):
        model = shardpass.shard_compile(Stack(depth=2), policy=policy)
        assert f" of weights in {count}, " in str(shardpass.explain(model))


@both_modes
@on_ranks(4)
def test_the_profiler_names_the_unit_of_each_collective(mode):
    mesh = init_device_mesh(DEVICE, (2, 2))
    model = shardpass.shard_compile(Stack(depth=2), policy="blocks.*", mesh=mesh)
    with capture(mode):
        step(model)
        assert not shardpass.explain(model).has_measured_waits
        with profile() as profiler:
            step(model)
    labels = {event.name for event in profiler.events() if event.name.startswith("shardpass::")}
    assert labels >= {
        f"shardpass::{prefix}{action}({unit})"
        for prefix in ("", "wait_")
        for action in ("all_gather", "reduce_scatter", "all_reduce")
        for unit in ("blocks.0", "blocks.1", "(root)")
    }


@on_ranks(2)
def test_the_unit_that_stalls_has_the_longest_measured_wait():
    model = shardpass.shard_compile(Stack(), policy="blocks.*", prefetch=0)
    step(model)
    engine = model._shardpass.engine
    start = engine.gather

    def late(request):
        time.sleep(1.0 if request.unit == "blocks.1" and rank() == 1 else 0)
        return start(request)

    engine.gather = late
    with profile():
        step(model)
    del engine.gather
    report = shardpass.explain(model)
    if rank() == 0:
        assert max(report.units, key=lambda unit: unit.measured_wait).name == "blocks.1"
        assert "planned\n  blocks.1 " in str(report)
    step(model)
    assert [unit.measured_wait for unit in shardpass.explain(model).units] == [None] * 4


@on_ranks(3)
def test_the_timeline_moves_the_bytes_that_the_runtime_moves():
    model = shardpass.shard_compile(Stack())
    step(model)
    gathered, reduced = bytes_moved(model, lambda: step(model))
    report = shardpass.explain(model)
    assert list(report.timeline.bytes_moved.values()) == [gathered, reduced, 0]
    assert len(report.timeline.ticks) == len(report.memory_course)
    assert peak_of(report.memory_course) == report.memory
    with torch.no_grad():
        model(data(4, WIDTH))
    assert (
        report.timeline.optimizer_seconds > shardpass.explain(model).timeline.optimizer_seconds == 0
    )


@on_ranks(2)
def test_prefetch_hides_a_link_only_behind_enough_compute():
    def timeline(prefetch, hardware):
        model = shardpass.shard_compile(Regression(3, 64), prefetch=prefetch)
        model._shardpass.runner.planner.hardware = hardware
        return shardpass.explain(model, args=(data(64, 64),)).timeline

    slow_compute = Hardware(flops_per_second=1e8)
    without, ahead = timeline(0, slow_compute), timeline(1, slow_compute)
    assert without.waits["blocks.1"] > 0 and "blocks.1" not in ahead.waits
    assert without.seconds - ahead.seconds == pytest.approx(without.exposed - ahead.exposed)
    slow_link = timeline(1, replace(slow_compute, link_bytes_per_second=1e3))
    assert slow_link.seconds == pytest.approx(sum(slow_link.bytes_moved.values()) / 1e3, rel=0.01)


def test_a_preset_is_slower_between_nodes():
    near, far = MACHINES["A100"].hardware(8), MACHINES["A100"].hardware(64)
    assert near.link_bytes_per_second > far.link_bytes_per_second
    assert near.link_latency < far.link_latency


NAME = 'a"b\\N &lt;<c>'


def dot_texts():
    model = nn.Sequential()
    model.add_module(NAME, Block())
    model.add_module("next", Block())
    step(shardpass.shard_compile(model, policy=Block))
    return [shardpass.explain(model).to_dot(full) for full in (False, True)]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz, which .ci/run installs")
def test_graphviz_draws_the_export_with_names_as_they_are():
    drawn = []
    for text in pool(2).run(dot_texts)[0]:
        command = ["dot", "-Tsvg"]
        svg = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
        drawn.append([" ".join(label.text.split()) for label in texts])
    assert f"free {NAME}" in drawn[0] and "Graph 2 of 2: backward" in drawn[0]
    assert len(drawn[1]) > len(drawn[0])


class Branching(Stack):
    """Eager code that asks for the values of its input, of positions and of a random number."""

    seen = torch.zeros(())

    def forward(self, x):
        self.seen.add_(1)
        x = x.add_(1)
        if x.isfinite().all() and torch.arange(3).sum() == 3 and torch.rand(()) < 2:
            x = super().forward(x)
        total = torch.zeros(())
        total += x.sum()
        return x if total > 0 else -x


@on_ranks(2)
def test_example_inputs_take_branches_on_values_that_no_weight_went_into():
    model = shardpass.shard_compile(Branching())
    x, state = torch.ones(2, WIDTH), torch.get_rng_state()
    report = shardpass.explain(model, args=(x,))
    assert sum(report.timeline.bytes_moved.values()) > 0
    assert "needs real values" in report.eager_regions[-1].reason and not report.is_complete
    assert report.eager_regions[-1].reason.startswith(f"{__file__}:")
    assert x.eq(1).all() and Branching.seen == 0 and torch.get_rng_state().equal(state)


class Meddling(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.config = immutable_dict(depth=1)
        self.recent, self.log, self.stats = deque(maxlen=2), {"all": []}, SimpleNamespace(calls=0)

    def forward(self, batch):
        self.blocks[0].up.weight.requires_grad_(False)
        self.head.weight.last_input = batch.x
        self.head.weight.register_hook(torch.neg)
        x = batch.x = super().forward(batch.x) * (random.random() + np.random.rand())
        self.recent.append(x)
        self.log["all"].append(x)
        self.stats.calls += 1
        return x


@on_ranks(2)
def test_example_inputs_leave_no_trace_of_what_a_forward_changes():
    def seed_and_draw(between):
        random.seed(0)
        np.random.seed(0)
        between()
        return random.random(), np.random.rand()

    model, x = shardpass.shard_compile(Meddling()), torch.ones(2, WIDTH, device="meta")
    batch = SimpleNamespace(x=x)
    drawn = seed_and_draw(lambda: shardpass.explain(model, args=(batch,)))
    assert drawn == seed_and_draw(lambda: None) and batch.x is x
    assert (model.config, model.log, model.stats.calls) == ({"depth": 1}, {"all": []}, 0)
    assert not model.recent and all(param.requires_grad for param in model.parameters())
    assert not hasattr(model.head.weight, "last_input") and not model.head.weight._backward_hooks


@on_ranks(2)
def test_recompute_for_the_whole_model_reaches_every_unit_but_the_root():
    model = shardpass.shard_compile(Stack(), policy="blocks.*", recompute=True)
    assert [u.options["recompute"] for u in shardpass.explain(model).units] == [False] + [True] * 3
