"""A call in many parts agrees once on its step graph, and may still do otherwise."""

import contextlib
import random

import pytest
from meshes import hybrid_mesh
from ranks import on_ranks, slow
from reference import (
    WIDTH,
    Stack,
    assert_no_buffer_is_held,
    assert_trains_alike,
    capture,
    data,
    pair,
    rank,
    square_loss,
)

STEADY_STEPS = 4


def rounds_of(model, action):
    group = model._shardpass.engine.group
    before = group.rounds
    action()
    return group.rounds - before


@pytest.mark.slow
@on_ranks(2)
def test_a_deep_model_settles_at_four_rounds_for_forward_and_backward():
    model, reference = pair(Stack(depth=18))
    assert_trains_alike(model, reference, square_loss, steps=STEADY_STEPS)
    assert rounds_of(model, lambda: square_loss(model, 0).backward()) == 4


def train_with_surprises(model, reference, microbatches):
    """Steady steps, then one in which some or all ranks skip blocks or add one."""

    def skipped(step):
        if step % (STEADY_STEPS + 1) < STEADY_STEPS:
            return {3}
        is_alike = step % 2
        return set(random.Random(step * 100 + rank() * (not is_alike)).sample(range(1, 4), 2))

    def run(each, step):
        for number in range(microbatches):
            is_last = number == microbatches - 1
            with each.no_sync() if each is model and not is_last else contextlib.nullcontext():
                x = data(4, WIDTH, step=step + number)
                loss = each(x, skip=skipped(step) if number == step % microbatches else {3})
                loss = loss.square().mean()
                loss.backward()
        return loss.detach()

    with capture("eager"):
        assert_trains_alike(model, reference, run, steps=4 * (STEADY_STEPS + 1))


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, slow(2)])
@on_ranks(1, 3)
def test_ranks_leave_their_plan(microbatches):
    train_with_surprises(*pair(Stack(depth=5)), microbatches)


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, slow(2)])
@on_ranks(4)
def test_replicas_leave_their_plan(microbatches):
    train_with_surprises(*pair(Stack(depth=5), mesh=hybrid_mesh()), microbatches)


@on_ranks(2)
def test_a_backward_that_ends_early_leaves_the_other_gradients_none():
    def run(each, step):
        def cut(module, args, output):
            return output.detach() if step == STEADY_STEPS else output

        with each.blocks[1].register_forward_hook(cut):
            return square_loss(each, step)

    with capture("eager"):
        assert_trains_alike(*pair(Stack(depth=5)), run, steps=STEADY_STEPS + 2)


@on_ranks(2)
def test_an_exception_within_a_plan_leaves_a_clean_state():
    def refuse(*_):
        raise KeyError("ours")

    model, reference = pair(Stack(depth=5))
    with capture("eager"):
        assert_trains_alike(model, reference, square_loss, steps=STEADY_STEPS)
        hook = model.blocks[2].register_full_backward_hook(refuse)
        with hook, pytest.raises(KeyError, match="ours"):
            square_loss(model, 0).backward()
        assert_no_buffer_is_held(model)
        assert all(param.grad is None for param in model.parameters())
        assert_trains_alike(model, reference, square_loss, steps=2)
