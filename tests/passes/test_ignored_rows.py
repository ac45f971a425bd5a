"""Rows whose label is ignored stay out of the head, and no number changes."""

import copy

import pytest
import torch
from lone_passes import Rewritten
from ranks import on_ranks
from reference import assert_trains_alike, pair, rank, tokens
from torch import nn
from torch.nn import functional as F

import shardpass
from shardpass.passes.transforms.ignored_rows import skip_ignored_rows
from shardpass.passes.transforms.prune import prune_backward
from shardpass.passes.transforms.simplify import simplify
from shardpass.passes.transforms.zero_rows import skip_zero_rows

CLASSES = 40


def plain(z, y, **options):
    return F.cross_entropy(z.float().view(-1, CLASSES), y.view(-1), **options)


SKIPPING = {
    "plain": plain,
    "soft cap, weights": lambda z, y: plain((z / 5).tanh() * 5, y, weight=torch.arange(40.0)),
}
NOT_SKIPPING = {
    "two terms": lambda z, y: plain(z, y) + z.logsumexp(-1).square().mean(),
    "by sequence": lambda z, y: plain(z * torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1), y),
    "shifted": lambda z, y: plain(z[:, :-1].contiguous(), y[:, 1:].contiguous()),
}


class Head(nn.Module):
    def __init__(self, loss=plain):
        super().__init__()
        self.body, self.head, self.loss = nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES), loss

    def forward(self, ids, labels):
        logits = self.head(self.body(ids))
        return self.loss(logits, labels), logits


def labelled(ids, prompts):
    return ids.masked_fill(torch.arange(ids.shape[1]) < torch.tensor(prompts)[:, None], -100)


@pytest.mark.parametrize("name", [*SKIPPING, *NOT_SKIPPING])
def test_values_and_gradients_stay(name):
    model = Head((SKIPPING | NOT_SKIPPING)[name])
    reference, ids = copy.deepcopy(model), torch.randint(CLASSES, (3, 32))
    ours = Rewritten(model, [skip_ignored_rows, prune_backward], skips_rows=frozenset([1]))
    for prompts, uses_logits in [([30, 9, 32], False), ([32] * 3, False), ([1, 0, 20], True)]:
        found = []
        for call, each in ((ours, model), (reference, reference)):
            loss, logits = call(ids, labelled(ids, prompts))
            total = loss + logits.square().mean() if uses_logits else loss
            found.append([loss, logits + 0, *torch.autograd.grad(total, [*each.parameters()])])
        torch.testing.assert_close(*found, equal_nan=True)
    assert any("only" in node.kwargs for node in ours.nodes) == (name in SKIPPING)


@on_ranks(2)
def test_a_budget_skips_them_unless_told_not_to():
    def loss(model, step):
        ids = tokens(CLASSES, 2, 64, step=step)
        return model(ids, labelled(ids, [48, 48 + 8 * rank()]))[0]

    work = {}
    for disable in ("skip_ignored_rows", None):
        torch.manual_seed(0)
        model, reference = pair(Head(), memory_budget="1GiB", disable=disable)
        assert_trains_alike(model, reference, loss, steps=2)
        with torch.profiler.profile(with_flops=True) as profiler:
            loss(model, 0).backward()
        work[disable] = sum(e.flops for e in profiler.events() if e.name == "aten::addmm")
    assert 0 < work[None] <= work["skip_ignored_rows"] / 4
    assert "label is ignored" in str(shardpass.explain(model))


class Block(nn.Module):
    """Its first layer has its weight as in GPT-2, and feeds a sum over the positions."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(8, 8) / 8)
        self.up, self.down = nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        x = x + (x @ self.mix).cumsum(1) / 8
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.body, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, ids, labels):
        x = self.body(ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()), x


def flops_of(function):
    with torch.profiler.profile(with_flops=True) as profiler:
        function()
    return sum(e.flops for e in profiler.events() if e.name == "aten::mm")


def test_the_last_blocks_backward_leaves_out_just_the_rows_that_are_zero():
    model = Stack()
    reference, ids = copy.deepcopy(model), torch.randint(CLASSES, (2, 32))
    ours = Rewritten(model, [prune_backward, simplify, skip_zero_rows], last_block=("blocks.1",))
    # For each row that is left out, two matmuls of each of two layers.
    for prompts, reads_all, rows in [([24, 20], 0, 44), ([8, 0], 0, 0), ([24, 20], 1, 0)]:
        found, work = [], []
        for call, each in ((ours, model), (reference, reference)):
            loss, hidden = call(ids, labelled(ids, prompts))
            total = loss + reads_all * hidden.square().mean()
            each.zero_grad()
            work.append(flops_of(total.backward))
            found.append([param.grad for param in each.parameters()])
        torch.testing.assert_close(*found)
        assert work[1] - work[0] == rows * 4 * 2 * 8 * 24


@on_ranks(2)
def test_a_budget_finds_the_last_block_of_a_deep_model():
    def loss(model, step):
        ids = tokens(CLASSES, 1, 64, step=step)
        return model(ids, labelled(ids, [48 * rank() + 8]))[0]

    torch.manual_seed(0)
    model, reference = pair(Stack(17).double(), memory_budget="1GiB")
    assert_trains_alike(model, reference, loss, steps=2)
    lines = [line for line in str(shardpass.explain(model)).splitlines() if "mm_of_rows" in line]
    assert lines and all("blocks.16" in line for line in lines)
