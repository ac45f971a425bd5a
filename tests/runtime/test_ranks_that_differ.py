"""Ranks that take other paths get the right gradients; those that cannot agree get an error."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import SIZES, VOCABULARY, text
from ranks import Pool, on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_no_buffer_is_held,
    assert_trains_alike,
    both_modes,
    capture,
    data,
    pair,
    rank,
    square_loss,
)
from torch import nn

import shardpass
from shardpass import ShardpassError


@pytest.mark.slow
@both_modes
@on_ranks(2, 3)
def test_a_rank_skips_units(mode):
    def run(model, step):
        skip = [(1,), (0, 1, 3), (1, 2)][(rank() + step) % 3]
        return model(data(2 + rank(), WIDTH, step=step), skip).square().mean()

    with capture(mode):
        model, reference = pair(Stack(depth=4))
        assert_trains_alike(
            model, reference, run, optimizer=lambda m: torch.optim.AdamW(m.parameters())
        )


class Optional(Stack):
    def forward(self, x):
        return super().forward(x) if rank() else x * 2


@on_ranks(2)
def test_a_rank_uses_no_weight_at_all():
    run = lambda m, step: m(data(4, WIDTH, step=step).requires_grad_()).square().mean()  # noqa: E731
    assert_trains_alike(*pair(Optional()), run)


@pytest.mark.slow
@on_ranks(2)
def test_mixtral_with_its_python_loop_over_experts():
    config = hf.MixtralConfig(
        vocab_size=VOCABULARY,
        num_key_value_heads=2,
        num_local_experts=6,
        num_experts_per_tok=1,
        experts_implementation="eager",
        **SIZES,
    )
    model, reference = pair(hf.MixtralForCausalLM(config))
    assert_trains_alike(model, reference, lambda m, step: m(**text(step, 3)).loss, steps=2)
    assert shardpass.explain(model).graphs


@pytest.mark.slow
@on_ranks(2)
def test_layerdrop():
    sizes = {**SIZES, "num_hidden_layers": 4, "ffn_dim": 22, "word_embed_proj_dim": 16}
    config = hf.OPTConfig(vocab_size=VOCABULARY, layerdrop=0.5, use_cache=False, **sizes)
    assert_trains_alike(*pair(hf.OPTForCausalLM(config)), lambda m, step: m(**text(step)).loss)


@on_ranks(2)
def test_ranks_that_agree_exchange_five_small_messages_a_step():
    model = shardpass.shard_compile(Stack(depth=6))
    group = model._shardpass.engine.group
    before = group.rounds
    square_loss(model, 0).backward()
    torch.optim.SGD(model.parameters()).step()
    assert group.rounds - before == 5


class Faulty(Stack):
    def forward(self, x, index):
        hidden = self.blocks[0](x)
        hidden = hidden + x.index_select(0, index).sum()
        return super().forward(hidden)


class Refusal(Exception):
    pass


def refuse(*_):
    raise Refusal("no")


@both_modes
@on_ranks(2)
def test_exceptions_reach_the_user_as_themselves_and_leave_a_clean_state(mode):
    model, reference = pair(Faulty())
    good, bad = torch.tensor([0]), torch.tensor([99])
    with capture(mode):
        with pytest.raises(IndexError):
            model(data(4, WIDTH), bad)
        with pytest.raises(IndexError if rank() else ShardpassError, match=r"rank 1|range"):
            model(data(4, WIDTH), bad if rank() else good)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(data(4, WIDTH + 1), good)
        with model.blocks[1].register_forward_hook(refuse), pytest.raises(Refusal):
            model(data(4, WIDTH), good)

        x = data(4, WIDTH).requires_grad_()
        scaled = x * 2
        scaled.register_hook(refuse)
        with pytest.raises(Refusal):
            model(scaled, good).sum().backward()
        assert all(isinstance(p, torch.distributed.tensor.DTensor) for p in model.parameters())
        assert_no_buffer_is_held(model)
        model.zero_grad()
        assert_trains_alike(model, reference, lambda m, s: m(data(4, WIDTH, step=s), good).mean())


@on_ranks(2)
def test_another_model_or_policy_on_one_rank():
    model = Stack(width=WIDTH + rank())
    with pytest.raises(ShardpassError, match=r"rank 0 has .* unit .* rank 1 has"):
        shardpass.shard_compile(model)
    with pytest.raises(ShardpassError, match=r"rank 0 has .*unit .* rank 1 has"):
        shardpass.shard_compile(Stack(), policy=Block if rank() else nn.Linear)
    with pytest.raises(ShardpassError, match="rank 0 has no memory_budget"):
        shardpass.shard_compile(Stack(), memory_budget="1GB" if rank() else None)
    with pytest.raises(ShardpassError, match="matches no module"):
        shardpass.shard_compile(Stack(), policy="blocks.9" if rank() else "blocks.1")
    assert all(type(param) is nn.Parameter for param in model.parameters())


@on_ranks(2)
def test_a_rank_that_makes_fewer_calls():
    model = shardpass.shard_compile(Stack(), timeout=1.5)
    if rank() == 0:
        with pytest.raises(ShardpassError, match=r"rank 1 did not answer .* unit 'blocks.0'"):
            square_loss(model, 0)
        with pytest.raises(ShardpassError, match="refuses further calls"):
            square_loss(model, 0)
    dist.barrier()
    assert_trains_alike(*pair(Stack()), square_loss, steps=1)


@on_ranks(2)
def test_a_rank_that_skips_backward():
    model = shardpass.shard_compile(Stack())
    loss = square_loss(model, 0)
    with pytest.raises(ShardpassError, match=r"out of step: rank \d is at .* unit"):
        loss.backward() if rank() else square_loss(model, 1)


def die_in_forward():
    model = Stack(block=BreakingBlock)
    if rank() == 2:
        model.blocks[1].register_forward_pre_hook(lambda *_: os._exit(1))
    shardpass.shard_compile(model, timeout=20)
    with capture("eager"), pytest.raises(ShardpassError) as error:
        square_loss(model, 0)
    return str(error.value)


def get_stuck_in_forward():
    model = Stack()
    if rank() == 1:
        model.blocks[1].register_forward_pre_hook(lambda *_: time.sleep(4))
    shardpass.shard_compile(model, timeout=1.5)
    with capture("eager"), pytest.raises(ShardpassError) as error:
        square_loss(model, 0)
    return str(error.value)


@pytest.mark.slow
def test_a_rank_that_dies_or_is_stuck_is_named():
    ranks = Pool(3)
    try:
        first, _, last = ranks.run(get_stuck_in_forward)
        assert all("rank 1 " in message and "blocks.1" in message for message in (first, last))
        *survivors, _ = ranks.run(die_in_forward, may_die=[2])
        assert all("rank 2 " in message and "blocks." in message for message in survivors)
    finally:
        ranks.close()
