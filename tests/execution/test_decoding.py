"""With room in the budget, one gather serves a whole `generate`."""

import pytest
import torch
from architectures import VOCABULARY, llama
from ranks import on_ranks
from reference import (
    WIDTH,
    Stack,
    assert_close,
    assert_same_weights,
    assert_trains_alike,
    bytes_moved,
    data,
    pair,
    rank,
    square_loss,
    tokens,
)
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass

AMPLE = {"memory_budget": "1GiB"}


@on_ranks(2)
def test_each_weight_travels_once_however_long_each_rank_goes_on():
    model, reference = pair(llama(eos_token_id=None).eval(), **AMPLE)
    prompt, results = tokens(VOCABULARY, 1, 4), []
    options = {"max_new_tokens": 5 + 9 * rank(), "do_sample": False}
    moved = bytes_moved(model, lambda: results.append(model.generate(prompt, **options)))
    assert torch.equal(results[0], reference.generate(prompt, **options))
    assert moved == (sum(-(-len(p) // 2) * p[0].nbytes for p in reference.parameters()), 0)


class Looping(Stack):
    def generate(self, x, between=lambda model: None, tokens=3):
        with torch.no_grad():
            for _ in range(tokens):
                x = x + self(x).mean()
                between(self)
        return x


@on_ranks(2)
def test_a_tight_budget_gathers_for_each_token():
    model = Looping(width=64)
    state = 4 * sum(param.nbytes for param in model.parameters()) // 2
    model, reference = pair(model, memory_budget=int(state * 1.6))
    x = data(1, 64)
    assert_close(model.generate(x), reference.generate(x))
    one, three = (bytes_moved(model, lambda n=n: model.generate(x, tokens=n))[0] for n in (1, 3))
    assert three > 2 * one


def in_place(model):
    model.head.weight.mul_(2)


def through_data(model):
    model.head.weight.data.mul_(2)


def new_data(model):
    model.head.weight.data = model.head.weight.data + 1


def frozen(model):
    model.head.bias.requires_grad_(False)


@pytest.mark.parametrize("between", [in_place, through_data, new_data, frozen])
@on_ranks(2)
def test_what_it_does_to_weights_lasts(between):
    def run(model, step):
        return model.generate(data(2, WIDTH), between).mean() * square_loss(model, step)

    model, reference = pair(Looping(1), **AMPLE)
    assert_trains_alike(model, reference, run, steps=2)
    assert model.head.bias.requires_grad == reference.head.bias.requires_grad


class Scoring(Stack):
    def generate(self, x, is_called=True):
        with torch.no_grad():
            x = x + self(x).mean()
        return (self(x) if is_called else x @ self.head.weight.T).square().mean()


@on_ranks(2)
def test_gradients_in_generate_are_right_or_refused():
    model, reference = pair(Scoring(1), **AMPLE)
    assert_trains_alike(model, reference, lambda m, step: m.generate(data(2, WIDTH)), steps=2)
    with pytest.raises(shardpass.ShardpassError, match="calls without gradients"):
        model.generate(data(2, WIDTH), is_called=False).backward()


@on_ranks(2)
def test_mixed_precision_and_an_exception_leave_the_shards_exact():
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model, reference = pair(Looping(1), mixed_precision=policy, **AMPLE)
    assert model(data(2, WIDTH)).dtype == model.generate(data(2, WIDTH).bfloat16()).dtype
    with pytest.raises(ZeroDivisionError):
        model.generate(data(2, WIDTH), lambda _: 1 / 0)
    assert_same_weights(model, reference)
