"""What is captured and what runs eagerly, how often, and what `explain` says of it."""

import inspect
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from architectures import llama, text
from ranks import on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_same_weights,
    assert_trains_alike,
    bytes_moved,
    capture,
    data,
    pair,
    rank,
    square_loss,
)
from torch import nn

import shardpass
from shardpass import ShardpassError
from shardpass.passes import ops


def captures(model):
    return model._shardpass.compiler.captures


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


class BreakInLoop(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            x = x / max(x.abs().max().item(), 1.0)
        return self.head(x)


@pytest.mark.slow
@on_ranks(2, 3)
def test_twelve_blocks_with_a_break_in_their_loop_share_one_graph():
    model, reference = pair(BreakInLoop(depth=12))
    assert_trains_alike(model, reference, square_loss)
    assert captures(model) <= 2  # the first block's input needs no gradient
    report = shardpass.explain(model)
    regions = report.graphs[0].graph.find_nodes(op="call_module")
    assert [ops.units_of(node) for node in regions] == [(f"blocks.{n}",) for n in range(12)]
    place = f"{__file__}:{line_of(BreakInLoop.forward, '.item()')}"
    assert any(
        place in region.reason and "item" in region.reason for region in report.eager_regions
    )
    assert "head" in [region.module for region in report.eager_regions]


@on_ranks(2)
def test_one_block_that_branches_leaves_the_others_in_graphs():
    model = Stack()
    model.blocks[1] = BreakingBlock()
    model, reference = pair(model)
    assert_trains_alike(model, reference, square_loss)
    report = shardpass.explain(model)
    line = line_of(BreakingBlock.forward, "if hidden")
    (region,) = [region for region in report.eager_regions if region.module == "blocks.1"]
    assert f"reference.py:{line}: Data-dependent" in region.reason
    in_graphs = {
        u for n in report.graphs[0].graph.find_nodes(op="call_module") for u in ops.units_of(n)
    }
    assert in_graphs >= {"blocks.0", "blocks.2"}


@on_ranks(2)
def test_fullgraph_raises_instead():
    assert_trains_alike(*pair(Stack(), fullgraph=True), square_loss, steps=1)
    with pytest.raises(ShardpassError, match=r"(?s)fullgraph=True.*Data-dependent"):
        square_loss(shardpass.shard_compile(Stack(block=BreakingBlock), fullgraph=True), 0)
    with pytest.raises(ShardpassError, match="writes to a weight"):
        shardpass.shard_compile(nn.Embedding(4, 2, max_norm=1), fullgraph=True)(torch.tensor([1]))
    with capture("eager"), pytest.raises(ShardpassError, match="fullgraph=True"):
        square_loss(shardpass.shard_compile(Stack(), fullgraph=True), 0)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@on_ranks(2)
def test_past_the_recompile_limit_it_trains_eagerly():
    with mock.patch("shardpass.capture.compat.RECOMPILE_LIMIT", 2):
        model, reference = pair(Counting())
        run = lambda m, step: m(data(4, WIDTH, step=step)).sin().mean() / 9  # noqa: E731
        assert_trains_alike(model, reference, run, steps=10)
    assert any("recompile limit" in r.reason for r in shardpass.explain(model).eager_regions)


@pytest.mark.slow
@on_ranks(2)
def test_lengths_that_change_compile_twice():
    model, reference = pair(llama(num_hidden_layers=1))
    run = lambda m, step: m(**text(step, 4 + step * (1 + rank()))).loss  # noqa: E731
    assert_trains_alike(model, reference, run, steps=5)
    assert captures(model) == 2


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(2)
def test_one_graph_serves_all_blocks_of_a_deep_model(checkpointing):
    model = llama(num_hidden_layers=18, use_cache=False)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model, reference = pair(model)
    assert_trains_alike(model, reference, lambda m, step: m(**text(step)).loss, steps=2)
    assert captures(model) == 4  # embedding, block, norm, head
    losses = []
    forward, _ = bytes_moved(model, lambda: losses.append(model(**text(0)).loss))
    assert forward == sum(-(-len(p) // 2) * p[0].numel() * 4 for p in reference.parameters())
    assert bytes_moved(model, losses[0].backward)[0] <= forward


class OverPositions(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


@on_ranks(2)
def test_a_batch_norm_of_a_transposed_tensor():
    layers = nn.Linear(WIDTH, 4), OverPositions(4), nn.Linear(4, 2)
    model, reference = pair(nn.Sequential(*layers), fullgraph=True)
    assert_trains_alike(model, reference, lambda m, i: m(data(2, 5, WIDTH)).square().mean(), 1)


@on_ranks(2)
def test_explain_before_training_shows_what_will_run_and_changes_nothing():
    model = nn.Sequential(Counting(), nn.BatchNorm1d(WIDTH), nn.Dropout(), Stack())
    model, reference = pair(model)
    x = data(4, WIDTH)
    if rank() == 0:
        assert "No call yet" in str(shardpass.explain(model))
        with pytest.raises(ShardpassError, match="on these example inputs"):
            shardpass.explain(model, args=(x[:, :2],))
    planned = shardpass.explain(model, args=(x,))
    assert model[0].calls == 0
    assert_same_weights(model, reference)
    model(x).sum().backward()
    assert [g.code for g in planned.graphs] == [g.code for g in shardpass.explain(model).graphs]


@on_ranks(2)
def test_explain_with_inputs_stops_where_values_are_needed():
    model = shardpass.shard_compile(Stack(block=BreakingBlock))
    report = shardpass.explain(model, args=(data(4, WIDTH),))
    assert any("needs real values" in region.reason for region in report.eager_regions)


@on_ranks(2)
def test_the_report_holds_the_graphs_that_run():
    model = shardpass.shard_compile(Stack(), policy="blocks.*", reshard_after_forward=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SHARDPASS_DUMP=folder),
    ):
        square_loss(model, 0).backward()
        dumps = [
            sorted(graph.glob("[0-9]*"))
            for graph in sorted(Path(folder, f"rank{rank()}").iterdir())
        ]
        assert "all_gather" not in dumps[0][0].read_text()
        assert "reduce_scatter" in dumps[-1][-1].read_text()
    report = shardpass.explain(model)
    assert "blocks.1: addmm x2" in str(report)
    assert "torch.ops.aten.addmm" in report.format(full=True)
    assert json.loads(report.to_json())["units"][1]["params"][0] == "blocks.0.up.weight"

    forward, backward = report.graphs
    assert all(word in backward.code for word in ("all_gather", "wait", "free", "reduce_scatter"))
    ops.find(forward.region_0.graph, torch.ops.aten.tanh.default)[
        0
    ].target = torch.ops.aten.sin.default
    before = square_loss(model, 0)
    forward.region_0.recompile()
    assert square_loss(model, 0) != before


@on_ranks(2)
def test_explain_a_model_that_is_still_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(Block(), nn.BatchNorm1d(WIDTH))
    report = shardpass.explain(shardpass.shard_compile(model), args=(data(4, WIDTH),))
    assert len(report.graphs) == 2 and model[1].running_mean.is_meta
