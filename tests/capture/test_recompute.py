from functools import partial

import pytest
import torch
from architectures import llama, text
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
from tensor_memory import Regression, measure_training
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardpass
from shardpass.passes import ops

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
@pytest.mark.parametrize("level", [True, "cheap"])
@on_ranks(2)
def test_changes_no_number(block, level):
    model, reference = pair(Stack(depth=2, block=block), policy=Block, recompute=level)
    assert_trains_alike(model, reference, square_loss)
    report = shardpass.explain(model)
    assert report.is_fully_captured
    _, backward = report.graphs
    if level is True:
        assert count(backward, "aten.addmm") or count(backward, "aten.sin")
    elif block is not Checkpointed:
        assert not count(backward, "aten.addmm")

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
def test_finds_its_units_inside_a_wrapper_that_passes_attributes_on():
    class Wrapper(nn.Module):  # as PEFT's
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                if name == "inner":
                    raise
                return getattr(self.inner, name)

        def forward(self, x):
            return self.inner(x)

    model = shardpass.shard_compile(Wrapper(Stack(depth=1)), policy=recomputing)
    report = shardpass.explain(model, (data(4, WIDTH),))
    assert count(report.graphs[1], "aten.addmm") and "__dict__" not in str(report)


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


class Gated(Block):
    def __init__(self, width):
        super().__init__(width)
        self.gate, self.up = nn.Linear(width, 5 * width), nn.Linear(width, 5 * width)
        self.down, self.norm = nn.Linear(5 * width, width), nn.RMSNorm(width)

    def forward(self, x):
        normal = self.norm(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


def saved_widths(model):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(data(4, WIDTH))
    return sorted(tensor.shape[1] for tensor in saved if tensor.shape[1:] > (1,))


@on_ranks(2)
def test_cheap_saves_only_inputs_and_products():
    model, reference = pair(Stack(depth=2, block=Gated), recompute="cheap")
    assert_trains_alike(model, reference, square_loss, steps=1)
    assert saved_widths(model) == [WIDTH] * 3 + [5 * WIDTH] * 4


class Selective(Gated):
    def forward(self, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(self.dropping, x, use_reentrant=False, context_fn=contexts)

    def dropping(self, x):
        return functional.dropout(super().forward(x), 0.3).sin()


@on_ranks(2)
def test_a_selective_checkpoint_keeps_what_its_policy_says():
    model, reference = pair(Stack(depth=2, block=Selective))
    assert_trains_alike(model, reference, square_loss, steps=2)
    _, backward = shardpass.explain(model).graphs
    assert count(backward, "aten.silu.") == 2 and not count(backward, "aten.addmm")
    assert saved_widths(model).count(5 * WIDTH) == 4


@pytest.mark.slow
@on_ranks(2)
def test_a_selective_checkpoint_around_captured_blocks():
    model = llama(num_hidden_layers=17, use_cache=False)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    model, reference = pair(model)
    assert_trains_alike(model, reference, lambda m, step: m(**text(step)).loss)
    work = []
    for each in (model, reference):
        with torch.profiler.profile() as profiler:
            each(**text(0)).loss.backward()
        products = (event for event in profiler.events() if event.name == "aten::mm")
        work.append(sum("resolve_conj" in str([c.name for c in e.cpu_children]) for e in products))
    assert DEVICE != "cpu" or 0 < work[0] <= work[1]


@pytest.mark.slow
@on_ranks(2)
def test_the_tightest_budget_runs_wide_stretches_in_tiles():
    def run(model, step=0):
        return model(data(2, 600 - 7 * step, WIDTH, step=step))

    def build():
        torch.manual_seed(0)
        return Regression(2, WIDTH, Gated)

    with pytest.raises(shardpass.ShardpassError) as refusal:
        run(shardpass.shard_compile(build(), memory_budget=1))
    model, reference = pair(build(), memory_budget=refusal.value.smallest)
    assert_trains_alike(model, reference, run, steps=2)
    assert measure_training(model, run) <= refusal.value.smallest
    assert [count(graph, "in_tiles") for graph in shardpass.explain(model).graphs] == [2, 2]
    whole = shardpass.shard_compile(build(), recompute=True)
    assert refusal.value.smallest < 0.5 * measure_training(whole, run)
