"""Optimizers that step from gradient hooks, against the same steps after backward."""

from unittest import mock

import pytest
import torch
from ranks import on_ranks
from reference import assert_same_weights, average_gradients, capture, data, pair, rank
from torch import nn

from shardpass import ShardpassError

WIDTH = 80  # for torchao, blocks of 256 elements then cross the boundary between two shards


class Skipping(nn.Module):
    """The last rank leaves out a layer, so it gets the gradients in another order."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x, skips):
        for layer in self.layers[::2] if skips else self.layers:
            x = layer(x).tanh()
        return x


def make(kind, param):
    if kind == "torchao":
        from torchao.optim import AdamW8bit

        return AdamW8bit([param], 0.01)
    return torch.optim.Adafactor([param], torch.tensor(0.01))


def stepper(kind, param):
    optimizer = make(kind, param)

    def step(_=None):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.param_groups[0]["lr"].mul_(0.5)

    return step


@pytest.mark.parametrize("ranks_differ", [False, True])
@pytest.mark.parametrize("kind", ["adafactor", "torchao"])
@on_ranks(2)
def test_steps_from_hooks_equal_steps_after_backward(kind, ranks_differ):
    model, reference = pair(Skipping(), policy=nn.Linear)
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(stepper(kind, param))
    steps = [stepper(kind, param) for param in reference.parameters()]
    with capture("eager"), mock.patch("torchao.optim.adam.torch.compile", lambda f, **_: f):
        for number in range(3):
            for each in (model, reference):
                x = data(64, WIDTH, step=number)
                each(x, ranks_differ and rank() == 1).square().sum().backward()
            average_gradients(reference)
            for step in steps:
                step()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_hook_cannot_use_a_weight_whose_step_has_to_wait():
    model, reference = pair(Skipping())
    weight = model.layers[1].weight
    optimizer = torch.optim.Muon([weight])

    def step_and_clamp(param):
        optimizer.step()
        param.data.clamp_(-0.01, 0.01)

    with weight.register_post_accumulate_grad_hook(step_and_clamp), capture("eager"):
        loss = model(data(2, WIDTH), False).sum()
        with pytest.raises(ShardpassError, match="waits for the end of backward"):
            loss.backward()
        model(data(2, WIDTH), False)
    assert_same_weights(model, reference)
