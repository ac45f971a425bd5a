"""`check`, `run --check` and `disable`."""

import copy
from unittest import mock

import pytest
import torch
from architectures import ARCHITECTURES
from ranks import on_ranks, slow
from reference import WIDTH, Block, assert_close, assert_trains_alike, data, pair, rank
from saved import assert_same, raises, snapshot
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass
from shardpass import ir
from shardpass.capture.rewrites import switches
from shardpass.execution.model import ShardedModel
from shardpass.options import Settings
from shardpass.passes import pipeline
from shardpass.reporting.check import check_call


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, WIDTH, max_norm=0.5)
        self.blocks = nn.Sequential(Block(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3), Block())
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return self.blocks(x + self.table(torch.arange(len(x))))


def two_blocks(**options):
    return shardpass.shard_compile(nn.Sequential(Block(), Block()), policy=Block, **options)


@on_ranks(2)
def test_a_check_that_passes_leaves_all_as_it_was():
    model = shardpass.shard_compile(Stateful(), policy=Block, recompute=True)
    outside, hooked = nn.Linear(WIDTH, 1), []
    for param in model.parameters():
        param.grad = torch.ones_like(param)
        param.register_post_accumulate_grad_hook(hooked.append)
    before, random_state = snapshot(model), torch.get_rng_state()

    with model.no_sync():
        shardpass.check(model, lambda: outside(model(torch.randn(4, WIDTH))).square().mean())

    assert_same(snapshot(model), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not hooked and not model.calls and outside.weight.grad is None
    for param in model.parameters():
        assert_close(param.grad, torch.ones(param.shape))
    model(data(4, WIDTH)).sum().backward()
    assert len(hooked) == len(list(model.parameters()))


def narrow_the_first_block(graph, context):
    for node in graph.find_nodes(op="call_function", target=ir.reduce_scatter):
        if "0" in ir.units_of(node):
            node.update_kwarg("sum_in", torch.bfloat16)


@on_ranks(2)
def test_a_pass_that_changes_gradients_is_named_with_the_unit():
    model = two_blocks(passes=[narrow_the_first_block])
    with raises(r"gradients of unit '0' \(.*disable=\['narrow_the_first_block'\]"):
        shardpass.check(model, lambda: model(data(4, WIDTH)).square().mean())

    model = two_blocks(passes=[narrow_the_first_block], disable=["narrow_the_first_block"])
    shardpass.check(model, lambda: model(data(4, WIDTH)).square().mean())


@pytest.mark.slow
@on_ranks(2)
def test_a_faulty_rewrite_on_one_rank_raises_on_all():
    def recompute(halves, context):
        for node in halves.backward.nodes if rank() and halves.backward else ():
            if node.target is torch.ops.aten.add.Tensor:
                node.kwargs = {"alpha": 1.01}

    passes = [recompute if p.__name__ == "recompute" else p for p in pipeline.REGION_PASSES]
    with mock.patch.object(pipeline, "REGION_PASSES", passes):
        model = two_blocks()
        with raises(r"gradients of unit.*disable=\['recompute'\]"):
            shardpass.check(model, lambda: model(data(4, WIDTH)).square().mean())


@pytest.mark.slow
@on_ranks(2)
def test_a_loss_that_is_not_repeatable_is_told_apart():
    model, steps = two_blocks(), iter(range(99))
    with raises("Two eager steps differ"):
        shardpass.check(model, lambda: model(data(4, WIDTH, step=next(steps))).square().mean())
    with raises("one number that requires grad"):
        shardpass.check(model, lambda: model(data(4, WIDTH)))
    with raises("takes a function"):
        shardpass.check(model, model(data(4, WIDTH)).sum())
    with raises("has been through shard_compile"):
        shardpass.check(Block(), lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@on_ranks(2)
def test_rounding_passes_in_a_transformer(dtype):
    build, batch, _ = ARCHITECTURES["gpt2"]
    precision = dtype and MixedPrecisionPolicy(dtype)
    model = shardpass.shard_compile(build(), recompute="cheap", mixed_precision=precision)
    with mock.patch.object(torch.autograd, "backward", wraps=torch.autograd.backward) as backward:
        shardpass.check(model, lambda: model(**batch(0)).loss)
    assert backward.call_count >= 2 and shardpass.explain(model).eager_regions == []


@on_ranks(2)
def test_the_first_training_call_is_checked_once_and_trains_as_without():
    model, reference = pair(nn.Sequential(Block(), nn.Dropout(0.3), Block()), policy=Block)
    spy = mock.Mock(wraps=check_call)
    with mock.patch.object(ShardedModel, "before_training", spy):
        with torch.no_grad():
            model(data(4, WIDTH))
        assert not spy.called
        assert_trains_alike(model, reference, lambda m, step: m(data(4, WIDTH, step=step)).sum())
    assert spy.call_count == 1


@pytest.mark.parametrize("names", [["capture"], slow(switches(Settings())[:-1])])
@on_ranks(2)
def test_training_is_right_without_the_rewrites(names):
    model = nn.Sequential(Block(), Block())
    model, reference = pair(model, policy=Block, recompute=True, disable=names)
    assert_trains_alike(model, reference, lambda m, step: m(data(4, WIDTH, step=step)).sum())
    assert bool(shardpass.explain(model).eager_regions) == ("capture" in names)
    assert copy.deepcopy(model)._shardpass.plan.disabled == set(names)


@on_ranks(2)
def test_bad_names_are_refused():
    with raises("'insert_frees', which is no rewrite that can be turned off.*chunk_loss"):
        two_blocks(disable=["insert_frees"])
    with raises("The ranks differ.*disable"):
        two_blocks(disable="recompute" if rank() else ())
    with raises("fullgraph=True needs"):
        two_blocks(disable=["capture"], fullgraph=True)


@on_ranks(2)
def test_a_plain_tensor_is_restored_and_a_loss_of_nan_is_no_pass():
    model = two_blocks(disable="capture")
    model.count = torch.zeros(())

    def loss(factor):
        return model(data(2, WIDTH)).sum() * model.count.add_(1).clone() * factor

    shardpass.check(model, lambda: loss(1))
    assert model.count == 0
    with raises("nothing to compare"):
        shardpass.check(model, lambda: loss(torch.nan))
