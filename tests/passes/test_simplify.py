"""Needless operators go, and every number stays."""

import copy
from collections import Counter

import pytest
import torch
from lone_passes import Rewritten
from torch import nn

from shardpass.passes.transforms.prune import prune_backward
from shardpass.passes.transforms.simplify import simplify

aten = torch.ops.aten


def rotated(y):
    return torch.cat([-y[..., 3:], y[..., :3]], -1).square()


def written_through_a_view(y):
    z = y + 1
    z.view(-1, 6).t().t()[0].mul_(2)
    return z


def copied_and_written(y):
    z = y + 1
    same = z.pow(1)
    z.add_(1)
    return same.detach() * y


def reshaped_in_place(y):
    z = y.detach().flatten(0, 1) + 1
    return z.t().t().t_().sum(0)[0] * z.sum(0) * y


PROGRAMS = [
    *(rotated, written_through_a_view, copied_and_written, reshaped_in_place),
    lambda y: y[..., :2].sum() * y[..., 3:].sum(),  # a gap between the slices
    lambda y: y[..., :3].sum() * y[..., 3:5].sum(),
    lambda y: y[..., :3].sum() * y[:, 3:].sum(),
    lambda y: y.transpose(0, 1).view(5, 2, 2, 3).view(5, 2, 6).contiguous().view(-1).sin(),
]


class Model(nn.Module):
    def __init__(self, programs):
        super().__init__()
        self.layers, self.programs = nn.ModuleList(nn.Linear(4, 6) for _ in programs), programs

    def forward(self, x):
        pairs = zip(self.programs, self.layers, strict=True)
        return sum(program(layer(x)).sum() for program, layer in pairs)


def run(programs, is_dynamic=False):
    model, x = Model(programs), torch.randn(2, 5, 4, requires_grad=True)
    reference, ours = copy.deepcopy(model), Rewritten(model, [prune_backward, simplify])
    if is_dynamic:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    found = [
        [loss := call(x), *torch.autograd.grad(loss, [x, *each.parameters()])]
        for call, each in ((ours, model), (reference, reference))
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)
    return Counter(node.target for node in ours.nodes)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_needless_operators_go(is_dynamic):
    counts = run([rotated], is_dynamic)
    assert counts[aten.t.default] == 2 and counts[aten.pow.Tensor_Scalar] == 1
    assert not counts[aten.slice_backward.default]


def test_writes_and_other_slices_keep_their_meaning():
    assert run([each for each in PROGRAMS[1:] if each is not reshaped_in_place])[aten.mul_.Tensor]
    assert run([reshaped_in_place])[aten.t_.default]
