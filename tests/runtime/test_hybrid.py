"""Hybrid sharding: a (replicate, shard) mesh against the unsharded reference."""

import copy

import pytest
import torch
import torch.distributed as dist
from meshes import hybrid_mesh
from ranks import DEVICE, on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    data,
    pair,
    rank,
    square_loss,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardpass
from shardpass.passes import ops


def bytes_across_replicas(model):
    return model._shardpass.engine.group.replicas.bytes_reduced


def shard_bytes(model):
    return sum(param.to_local().nbytes for param in model.parameters())


@pytest.mark.parametrize("replicas", [2, 4])
@on_ranks(4)
def test_trains_like_the_reference_with_an_all_reduce_for_each_unit(replicas):
    model, reference = pair(Stack(2), mesh=hybrid_mesh(replicas), policy=Block)
    before = bytes_across_replicas(model)
    assert_trains_alike(model, reference, square_loss)

    assert bytes_across_replicas(model) - before == 3 * shard_bytes(model)
    for param in model.parameters():
        assert param.placements == (Replicate(), Shard(0))
        first = param.to_local().detach().clone()
        dist.broadcast(first, group=hybrid_mesh(replicas).get_group(0), group_src=0)
        assert torch.equal(first, param.to_local())
    _, backward = shardpass.explain(model).graphs
    nodes = ops.find(backward.graph, ops.reduce_scatter, ops.all_reduce)
    assert [node.name for node in nodes] == [
        "reduce_scatter_root",
        "reduce_scatter_blocks_1",
        "all_reduce_root",
        "reduce_scatter_blocks_0",
        "all_reduce_blocks_1",
        "all_reduce_blocks_0",
    ]


@on_ranks(4)
def test_ranks_may_skip_other_blocks_within_and_across_replicas():
    model, reference = pair(Stack(2, block=BreakingBlock), mesh=hybrid_mesh(), policy=Block)
    skips = [[(), (0,), (1,), (0, 1)], [(1,), (1,), (), ()], [(0,)] * 4]

    def run(each, step):
        return each(data(4, WIDTH, step=step), skips[step][rank()]).square().mean()

    assert_trains_alike(model, reference, run)


@on_ranks(4)
def test_no_sync_leaves_the_all_reduce_to_the_last_microbatch():
    model, reference = pair(Stack(2), mesh=hybrid_mesh(), policy=Block)
    for set_to_none in (False, True):
        with model.no_sync():
            square_loss(model, 9).backward()
        model.zero_grad(set_to_none)
    before = bytes_across_replicas(model)
    with model.no_sync():
        for step in range(2):
            square_loss(model, step).backward()
            square_loss(reference, step).backward()
    assert bytes_across_replicas(model) == before

    for each in (model, reference):
        each(data(4, WIDTH), (0,)).sum().backward()
    assert bytes_across_replicas(model) - before == shard_bytes(model)
    average_gradients(reference)
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_reentrant_checkpoints_and_frozen_weights():
    plain = Stack(2)
    plain.blocks[0].up.requires_grad_(False)
    model, reference = pair(plain, mesh=hybrid_mesh(), policy=Block)

    def run(each, step):
        x = data(4, WIDTH, step=step).requires_grad_()
        return checkpoint(each, x, use_reentrant=True).square().mean()

    assert_trains_alike(model, reference, run, steps=2)


@on_ranks(4)
def test_start_values_writeback_and_clipping_span_all_replicas():
    reference = nn.Sequential(nn.Linear(WIDTH, 3), nn.BatchNorm1d(3))
    model = copy.deepcopy(reference)
    with torch.no_grad():
        for value in model.state_dict().values():
            value += rank()
    shardpass.shard_compile(model, mesh=hybrid_mesh())
    assert_same_weights(model, reference)

    with shardpass.gathered(model, writeback=True), torch.no_grad():
        if rank() >= 2:
            model[0].weight[0] = rank()
        if rank() == 3:
            model[0].weight[2] = 0.5
    with torch.no_grad():
        reference[0].weight[0], reference[0].weight[2] = 2, 0.5
    assert_same_weights(model, reference)

    for each in (model, reference):
        square_loss(each.eval(), 0).backward()
    average_gradients(reference)
    norm = shardpass.clip_grad_norm_(model.parameters(), 0.1)
    assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_bad_meshes_and_differing_replicas_are_refused_on_all_ranks():
    with pytest.raises(shardpass.ShardpassError, match="3 dimensions"):
        shardpass.shard_compile(Block(), mesh=init_device_mesh(DEVICE, (1, 2, 2)))
    with pytest.raises(shardpass.ShardpassError, match="rank 2 has"):
        shardpass.shard_compile(Block(3 + rank() // 2), mesh=hybrid_mesh())
