"""Whatever eager autograd allows."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from architectures import gpt2, llama, text
from ranks import DEVICE, on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_close,
    assert_trains_alike,
    averaged,
    both_modes,
    bytes_moved,
    capture,
    data,
    pair,
    rank,
    square_loss,
    whole,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardpass


@dataclass
class Result:
    features: torch.Tensor
    score: torch.Tensor
    other: dict


class TwoHeads(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.other = nn.Linear(WIDTH, 3)
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        features = self.blocks[1](self.drop(self.norm(self.blocks[0](x))))
        return Result(features, self.head(features), {"nested": [self.other(features)]})


def call(model, step):
    return model(data(4, WIDTH, step=step))


def unused_output(model, step):
    return call(model, step).score.square().mean()


def outputs_that_differ_by_rank(model, step):
    result = call(model, step)
    return (result.score if rank() else result.other["nested"][0]).square().mean()


def several_forwards(model, step):
    call(model, step + 9)  # never used
    return (call(model, step).score * call(model, step + 5).score).mean()


def retained_graph(model, step):
    result = call(model, step)
    result.score.mean().backward(retain_graph=True)
    return result.features.square().mean()


def backwards_in_another_order(model, step):
    first, second = unused_output(model, step), unused_output(model, step + 5)
    first.backward()
    return second + unused_output(model, step + 7)


def gradient_penalty(model, step):
    x = data(4, WIDTH, step=step).requires_grad_()
    score = model(x).score
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.mean() + slope.square().mean()


def input_gradient_alone(model, step):
    x = data(4, WIDTH, step=step).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).score.sum(), x)
    assert all(param.grad is None for param in model.parameters())
    return model(x.detach() + 0.1 * slope).score.square().mean()


def write_to_an_output(model, step):
    return call(model, step).score.mul_(3).relu_().mean()


def hook_on_an_inner_output(model, step):
    result = call(model, step)
    result.features.register_hook(lambda grad: -2 * grad)
    return result.score.square().mean()


def retained_inner_gradient(model, step):
    result = call(model, step)
    result.features.retain_grad()
    (result.score.square().mean() + result.features.mean()).backward()
    return result.features.grad.square().sum()


def penalty_on_an_inner_output(model, step):
    result = call(model, step)
    total = result.score.square().sum() + result.features.sin().sum()
    (slope,) = torch.autograd.grad(total, result.features, create_graph=True)
    return slope.square().mean()


def chosen_inputs(model, step):
    loss = unused_output(model, step)
    loss.backward(inputs=list(model.blocks[0].parameters()))
    return loss.detach()


def checkpointed_from_outside(model, step):
    x = data(4, WIDTH, step=step).requires_grad_()
    return checkpoint(lambda x: model(x).score, x, use_reentrant=bool(step)).square().mean()


def accumulated(model, step):
    with getattr(model, "no_sync", torch.enable_grad)():
        unused_output(model, step + 3).backward()
    outputs_that_differ_by_rank(model, step + 6).backward()
    return call(model, step).features.mean()


LOOPS = [
    unused_output,
    outputs_that_differ_by_rank,
    several_forwards,
    retained_graph,
    backwards_in_another_order,
    gradient_penalty,
    input_gradient_alone,
    write_to_an_output,
    hook_on_an_inner_output,
    retained_inner_gradient,
    penalty_on_an_inner_output,
    chosen_inputs,
    checkpointed_from_outside,
    accumulated,
]


@pytest.mark.parametrize("loop", LOOPS)
@on_ranks(2)
def test_loops(loop):
    for mode in ("graph", "eager"):
        torch.manual_seed(0)
        with capture(mode):
            assert_trains_alike(*pair(TwoHeads(), policy=Block), loop, steps=2)


@both_modes
@on_ranks(2)
def test_autograd_grad_of_parameters_to_second_order(mode):
    model, reference = pair(Stack(depth=2))
    with capture(mode):
        grads = torch.autograd.grad(square_loss(model, 0), model.parameters(), create_graph=True)
        assert all(param.grad is None for param in model.parameters())
        sum(whole(grad).square().sum() for grad in grads).backward()

    params = list(reference.parameters())
    own = torch.autograd.grad(square_loss(reference, 0), params, create_graph=True)
    means = [averaged(grad, grad) for grad in own]
    second = torch.autograd.grad(own, params, [2 * mean for mean in means])
    for param, grad, mean, expected in zip(model.parameters(), grads, means, second, strict=True):
        assert_close(grad, mean)
        assert_close(param.grad, averaged(expected, expected))


@both_modes
@on_ranks(2)
def test_parameter_hooks_run_once_and_only_with_a_gradient(mode):
    calls = []
    model = TwoHeads()
    model.head.weight.register_hook(lambda grad: grad * 0)
    shardpass.shard_compile(model)
    model.other.weight.register_hook(lambda grad: calls.append("unused"))
    model.other.bias.register_post_accumulate_grad_hook(lambda p: calls.append("unused"))
    model.head.bias.register_post_accumulate_grad_hook(lambda p: calls.append(p is model.head.bias))
    with capture(mode):
        for step in range(2):
            unused_output(model, step).backward()
    assert calls == [True, True]
    assert not whole(model.head.weight.grad).any()
    assert len(model.other.weight._backward_hooks) == 1


class Checkpointed(Stack):
    def __init__(self, block, reentrant):
        super().__init__(block=block)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.reentrant = reentrant

    def through(self, block, x):
        return nn.functional.dropout(block(x), 0.3) * self.gain

    def forward(self, x, skip):
        for index, block in enumerate(self.blocks):
            if index != skip:
                x = checkpoint(partial(self.through, block), x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("block", [Block, BreakingBlock])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing_where_a_rank_skips_a_block(block, reentrant):
    def run(model, step):
        x = data(4, WIDTH, step=step).requires_grad_()
        return model(x, skip=1 if rank() else None).square().mean()

    assert_trains_alike(*pair(Checkpointed(block, reentrant)), run, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama, gpt2])
@on_ranks(2)
def test_transformers_checkpointing_stays_in_the_graphs(build):
    model = build()
    model.gradient_checkpointing_enable()
    model, reference = pair(model, reshard_after_forward=True)
    assert_trains_alike(model, reference, lambda m, step: m(**text(step)).loss, steps=2)
    report = shardpass.explain(model)
    assert len(report.graphs) == 2 and not report.eager_regions
    losses = []
    forward, _ = bytes_moved(model, lambda: losses.append(model(**text(0)).loss))
    backward, _ = bytes_moved(model, losses[0].backward)
    assert backward <= forward


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class Unusual(Block):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        hidden = super().forward(Scale.apply(x, self.gain))
        hidden[:, :2] *= 2
        return hidden[:, :4], hidden[:, 2:], self.gain, self.up.weight.T, x


@both_modes
@on_ranks(2)
def test_custom_functions_views_and_returned_weights(mode):
    def run(model, step):
        left, right, gain, weight, x = model(data(4, WIDTH, step=step))
        left.mul_(3)
        return right.square().mean() + (x * gain).mean() + (x @ weight).square().mean()

    with capture(mode):
        assert_trains_alike(*pair(Unusual()), run)


class ReturnsView(Block):
    def forward(self, x):
        return super().forward(x), self.up.weight[1:].t()


class ReadsByOffset(Block):
    def forward(self, x):
        return super().forward(x), self.up.weight[1:].as_strided((WIDTH, 2), (1, WIDTH), 3) * 2


@pytest.mark.parametrize("block", [ReturnsView, ReadsByOffset])
@on_ranks(2)
def test_offsets_count_from_the_weight_and_not_from_its_buffer(block):
    def run(model, step):
        hidden, weight = model(data(4, WIDTH, step=step))
        return (hidden @ weight).square().mean()

    assert_trains_alike(*pair(block()), run, steps=1)


class Forces(Stack):
    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            energy = super().forward(x).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0] + self.blocks[0](x)


@on_ranks(2)
def test_autograd_inside_forward():
    assert_trains_alike(*pair(Forces()), square_loss)


@both_modes
@on_ranks(2)
def test_autocast(mode):
    def run(model, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(data(4, WIDTH, step=step)).float().square().mean()

    with capture(mode):
        assert_trains_alike(*pair(Stack()), run, steps=1)


@both_modes
@on_ranks(2)
def test_a_step_between_forward_and_backward_raises_as_unsharded(mode):
    model = shardpass.shard_compile(Stack(), reshard_after_forward=False)
    with capture(mode):
        loss = square_loss(model, 0)
        with torch.no_grad():
            model.head.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
