"""Code that was written for FSDP2."""

import copy

import pytest
import torch
from ranks import on_ranks
from reference import (
    Block,
    Stack,
    assert_close,
    assert_trains_alike,
    both_modes,
    bytes_moved,
    capture,
    pair,
    square_loss,
)
from saved import raises
from torch import nn
from torch.distributed.tensor import DTensor

import shardpass


def accumulate(model, step):
    for part in range(3):
        if hasattr(model, "unshard"):
            model.set_requires_gradient_sync(part == 2)
            model.set_reshard_after_backward(part == 2)
        (loss := square_loss(model, 10 * step + part)).backward()
    return loss.detach()


@both_modes
@on_ranks(2)
def test_microbatches_share_gradients_and_weights(mode):
    model, reference = pair(Stack(), reshard_after_forward=True)
    with capture(mode):
        assert_trains_alike(model, reference, square_loss, steps=2)
        gathered, reduced = bytes_moved(model, lambda: square_loss(model, 0).backward())
        model.zero_grad()
        assert_trains_alike(model, reference, accumulate)
        moved = bytes_moved(model, lambda: accumulate(model, 0))
        assert moved[1] == reduced and moved[0] < 3 * gathered
        model.set_reshard_after_forward(False)
        model.zero_grad()
        assert_trains_alike(model, reference, accumulate)
        assert bytes_moved(model, lambda: accumulate(model, 0)) == (reduced, reduced)


@on_ranks(2)
def test_one_unit_can_be_kept_and_a_copy_has_methods_of_its_own():
    model = shardpass.shard_compile(Stack(), reshard_after_forward=True)
    twin = copy.deepcopy(model)
    twin.blocks[1].set_reshard_after_forward(False)
    for each, expected in ((model, []), (twin, ["blocks.1"])):
        square_loss(each, 0).backward()
        units = shardpass.explain(each).units
        assert [u.name for u in units if u.options["reshard_after_forward"] is False] == expected


@on_ranks(2)
def test_unshard_lasts_until_reshard_or_the_next_call():
    model, reference = pair(Stack())
    model.blocks[0].unshard(async_op=True).wait()
    assert torch.equal(model.blocks[0].up.weight, reference.blocks[0].up.weight)
    assert isinstance(model.blocks[1].up.weight, DTensor)
    model.blocks[0].reshard()
    assert isinstance(model.blocks[0].up.weight, DTensor)

    def run(each, step):
        for block in each.blocks if each is model else ():
            block.unshard()
        return square_loss(each, step)

    assert_trains_alike(model, reference, run, steps=2)
    with raises("set_all_reduce_hook .*passes="):
        model.blocks[0].set_all_reduce_hook(print)


@pytest.mark.parametrize("how", ["policy", "model"])
@on_ranks(2)
def test_a_list_of_modules_is_one_unit(how):
    model = Stack()
    reference = copy.deepcopy(model)
    if how == "policy":
        with raises("no part of the model"):
            shardpass.shard_compile(model, policy=[[nn.Linear(2, 2)]])
        shardpass.shard_compile(model, policy=[Block, [model.blocks[2], model.head]])
        assert_trains_alike(model, reference, square_loss)
        assert str(shardpass.explain(model)).count("reduce_scatter blocks.2..head") == 1
    else:
        members = [*model.blocks, model.head]
        assert shardpass.shard_compile(members) is members
        assert_trains_alike(model, reference, square_loss)
        assert_close(model.head.weight, reference.head.weight)
