"""With room to spare, a step of several microbatches gathers once and reduces once."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import hybrid_mesh
from ranks import on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_same_gradients,
    assert_trains_alike,
    average_gradients,
    averaged,
    bytes_moved,
    data,
    pair,
    rank,
    square_loss,
)
from tensor_memory import Regression, empty_pool

import shardpass
from benchmarks.tensor_memory import peak_of_step
from shardpass.sharding import capacity

AMPLE = {"memory_budget": "1GiB"}


def no_sync(model):
    return getattr(model, "no_sync", nullcontext)()


def accumulate(model, step, loss=square_loss):
    for part in range(2):
        with no_sync(model):
            loss(model, 10 * step + part).backward()
    return loss(model, 10 * step + 2)


@pytest.mark.parametrize("block", [Block, BreakingBlock])
@on_ranks(2)
def test_a_step_moves_what_one_microbatch_does(block):
    model, reference = pair(Stack(block=block), **AMPLE)
    assert_trains_alike(model, reference, accumulate)
    one = bytes_moved(model, lambda: square_loss(model, 0).backward())
    model.zero_grad()
    assert bytes_moved(model, lambda: accumulate(model, 0).backward()) == one
    assert "unless accumulating" in str(shardpass.explain(model))


def skipping_blocks(model, step):
    def loss(model, part):
        skip = [(part + rank()) % 4, *[2] * (part % 10 == 2)]
        return model(data(4, WIDTH, step=part), skip=skip).square().mean()

    return accumulate(model, step, loss)


def with_a_returned_gradient(model, step):
    with no_sync(model):
        square_loss(model, step).backward()
    grads = torch.autograd.grad(square_loss(model, step + 5), model.head.bias)
    expected = grads[0] if hasattr(model, "no_sync") else averaged(grads[0], grads[0])
    return square_loss(model, step + 9) + expected.square().sum().item()


def all_under_no_sync(model, step):
    with no_sync(model):
        square_loss(model, step + 5).backward()
        model.zero_grad(set_to_none=bool(step))
        for part in range(2):
            (loss := square_loss(model, 10 * step + part)).backward()
    return loss.detach()


@pytest.mark.parametrize("loop", [skipping_blocks, with_a_returned_gradient, all_under_no_sync])
@on_ranks(2)
def test_ranks_that_differ_and_loops_that_look_at_gradients_early(loop):
    assert_trains_alike(*pair(Stack(), **AMPLE), loop, steps=2)


@on_ranks(4)
def test_on_a_hybrid_mesh():
    assert_trains_alike(*pair(Stack(), mesh=hybrid_mesh(), **AMPLE), accumulate, steps=2)


@on_ranks(2)
def test_a_hook_still_sees_each_microbatch():
    model, reference = pair(Stack(), **AMPLE)
    calls = []
    model.head.bias.register_post_accumulate_grad_hook(calls.append)
    for each in (model, reference):
        accumulate(each, 0).backward()
    assert len(calls) == 3
    average_gradients(reference)
    assert_same_gradients(model, reference)


@pytest.mark.slow
@on_ranks(2)
def test_whole_gradients_are_predicted_and_kept_only_where_they_fit():
    def measure(budget):
        model = shardpass.shard_compile(Regression(4, 192), memory_budget=budget)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            accumulate(model, 0, lambda m, step: m(data(8, 192, step=step))).backward()
            optimizer.step()
            optimizer.zero_grad()

        empty_pool(model)
        step()
        return peak_of_step(model, optimizer, step), shardpass.explain(model)

    ample, report = measure("1GiB")
    assert report.peak_bytes == pytest.approx(ample, rel=0.05)
    less, report = measure(int(ample * 0.95))
    assert less < ample * 0.95 and "unless_accumulating" not in str(
        [node.kwargs for node in report.graphs[1].graph.nodes if "reduce" in node.name]
    )


@on_ranks(2)
def test_auto_shares_a_device_and_takes_the_least():
    model = Stack()
    held = sum(param.nbytes for param in model.parameters())
    with mock.patch.object(capacity, "_room_on", return_value=("one", (1 + rank()) * 10**7)):
        model, reference = pair(model, memory_budget="auto")
    assert shardpass.explain(model).memory_budget == int((10**7 / 2 + held) * 0.9)
    assert_trains_alike(model, reference, square_loss, steps=1)
    budgets = [None, None]
    real = shardpass.shard_compile(Stack(), memory_budget="auto")
    dist.all_gather_object(budgets, shardpass.explain(real).memory_budget)
    assert budgets[0] == budgets[1] > 10**7
    with pytest.raises(shardpass.ShardpassError, match=r'differ.*"auto"'):
        shardpass.shard_compile(Stack(), memory_budget="auto" if rank() else "1GiB")
