"""A budget for calls in many pieces, from the first step on."""

import re

import peft
import pytest
import torch
from architectures import llama
from ranks import on_ranks
from reference import Block, BreakingBlock, Stack, assert_trains_alike, data, pair, rank, tokens
from tensor_memory import Regression, empty_pool

import shardpass
from benchmarks.tensor_memory import peak_of_step
from shardpass import ShardpassError

WIDTH = 64


class Deep(Block):
    def forward(self, x):
        return x + self.down(self.up(x).tanh().sin().sin())


@torch.compiler.disable
def hungry(module, args, output):
    """Keeps 16 times its input for backward."""
    return output.repeat(1, 16).sin().view(len(output), 16, -1).mean(1)


def with_breaks():
    model = Regression(18, WIDTH, Deep)
    for block in model.blocks[3::6]:
        block.register_forward_hook(hungry)
    return model


def deep_llama(checkpointing=None, lora=False):
    model = llama(num_hidden_layers=18, use_cache=False)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config) if lora else model


def rows(model, step=0, count=256):
    return model(data(count, WIDTH, step=step))


def words(model, step=0):
    ids = tokens(53, 4, 64, step=step)
    return model(input_ids=ids, labels=ids).loss


CASES = {
    "breaks": (with_breaks, rows),
    "lora, checkpointed": (lambda: deep_llama(False, lora=True), words),
    "reentrant": (lambda: deep_llama(True), words),
}


def smallest_budget(build, run):
    model = shardpass.shard_compile(build(), memory_budget=1)
    with pytest.raises(ShardpassError, match="too small") as refused:
        run(model)
    return int(re.search(r"smallest that fits is (\d+) bytes", str(refused.value))[1])


def peaks(model, run, steps=3):
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=0)

    def step():
        run(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    empty_pool(model)
    return [peak_of_step(model, optimizer, step) for _ in range(steps)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_the_smallest_budget_holds_in_every_step(name):
    build, run = CASES[name]
    budget = smallest_budget(build, run)
    torch.manual_seed(0)
    model, reference = pair(build(), memory_budget=budget)
    measured = peaks(model, run)
    assert 0.75 * budget < max(measured) <= budget, (measured, budget)
    assert shardpass.explain(model).ran_as_planned
    assert_trains_alike(model, reference, run, steps=1)


@pytest.mark.slow
@on_ranks(2)
def test_a_longer_input_on_one_rank_runs_leanly_and_then_gets_its_own_plan():
    def build():
        return Regression(18, WIDTH, Deep)

    budget = smallest_budget(build, rows) * 5 // 4
    model, reference = pair(build(), memory_budget=budget)
    planned, recomputing = [], []

    def run(each, step):
        loss = rows(each, step, count=256 if rank() and step >= 2 else 8)
        if each is model:
            report = shardpass.explain(model)
            planned.append(report.ran_as_planned)
            recomputing.append(any(unit.options["recompute"] for unit in report.units))
        return loss

    assert_trains_alike(model, reference, run, steps=4)
    assert planned == [False, True, False, True]
    assert recomputing == [False, False, bool(rank()), bool(rank())]
    assert max(peaks(model, lambda m: rows(m, count=256 if rank() else 8), steps=2)) <= budget
    with pytest.raises(ShardpassError, match="too small"):
        rows(model, count=1024 if rank() else 8)


class Repeating(Stack):
    def forward(self, x, times):
        return super().forward(x.repeat(times, 1)).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_a_call_that_grows_by_another_argument_is_refused_like_a_larger_input():
    model = shardpass.shard_compile(Repeating(4, 96, BreakingBlock), memory_budget="2.5MB")
    for times in (1, 2, 2, 2):
        model(data(64, 96), times).backward()
    with pytest.raises(shardpass.ShardpassError, match="too small"):
        for _ in range(2):
            model(data(64, 96), 24).backward()
