"""Sharding on top of `parallelize_module`, against the unsharded model and FSDP2's layout."""

import copy

import pytest
import torch
from meshes import dp_tp_mesh
from ranks import DEVICE, on_ranks, slow
from reference import (
    Block,
    Stack,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    operators,
    rank,
    seeded,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import shardpass

WIDTH = 6  # the hidden 10 features split into 5 for each TP rank, and then unevenly


class BreakingBlock(Block):
    def forward(self, x):
        hidden = self.up(x)
        torch._dynamo.graph_break()
        return x + self.down(hidden.tanh())


class EagerBlock(Block):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


def parallelized(model):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, dp_tp_mesh()["tp"], plan)


def split_pair(block=Block, **options):
    reference = Stack(2, WIDTH, block)
    model = parallelized(copy.deepcopy(reference))
    shardpass.shard_compile(model, mesh=dp_tp_mesh()["dp"], policy=Block, **options)
    return model, reference


def loss(model, step, skip=(), rows=4):
    """The ranks of one TP group share their data."""
    generator = seeded(10 * step + rank() // 2)
    return model(torch.randn(rows, WIDTH, generator=generator), skip).square().mean()


@pytest.mark.slow
@on_ranks(4)
def test_trains_in_one_graph():
    model, reference = split_pair(fullgraph=True)
    assert len(shardpass.explain(model, args=(torch.ones(4, WIDTH),)).graphs) == 2
    assert_trains_alike(model, reference, lambda m, step: loss(m, step, rows=4 + step))
    report = shardpass.explain(model)
    assert report.eager_regions == []
    forward, backward = report.graphs
    assert " ".join(operators(forward)).count("_c10d_functional.all_reduce") == 2
    assert "reduce_scatter_blocks_0" in backward.code


@pytest.mark.parametrize("block", [slow(BreakingBlock), EagerBlock])
@on_ranks(4)
def test_trains_outside_graphs_while_the_groups_skip_other_blocks(block):
    model, reference = split_pair(block)
    assert_trains_alike(model, reference, lambda m, step: loss(m, step, (rank() // 2,)), steps=2)


@on_ranks(4)
def test_layout_is_that_of_fsdp2():
    model, reference = split_pair()
    peer = fully_shard(parallelized(reference), mesh=dp_tp_mesh()["dp"])
    for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
        assert (ours.device_mesh, ours.placements) == (theirs.device_mesh, theirs.placements)
        assert torch.equal(ours.to_local(), theirs.to_local())


@on_ranks(4)
def test_clipping_and_writeback_on_mixed_meshes():
    model, reference = split_pair(EagerBlock)
    for each in (model, reference):
        loss(each, 0).backward()
    average_gradients(reference)
    for order in (2.0, float("inf")):
        norm = shardpass.clip_grad_norm_(model.parameters(), 0.05, order)
        assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.05, order))
        assert_same_gradients(model, reference)

    with shardpass.gathered(model, writeback=True), torch.no_grad():
        assert_close(loss(model, 0), loss(reference, 0))
        for each in (model, reference):
            each.blocks[0].up.weight.mul_(2)
    assert_same_weights(model, reference)


@on_ranks(4)
def test_an_overflow_in_one_part_skips_the_step_on_all_ranks():
    model, reference = split_pair()
    optimizer = torch.optim.SGD(reversed(list(model.parameters())), lr=1.0)  # a plain one first
    scaler = torch.amp.GradScaler(DEVICE)
    scaler.scale(torch.ones(()))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    if rank() == 3:
        model.blocks[0].up.weight.grad.to_local()[0, 0] = torch.inf
    scaler.step(optimizer)
    assert_same_weights(model, reference)


@on_ranks(4)
def test_meta_parameters_and_wrong_meshes():
    with torch.device("meta"):
        hollow = Stack(1, WIDTH)
    shardpass.shard_compile(parallelized(hollow), mesh=dp_tp_mesh()["dp"])
    assert hollow.blocks[0].up.weight.to_local().shape == (3 - rank() // 2, WIDTH)

    model = parallelized(Stack(1, WIDTH))
    before = list(model.parameters())
    for mesh in (None, dp_tp_mesh(), dp_tp_mesh()["tp"]):
        with pytest.raises(shardpass.ShardpassError, match=r"'blocks.0.\w+.weight'.*mesh\['dp'\]"):
            shardpass.shard_compile(model, mesh=mesh)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def seeded_model(seed):
    torch.manual_seed(seed)
    model = Stack(1, WIDTH)
    model.norm = nn.LayerNorm(WIDTH)
    nn.init.normal_(model.norm.weight)
    model.register_buffer("mask", torch.rand(9) > 0.5)
    return model


@on_ranks(4)
def test_what_is_not_split_starts_from_the_first_rank_of_all():
    reference, model = seeded_model(0), parallelized(seeded_model(rank()))
    parallelize_module(model, dp_tp_mesh()["tp"], {"norm": SequenceParallel()})
    shardpass.shard_compile(model, mesh=dp_tp_mesh()["dp"])
    assert_same_weights(model, reference)

    for each, seed in ((model, 1 + rank()), (reference, 1)):
        torch.manual_seed(seed)
        each.blocks[0].up.reset_parameters()
        each.head.reset_parameters()
        each.head.bias.data.normal_()
    assert_same_weights(model, reference)


@on_ranks(4)
def test_plain_weights_of_other_shapes_within_a_group_are_refused():
    model = parallelized(Stack(1, WIDTH))
    model.head = nn.Linear(WIDTH, 2 + rank() % 2)
    with pytest.raises(shardpass.ShardpassError, match="differ in the names, shapes"):
        shardpass.shard_compile(model, mesh=dp_tp_mesh()["dp"])
    own = model.head.weight.clone()
    shardpass.shard_compile(model, mesh=dp_tp_mesh()["dp"], ignore=[model.head])
    assert torch.equal(model.head.weight, own)


@pytest.mark.parametrize("block", [slow(Block), EagerBlock])
@on_ranks(4)
def test_double_backward_is_refused_and_a_recompute_is_not(block):
    model, reference = split_pair(block)
    x = torch.ones(4, WIDTH, requires_grad=True)
    with pytest.raises(shardpass.ShardpassError, match="create_graph=True is refused"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)

    def checkpointed(each, step):
        return checkpoint(lambda x: each(x).square().mean(), x, use_reentrant=bool(step))

    assert_trains_alike(model, reference, checkpointed, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("has_own_seed", [False, True])
@on_ranks(4)
def test_a_weight_that_was_split_by_hand_is_not_overwritten(has_own_seed):
    mesh, model = dp_tp_mesh(), nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    torch.manual_seed(has_own_seed * rank())  # as after from_pretrained, which draws nothing
    model[2].bias.data += mesh["tp"].get_local_rank()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    with pytest.raises(shardpass.ShardpassError, match=r"'2\.bias' differs.*split it yourself"):
        shardpass.shard_compile(model, mesh=mesh["dp"])
    assert type(model[2].bias) is nn.Parameter
