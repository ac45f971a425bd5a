"""What a forward does to its parameters besides reading them, and transforms around a call."""

import pytest
import torch
from ranks import on_ranks
from reference import WIDTH, Block, assert_trains_alike, capture, data, pair, square_loss
from torch.autograd import forward_ad

import shardpass


class Scripted(Block):
    def __init__(self, script):
        super().__init__()
        self.script = script

    def forward(self, x):
        return self.script(self, super().forward, x)


def freeze(model, forward, x):
    for param in model.up.parameters():
        param.requires_grad = False
    return forward(x)


def freeze_for_a_while(model, forward, x):
    model.up.requires_grad_(False)
    x = forward(x)
    model.up.requires_grad_(True)
    return forward(x)


def swap_data_and_back(model, forward, x):
    kept = model.down.weight.data
    model.down.weight.data = kept.sign()
    x = forward(x)
    model.down.weight.data = kept
    return x


def keep_an_attribute(model, forward, x):
    if not hasattr(model.up.bias, "first"):
        model.up.bias.first = model.up.bias.data.clone()
    return forward(x) * model.up.bias.first.sum()


def add_a_hook(model, forward, x):
    if not hasattr(model, "handle"):
        model.handle = model.up.weight.register_hook(lambda grad: 2 * grad)
    return forward(x)


@pytest.mark.parametrize(
    "script", [freeze, freeze_for_a_while, swap_data_and_back, keep_an_attribute, add_a_hook]
)
@on_ranks(2)
def test_a_forward_that_changes_its_parameters(script):
    def run(model, step):
        model.up.requires_grad_(script is not freeze_for_a_while or step == 0)
        return square_loss(model, step)

    for mode in ("graph", "eager"):
        torch.manual_seed(0)
        with capture(mode):
            assert_trains_alike(*pair(Scripted(script)), run, steps=2)


@on_ranks(2)
def test_explain_leaves_the_parameters_as_they_are():
    for script in (freeze, keep_an_attribute):
        model = shardpass.shard_compile(Scripted(script))
        shardpass.explain(model, (data(4, WIDTH),))
        assert model.up.bias.requires_grad and not hasattr(model.up.bias, "first")


def with_dual_numbers(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "dual numbers": with_dual_numbers,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@on_ranks(2)
def test_transforms_over_inputs(name):
    def run(model, step):
        return TRANSFORMS[name](model, data(2, WIDTH, step=step)).square().mean()

    assert_trains_alike(*pair(Block()), run, steps=2)


@on_ranks(2)
def test_anomaly_detection():
    with torch.autograd.set_detect_anomaly(True):
        assert_trains_alike(*pair(Block()), square_loss, steps=1)
