"""Weights that are split on other dimensions than the first."""

import copy

import pytest
import torch
from meshes import dp_tp_mesh, hybrid_mesh
from ranks import on_ranks
from reference import (
    WIDTH,
    Stack,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    both_modes,
    bytes_moved,
    capture,
    data,
    pair,
    rank,
    seeded,
    square_loss,
)
from saved import LAYOUTS, Awkward, adam, assert_same, build, raises, snapshot, step
from tensor_memory import measure_training
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardpass
from shardpass.passes.ir.plan import Weight
from shardpass.sharding.placement import least_padded


def last(param):
    return Shard(-1)


@pytest.mark.parametrize(
    ("shape", "ranks", "expected"),
    [
        ((8, 28672, 4096), 8, 0),
        ((8, 28672, 4096), 64, 1),
        ((8, 28672, 4096), 6, 1),
        ((1, 197, 768), 256, 2),
        ((50257, 768), 512, 0),
        ((1, 4096), 2, 0),
        ((4096,), 2**16, 0),
        ((0, 5), 2, 0),
        ((), 2, 0),
    ],
)
def test_dimension_0_stays_unless_its_padding_matters(shape, ranks, expected):
    assert least_padded(Weight("w", shape, torch.float32), ranks) == expected


@both_modes
@on_ranks(3)
def test_uneven_and_empty_shards_train_and_clip_alike(mode):
    model, reference = pair(Awkward(hidden=2), shard_placement_fn=last)
    assert model.block.up.weight.placements == (Shard(1),)
    with capture(mode):
        assert_trains_alike(model, reference, square_loss, optimizer=adam)
        for each in (model, reference):
            square_loss(each, 5).backward()
    average_gradients(reference)
    stock = torch.nn.utils.clip_grad_norm_
    for clip, limit in ((stock, 0.1), (shardpass.clip_grad_norm_, 0.01)):
        assert_close(clip(model.parameters(), limit), stock(reference.parameters(), limit))
        assert_same_gradients(model, reference)


class Experts(nn.Module):
    def __init__(self, count=1, width=515):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width, 512) / 64)

    def forward(self, x):
        return (x @ self.weight.mT).tanh().square().mean()


@on_ranks(2, 3)
def test_few_experts_move_no_padding_and_their_peak_is_predicted():
    def loss(model, step=0):
        return model(data(4, 512, step=step))

    model, reference = pair(Experts(), reshard_after_forward=False)
    (placement,) = model.weight.placements
    assert_trains_alike(model, reference, loss, steps=2)
    assert placement.dim and f"weight: {placement.dim}" in str(shardpass.explain(model))
    assert max(bytes_moved(model, lambda: loss(model).backward())) < 0.7 * reference.weight.nbytes
    model.zero_grad()
    measured = measure_training(model, loss)
    assert shardpass.explain(model).peak_bytes == pytest.approx(measured, rel=0.05)


@on_ranks(3)
def test_writes_to_whole_weights_reach_the_shards():
    model, reference = pair(Stack(1), shard_placement_fn=last)
    for each in (model, reference):
        with shardpass.gathered(each, writeback=True), torch.no_grad():
            each.head.weight[1, 2:].mul_(3)
        each.blocks[0].up.weight.data[:, 4] = 1
    assert_same_weights(model, reference)


@on_ranks(4)
def test_on_a_hybrid_mesh():
    model, reference = pair(Stack(2), mesh=hybrid_mesh(), shard_placement_fn=last)
    assert model.head.weight.placements == (Replicate(), Shard(1))
    assert_trains_alike(model, reference, square_loss, steps=2)


@on_ranks(4)
def test_with_tensor_parallelism_the_layout_is_fsdp2s():
    def by_columns(param):
        return Shard(param.ndim - 1)

    mesh, reference = dp_tp_mesh(), Stack(1, width=8)
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    model, peer = (parallelize_module(copy.deepcopy(reference), mesh["tp"], plan) for _ in range(2))
    shardpass.shard_compile(model, mesh=mesh["dp"], shard_placement_fn=by_columns)
    fully_shard(peer, mesh=mesh["dp"], shard_placement_fn=by_columns)
    for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
        assert ours.placements == theirs.placements
        assert torch.equal(ours.to_local(), theirs.to_local())

    def run(each, step):
        return each(torch.randn(2, 3, 8, generator=seeded(step))[rank() // 2]).square().mean()

    assert_trains_alike(model, reference, run, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(4)
def test_a_checkpoint_loads_under_another_placement(layout, tmp_path):
    saved = build(steps=2, shard=LAYOUTS[layout])
    for placement in (last, None):  # from rows to columns, and back
        loaded = build(seed=1, shard=LAYOUTS[layout], shard_placement_fn=placement)
        shardpass.save(tmp_path, *saved)
        shardpass.load(tmp_path, *loaded)
        assert_same(snapshot(*loaded), snapshot(*saved))
        for each in (saved, loaded):
            step(*each)
        assert_same(snapshot(*loaded), snapshot(*saved), exactly=False)
        saved = loaded


@on_ranks(3)
def test_first_values_do_not_depend_on_the_placement():
    models = []
    for fn in (None, last):
        with torch.device("meta"):
            model = Awkward()
        shardpass.materialize(shardpass.shard_compile(model, shard_placement_fn=fn), seed=3)
        models.append(snapshot(model))
    assert_same(*models)


@on_ranks(2)
def test_bad_answers_are_refused_on_every_rank():
    model = nn.Linear(WIDTH, 2)
    for fn, pattern in [
        (3, "must be a function"),
        (lambda param: 1, "gave 1 for parameter 'weight'"),
        (lambda param: Replicate(), r"Return a .*Shard\(dim\)"),
        (lambda param: Shard(1), "'bias', which has 1 dimensions"),
        (lambda param: 1 / rank() and None, "raised ZeroDivisionError"),
        (lambda param: Shard(-rank()), "ranks differ.*weight split on dimension"),
    ]:
        with raises(pattern):
            shardpass.shard_compile(model, shard_placement_fn=fn)
    assert type(model.weight) is nn.Parameter
