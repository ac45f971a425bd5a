import pytest
import torch
from ranks import DEVICE, on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_trains_alike,
    data,
    link_of,
    operators,
    pair,
    square_loss,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardpass
from shardpass.passes.ir import ops

ACTIVATION = nn.Tanh()  # no part of the model, as transformers' kernels are


class Dropping(Block):
    def forward(self, x):
        hidden = ACTIVATION(functional.dropout(self.up(x), 0.4))
        return x + self.down(hidden * torch.rand_like(hidden))


class Normalizing(Block):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width + 4)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x)).relu_())


class WritingThroughViews(Block):
    def forward(self, x):
        hidden = self.up(x)
        before = (hidden + 1).sin()
        hidden[:, :3] *= 2
        return x + self.down(hidden.cos() * before)


class ChangingItsInput(Block):
    def forward(self, x):
        hidden = self.up((x + 1).sin()).tanh()
        x += self.down(hidden)
        return x


class Counting(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        hidden = (self.up(x) + self.calls).tanh()
        self.calls += 0.25
        return x + self.down(hidden.sin())


class Checkpointed(Dropping):
    def forward(self, x):
        return checkpoint(super().forward, x.sin().sin(), use_reentrant=False)


def recomputing(module):
    return isinstance(module, Block) and {"recompute": True}


def count(graph, name):
    return sum(name in target for target in operators(graph))


@pytest.mark.parametrize(
    "block", [Dropping, Normalizing, WritingThroughViews, ChangingItsInput, Counting, Checkpointed]
)
@on_ranks(2)
def test_changes_no_number(block):
    model, reference = pair(Stack(depth=2, block=block), policy=recomputing)
    assert_trains_alike(model, reference, square_loss)
    report = shardpass.explain(model)
    assert report.is_fully_captured
    _, backward = report.graphs
    assert count(backward, "aten.addmm") or count(backward, "aten.sin")

    draws = []
    for each in (model, reference):
        torch.manual_seed(1)
        square_loss(each, 0).backward()
        draws.append(torch.rand(3))
    assert torch.equal(*draws)


@on_ranks(2)
def test_saves_only_the_inputs_of_units_and_gathers_once():
    model, reference = pair(Stack(block=Dropping), policy=recomputing, reshard_after_forward=True)
    assert_trains_alike(model, reference, lambda m, step: m(data(3 + step, WIDTH)).sum())
    saved = []
    link, before = link_of(model), link_of(model).bytes_gathered
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(data(5, WIDTH)).sum()
    in_forward = link.bytes_gathered - before
    loss.backward()
    assert [t.shape for t in saved if t.is_floating_point()] == [(5, WIDTH)] * 4
    assert link.bytes_gathered - before <= 2 * in_forward
    _, backward = shardpass.explain(model).graphs
    assert len(ops.find(backward.graph, *ops.GATHERS)) == 4


@on_ranks(2)
def test_applies_to_the_chosen_block_where_one_capture_serves_all():
    class Interrupted(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = block(x)
                torch._dynamo.graph_break()
            return self.head(x)

    def policy(name, module):
        return isinstance(module, Block) and {"recompute": name == "blocks.1"}

    torch.compiler.reset()  # on torch 2.11, earlier tests' blocks count towards Dynamo's limit
    model, reference = pair(Interrupted(), policy=policy)
    assert_trains_alike(model, reference, square_loss)
    _, backward = shardpass.explain(model).graphs
    regions = backward.graph.find_nodes(op="call_module")
    repeating = [n for n in regions if "aten.addmm" in backward.get_submodule(n.target).code]
    assert [ops.units_of(node) for node in repeating] == [("blocks.1",)]


@on_ranks(2)
def test_an_inner_unit_can_decline():
    def policy(name, module):
        return {"blocks.0": {"recompute": True}, "blocks.0.up": {"recompute": False}}.get(name)

    model, reference = pair(Stack(depth=1, block=Dropping), policy=policy)
    assert_trains_alike(model, reference, square_loss)
    _, backward = shardpass.explain(model).graphs
    assert count(backward, "aten.tanh.") and not count(backward, "aten.addmm")


@on_ranks(2)
def test_a_unit_that_breaks_the_graph_is_still_right():
    model, reference = pair(Stack(depth=2, block=BreakingBlock), policy=recomputing)
    assert_trains_alike(model, reference, square_loss)


@on_ranks(2)
def test_casts_of_weights_under_autocast_are_made_again_and_never_saved():
    model, reference = pair(Stack(depth=2), policy=recomputing)
    saved = []

    def run(each, step):
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t) or t, lambda t: t
        )
        saved.clear()
        with torch.autocast(DEVICE, torch.bfloat16), hooks:
            loss = each(data(3, WIDTH, step=step)).float().sum()
        assert each is reference or {len(tensor) for tensor in saved} == {3}
        return loss

    assert_trains_alike(model, reference, run, steps=1)
