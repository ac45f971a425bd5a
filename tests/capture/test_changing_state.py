"""What backward makes again has the values of forward, whatever has changed since."""

from contextlib import contextmanager

import pytest
import torch
from ranks import on_ranks
from reference import (
    WIDTH,
    Block,
    Stack,
    assert_close,
    assert_trains_alike,
    data,
    pair,
    square_loss,
)
from torch import nn

from shardpass.capture.state import Numerics

OFFSET = torch.zeros(WIDTH)


class Tracking(Block):
    """Reads a statistic, and updates it where autograd does not see that."""

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(width))

    def statistic(self):
        return self.mean

    def forward(self, x):
        y = super().forward((x - self.statistic()).sin())
        torch._dynamo.graph_break()
        self.statistic().data.lerp_(torch.ones(WIDTH), 0.5)
        return y


class Dividing(Tracking):
    """Autograd saves the statistic too, and so reads the new one."""

    def __init__(self, width):
        super().__init__(width)
        self.mean += 1

    def forward(self, x):
        y = Block.forward(self, x / self.mean)
        torch._dynamo.graph_break()
        self.mean.data.add_(0.5)
        return y


class InAGlobal(Tracking):
    def statistic(self):
        return OFFSET


class InAFrozenWeight(Tracking):
    def __init__(self, width):
        Block.__init__(self, width)
        self.mean = nn.Parameter(torch.zeros(width), requires_grad=False)


class Counting(Block):
    """Keeps a result of its first call, and adds to it in the later ones."""

    total = None

    def forward(self, x):
        signs = (x > 0).float().sum(0)
        self.total = signs if self.total is None else self.total.add_(signs)
        return super().forward(x) * (self.total / 9).cos()


def two_forwards(model, step):
    OFFSET.zero_()
    return square_loss(model, step) + square_loss(model, step + 10)


@pytest.mark.parametrize("block", [Tracking, Dividing, InAGlobal, InAFrozenWeight, Counting])
@on_ranks(2)
def test_state_that_changes_before_backward(block):
    torch.compiler.reset()
    model, reference = pair(Stack(depth=1, block=block), policy=Block, recompute=True)
    assert_trains_alike(model, reference, two_forwards, steps=2)


@on_ranks(2)
def test_a_batch_that_is_refilled_before_backward():
    def run(model, step):
        batch = data(4, WIDTH, step=step)
        first = model(batch).square().mean()
        return first + model(batch.copy_(data(4, WIDTH, step=9))).square().mean()

    class Shifting(Block):
        def forward(self, x):
            return super().forward(x + 1)

    model, reference = pair(Stack(depth=1, block=Shifting), policy=Block, recompute=True)
    assert_trains_alike(model, reference, run, steps=1)


class Positional(Block):
    def forward(self, x):
        return super().forward(x * (torch.arange(WIDTH) / 3).exp().float().cos())


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def with_a_penalty(model, loss):
    return loss + torch.autograd.grad(loss, model.input, create_graph=True)[0].square().sum()


@pytest.mark.parametrize("again", ["recompute", "create_graph"])
@pytest.mark.parametrize("block", [Positional, Tracking])
@on_ranks(2)
def test_a_second_run_sees_the_default_dtype_and_the_buffers_of_the_first(again, block):
    def run(model, step):
        model.input = data(4, WIDTH, step=step).requires_grad_()
        with default_dtype(torch.bfloat16 if block is Positional else torch.float32):
            loss = model(model.input).square().mean()
        return loss if again == "recompute" else with_a_penalty(model, loss)

    model, reference = pair(
        Stack(depth=1, block=block), policy=Block, recompute=again == "recompute"
    )
    assert_trains_alike(model, reference, run, steps=1)
    assert torch.get_default_dtype() == torch.float32
    assert_close(model.input.grad, reference.input.grad)


def test_the_precision_of_float32_matmuls_is_restored_and_put_back():
    before = Numerics.current()
    with before.restored():
        torch.set_float32_matmul_precision("medium")
        lower = Numerics.current()
        with before.restored():
            assert Numerics.current() == before != lower
        assert torch.get_float32_matmul_precision() == "medium"
    assert Numerics.current() == before
