"""Gradients reach `.grad` unit by unit, once each, and `.grad` is right whenever it is read."""

from contextlib import nullcontext

import pytest
import torch
from meshes import hybrid_mesh
from ranks import on_ranks, slow
from reference import (
    WIDTH,
    Block,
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
    square_loss,
)
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import shardpass
from shardpass import ShardpassError


def no_sync(model):
    return getattr(model, "no_sync", nullcontext)()


def step_from_hooks(model, seen):
    def hook(param, optimizer):
        assert all(isinstance(each, DTensor) for each in model.parameters())
        seen.append(param)
        optimizer.step()
        optimizer.zero_grad()

    for param in model.parameters():
        optimizer = torch.optim.SGD([param], 0.05, momentum=0.9)
        param.register_post_accumulate_grad_hook(lambda p, o=optimizer: hook(p, o))


def assert_hooks_train_alike(model, reference, loss, steps=3):
    seen, optimizer = [], torch.optim.SGD(reference.parameters(), 0.05, momentum=0.9)
    step_from_hooks(model, seen)
    for step in range(steps):
        seen.clear()
        for each in (model, reference):
            loss(each, step).backward()
        average_gradients(reference)
        assert (
            len(seen) == len(set(seen)) == sum(p.grad is not None for p in reference.parameters())
        )
        optimizer.step()
        optimizer.zero_grad()
        assert_same_weights(model, reference)


@both_modes
@pytest.mark.parametrize("depth", [4, slow(18)])
@on_ranks(2)
def test_hooks_run_during_backward_from_the_first_step_on(mode, depth):
    model, seen = shardpass.shard_compile(Stack(depth), policy=Block), []
    step_from_hooks(model, seen)
    with capture(mode):
        for step in range(3):
            seen.clear()
            x = data(4, WIDTH, step=step).requires_grad_()
            counts = []
            x.register_hook(lambda _, counts=counts: counts.append(len(seen)))
            model(x).square().mean().backward()
            assert counts[0] >= len(seen) - 2 * len(list(Block().parameters())) > 0


def two_forwards(model, step):
    return square_loss(model, step) * square_loss(model, step + 5)


def with_a_penalty(model, step):
    return square_loss(model, step) + model.blocks[2].up.weight.square().sum()


def ranks_skip_other_blocks(model, step):
    return model(data(4, WIDTH, step=step), skip=[(rank() + step) % 4]).square().mean()


def one_rank_leaves_its_plan_in_backward(model, step):
    def cut(module, args, output):
        return output * 0 + output.detach() if step == 2 and rank() else output

    with model.blocks[1].register_forward_hook(cut):
        return square_loss(model, step)


LOSSES = [square_loss, two_forwards, with_a_penalty, ranks_skip_other_blocks]


@pytest.mark.parametrize("loss", [*LOSSES, one_rank_leaves_its_plan_in_backward])
@both_modes
@on_ranks(2)
def test_an_optimizer_in_hooks_steps_once_on_the_complete_gradient(loss, mode):
    with capture(mode):
        assert_hooks_train_alike(*pair(Stack(4), policy=Block), loss)


@on_ranks(4)
def test_an_optimizer_in_hooks_on_a_hybrid_mesh():
    assert_hooks_train_alike(*pair(Stack(4), policy=Block, mesh=hybrid_mesh()), square_loss)


@on_ranks(2)
def test_hooks_do_not_cost_the_weights_that_were_kept():
    model = shardpass.shard_compile(Stack(4), policy=Block, reshard_after_forward=False)
    square_loss(model, 0).backward()
    plain = bytes_moved(model, lambda: square_loss(model, 0).backward())
    step_from_hooks(model, [])
    assert bytes_moved(model, lambda: square_loss(model, 0).backward()) == plain


@on_ranks(2)
def test_a_hook_on_one_rank_costs_no_traffic():
    model, reference = pair(Stack(4), policy=Block)
    square_loss(model, 0).backward()
    plain, seen = bytes_moved(model, lambda: square_loss(model, 0).backward()), []
    if rank() == 0:
        model.blocks[2].up.weight.register_hook(seen.append)
    assert bytes_moved(model, lambda: square_loss(model, 0).backward()) == plain
    model.zero_grad()
    assert_trains_alike(model, reference, square_loss)
    assert len(seen) == (4 if rank() == 0 else 0)


@on_ranks(2)
def test_a_hook_may_read_weights():
    model, reference = pair(Stack(4), policy=Block, prefetch=2)

    def hook(_):
        with torch.no_grad():
            assert_close(shardpass.unshard(model.head.weight), reference.head.weight)

    model.blocks[2].up.weight.register_post_accumulate_grad_hook(hook)
    assert_trains_alike(model, reference, square_loss)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, param):
        return param * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@on_ranks(2)
def test_a_gradient_that_comes_after_the_hooks_is_refused():
    model = shardpass.shard_compile(Stack(4), policy=Block)
    step_from_hooks(model, [])
    loss = square_loss(model, 0) + Twice.apply(model.blocks[2].up.weight).sum()
    with pytest.raises(ShardpassError, match=r"hooks of 'blocks.2.up.weight' have run"):
        loss.backward()


def ends_within_an_accumulation(model, step):
    for part in range(2):
        with no_sync(model):
            (loss := square_loss(model, 10 * step + part)).backward()
    return loss.detach()


