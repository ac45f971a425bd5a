"""An unsharded weight never outlives its gather, and a stale one is never used."""

import gc
import weakref

import pytest
import torch
from architectures import llama, text
from ranks import on_ranks
from reference import (
    WIDTH,
    Block,
    Stack,
    assert_close,
    assert_trains_alike,
    average_gradients,
    both_modes,
    capture,
    pair,
    rank,
    square_loss,
)
from torch import nn

import shardpass


class Sparse(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.values = nn.Parameter(torch.randn(width * width) / width)
        self.register_buffer("where", torch.ones(width, width).nonzero().t().contiguous())

    def forward(self, x):
        matrix = torch.sparse_coo_tensor(self.where, self.values, check_invariants=False)
        return x + torch.sparse.mm(matrix, x.t()).t()


@on_ranks(2)
def test_a_weight_as_sparse_values():
    assert_trains_alike(*pair(Stack(4, block=Sparse)), square_loss, steps=2)


# Its schema and its fake kernel both hide that it returns its input.
_library = torch.library.Library("escaping", "DEF")
_library.define("same(Tensor x) -> Tensor")
_library.impl("same", lambda x: x.view_as(x), "CompositeExplicitAutograd")
torch.library.register_fake("escaping::same", torch.empty_like, lib=_library)


class Foreign(Block):
    def forward(self, x):
        return super().forward(x) * torch.ops.escaping.same(self.down.bias.detach())


@both_modes
@on_ranks(2)
def test_an_operator_that_hides_an_alias(mode):
    with capture(mode):
        assert_trains_alike(*pair(Stack(block=Foreign)), square_loss, steps=2)


class Keeping(Stack):
    def __init__(self, take):
        super().__init__(depth=2)
        self.take, self.kept = take, None

    def forward(self, x):
        if self.kept is None:
            self.kept = self.take(self.head.weight)
        return super().forward(x) + x @ self.kept.T


KEPT = {
    "data": lambda weight: weight.data,
    "detached": lambda weight: weight.detach(),
    "a view": lambda weight: weight.data.t().t(),
    "a copy": lambda weight: weight.data.clone(),
}


@pytest.mark.parametrize("kind", KEPT)
@on_ranks(2)
def test_what_forward_keeps_of_a_weight_follows_the_optimizer(kind):
    model, reference = pair(Keeping(KEPT[kind]))

    def run(model, step):
        return model(torch.ones(4, WIDTH, requires_grad=True) * (step + rank())).square().mean()

    assert_trains_alike(model, reference, run)
    assert_close(model.kept + 0, reference.kept)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def fused(model):
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def fused_on_local_rows(model):
    rows = [local(param).detach() for param in model.parameters()]
    for row, param in zip(rows, model.parameters(), strict=True):
        row.grad = local(param.grad)
    torch.optim.SGD(rows, 0.1, fused=True).step()


UPDATES = {
    "fused": fused,
    "fused on local rows": fused_on_local_rows,
    "data": lambda model: [p.data.mul_(0.5) for p in model.parameters()],
    "one row": lambda model: model.head.weight.data[0].fill_(3),
    "local": lambda model: [local(p.data).mul_(0.5) for p in model.parameters()],
}


@pytest.mark.parametrize("kind", UPDATES)
@on_ranks(2)
def test_weights_that_stay_for_the_next_microbatch_follow_any_write(kind):
    model, reference = pair(Stack(), memory_budget="1GiB")
    for step in range(3):
        with model.no_sync():
            loss, expected = square_loss(model, step), square_loss(reference, step)
            loss.backward()
        assert_close(loss, expected)
        expected.backward()
        average_gradients(reference)
        for each in (model, reference):
            with torch.no_grad():
                UPDATES[kind](each)
            each.zero_grad()


class SelfTraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def forward(self, prompt):
        tokens = self.model.generate(prompt, max_new_tokens=3 + rank(), do_sample=False)
        return self.model(tokens, labels=tokens).loss


@pytest.mark.slow
@on_ranks(2)
def test_generate_inside_forward():
    model, reference = pair(SelfTraining(), timeout=30)
    assert_trains_alike(model, reference, lambda m, step: m(text(step)["input_ids"]), steps=2)


@on_ranks(2)
def test_a_dropped_model_leaves_no_trace_behind():
    model = shardpass.shard_compile(Stack())
    square_loss(model, 0).backward()
    piece = model._shardpass.runner.planner.latest.pieces[0]
    alive = [weakref.ref(each) for each in (model, model.head.weight, piece.site.captured)]
    del model, piece
    gc.collect()
    gc.collect()
    assert [each() for each in alive] == [None] * 3