def scales_between_microbatches(model, step):
    with no_sync(model):
        square_loss(model, step + 5).backward()
    for param in model.parameters():
        param.grad.mul_(0.5)
    return square_loss(model, step)


def freezes_between_microbatches(model, step):
    model.requires_grad_(True)
    with no_sync(model):
        square_loss(model, step + 5).backward()
    model.blocks[1].requires_grad_(False)
    return square_loss(model, step)


def freezes_before_backward(model, step):
    model.requires_grad_(True)
    loss = square_loss(model, step)
    model.blocks[1].requires_grad_(False)
    return loss


LOOPS = [
    ends_within_an_accumulation,
    scales_between_microbatches,
    freezes_between_microbatches,
    freezes_before_backward,
]


def fused(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True)


@pytest.mark.parametrize("loop", LOOPS)
@on_ranks(4)
def test_grad_has_all_microbatches_on_a_hybrid_mesh(loop):
    assert_trains_alike(*pair(Stack(2), mesh=hybrid_mesh()), loop, steps=2, optimizer=fused)


@pytest.mark.parametrize("loop", LOOPS)
@on_ranks(2)
def test_grad_has_all_microbatches_that_were_added_up_unsharded(loop):
    assert_trains_alike(*pair(Stack(2), memory_budget="1GiB"), loop, steps=2, optimizer=fused)


@pytest.mark.parametrize("loop", LOOPS)
@on_ranks(2)
def test_grad_has_all_microbatches_that_wait_in_a_wider_dtype(loop):
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float64)
    assert_trains_alike(*pair(Stack(2), mixed_precision=precision), loop, steps=2, optimizer=fused)


@on_ranks(2)
def test_gradients_made_inside_gathered_are_written_back():
    model, reference = pair(Stack(2))
    for each in (model, reference):
        square_loss(each, 1).backward()
        with shardpass.gathered(each, writeback=True):
            each(data(4, WIDTH), skip=[rank()]).square().mean().backward()
    average_gradients(reference)
    assert_same_gradients(model, reference)


def write_rows_that_were_kept(param, rows):
    rows.mul_(0.5)


def write_through_data(param, rows):
    rows.data.mul_(0.5)


def write_through_numpy(param, rows):
    rows.numpy()[:] *= 0.5


def write_on_one_rank(param, rows):
    if rank() == 0:
        param.detach().to_local().mul_(0.5)


@pytest.mark.parametrize(
    "write", [write_rows_that_were_kept, write_through_data, write_through_numpy, write_on_one_rank]
)
@on_ranks(2)
def test_weights_that_stay_gathered_follow_any_write(write):
    model, reference = pair(Stack(2), memory_budget="1GiB")
    with torch.set_grad_enabled(write is not write_through_data):
        param = model.head.weight if write is write_through_data else model.head.weight.detach()
        rows = None if write is write_on_one_rank else param.to_local().cpu()
    del param
    with model.no_sync():
        square_loss(model, 0).backward()
    write(model.head.weight, rows)
    output = model(data(4, WIDTH))
    with torch.no_grad():
        reference.head.weight.copy_(model.head.weight.full_tensor())
    assert_close(output, reference(data(4, WIDTH)))


@on_ranks(2)
def test_a_step_on_gradients_that_gathered_has_dropped_is_refused():
    model, reference = pair(Stack(2))
    with shardpass.gathered(model):
        square_loss(model, 0).backward()
    with pytest.raises(ShardpassError, match="writeback=True"):
        torch.optim.SGD(model.parameters()).step()
    assert_trains_alike(model, reference, square_loss, steps=1)


@on_ranks(2)
def test_kept_weights_follow_a_write_before_backward_and_outlast_one_to_gradients():
    def run(model, step):
        loss = square_loss(model, step)
        model.head.weight.data.mul_(0.5)
        return loss

    model, reference = pair(Stack(2), reshard_after_forward=False)
    assert_trains_alike(model, reference, run, steps=2)
    square_loss(model, 0).backward()
    loss = square_loss(model, 1) + model.head.weight.square().sum()
    model.zero_grad(set_to_none=False)
    assert bytes_moved(model, loss.backward)[0] == 0


@pytest.mark.parametrize("between", ["a penalty", slow("a saliency map"), slow("freezing")])
@on_ranks(2)
def test_hooks_run_once_for_forwards_that_had_something_between_them(between):
    model, reference = pair(torch.nn.Sequential(Block(), Block()))
    calls = []
    for param in model.parameters():
        param.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        param.register_post_accumulate_grad_hook(calls.append)
    for each in (model, reference):
        x = data(2, WIDTH).requires_grad_()
        first = each(x).square().sum()
        if between == "a penalty":
            first = torch.autograd.grad(first, x, create_graph=True)[0].square().sum()
        elif between == "a saliency map":
            torch.autograd.grad(first, x, retain_graph=True)
        else:
            each[0].requires_grad_(False)
        second = each(data(2, WIDTH, step=1)).square().sum()
        each.requires_grad_(True)
        (first + second).backward()
    average_gradients(reference)
    for param in reference.parameters():
        param.grad.clamp_(-0.5, 0.5)
    assert_same_gradients(model, reference)
    assert len(calls) == len(list(model.parameters()))

    x = data(2, WIDTH).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()  # which begins in an operator on a weight
    assert len(calls) == 2 * len(list(model.parameters()))
