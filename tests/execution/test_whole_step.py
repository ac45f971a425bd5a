"""A budget covers all that lives between two optimizer steps, and the report says what that is."""

import gc
import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from ranks import on_ranks, on_simulated_device, slow
from reference import Block, BreakingBlock, Stack, data, rank
from tensor_memory import Regression, measure_training
from test_budget import ROWS, WIDTH, build, chosen, loss

import shardpass
from benchmarks.tensor_memory import peak_of_step
from shardpass import ShardpassError
from shardpass.capture import progress
from shardpass.passes.planning.budget import required


def just_enough(make=build, rows=None, **options):
    """The budget in which a model fits without recompute."""
    model = shardpass.shard_compile(make(), prefetch=0, reshard_after_forward=True, **options)
    example = data(ROWS, WIDTH) if rows is None else rows
    return required(shardpass.explain(model, args=(example,)).memory)


@on_ranks(2)
def test_the_first_step_holds_with_two_forwards():
    budget = just_enough(rows=data(8 * ROWS, WIDTH))
    model = shardpass.shard_compile(build(), memory_budget=budget)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        (loss(model, 0, 8 * ROWS) + loss(model, 1, 8 * ROWS)).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert peak_of_step(model, optimizer, step) <= budget
    assert peak_of_step(model, optimizer, step) <= budget


def by_parts(model, x):
    for block in model.blocks:
        x = block(x)
    return model.head(x).square().mean()


def with_a_call_between(model, x):
    total = model(x)
    with torch.no_grad():
        model(torch.cat([x, x]))
    return total


@pytest.mark.parametrize(("run", "share"), [(by_parts, 0.6), slow(with_a_call_between, 1.05)])
@on_ranks(2)
def test_calls_of_other_kinds_count(run, share):
    x = data(8 * ROWS, WIDTH)
    budget = int(share * just_enough(rows=x))
    model = shardpass.shard_compile(build(), memory_budget=budget)
    assert measure_training(model, lambda each: run(each, x)) <= budget


@pytest.mark.slow
@on_ranks(2)
def test_a_step_with_more_calls_than_the_last_warns_once():
    x = data(8 * ROWS, WIDTH)
    budget = int(1.1 * just_enough(rows=x))
    model = shardpass.shard_compile(build(), memory_budget=budget)
    measure_training(model, lambda each: each(x))
    with pytest.warns(UserWarning, match="other calls hold"):
        (model(x) + model(x)).backward()
    model.zero_grad()
    assert measure_training(model, lambda each: each(x) + each(x)) <= budget
    assert any("other calls" in held.what for held in shardpass.explain(model).at_peak)


@on_ranks(2)
def test_a_teacher_counts_against_the_budget():
    budget = just_enough(rows=data(8 * ROWS, WIDTH))
    teacher = shardpass.shard_compile(Stack(1, WIDTH), memory_budget=budget)
    student = shardpass.shard_compile(build(), memory_budget=budget)
    for step in range(2):
        total = loss(student, step, 8 * ROWS)
        with torch.no_grad():
            target = teacher(data(ROWS, WIDTH))
        (total * target.mean()).backward()
        student.zero_grad()
    report, own = shardpass.explain(student), shardpass.explain(teacher).memory
    assert report.memory.other_models >= own.shards + own.activations
    assert report.peak_bytes <= budget and any(chosen(student, "recompute"))
    assert own.optimizer == 0 and "other_models" in str(report)


@pytest.mark.slow
@on_ranks(2)
def test_another_model_counts_when_its_lengths_change():
    first, second = (
        shardpass.shard_compile(Stack(2, 7, BreakingBlock), memory_budget="1GiB") for _ in range(2)
    )
    for length in (9, 9, 9, 5, 4):
        (first(data(length, 7)) * second(data(length, 7))).sum().backward()
    assert shardpass.explain(second).memory.other_models > shardpass.explain(first).memory.shards


@on_ranks(2)
def test_a_refusal_names_the_other_models_until_they_are_dropped():
    budget = just_enough()
    large = shardpass.shard_compile(Stack(8, 2 * WIDTH))
    model = shardpass.shard_compile(build(), memory_budget=budget)
    with pytest.raises(ShardpassError, match=r"too small.*other_models \d"):
        loss(model)
    del large
    gc.collect()
    loss(model).backward()


@pytest.mark.slow
@pytest.mark.usefixtures("empty_device")
@on_simulated_device(2)
def test_what_only_the_device_shows_is_planned_for():
    batch = torch.randn(256, 8).to("sim")
    budget = 2 * just_enough(lambda: Regression(3, 8), batch)
    model = shardpass.shard_compile(Regression(3, 8), memory_budget=budget)

    def peak_beside(nbytes):
        foreign = torch.empty(nbytes, dtype=torch.uint8, device="sim")
        for _ in range(3):
            torch.accelerator.reset_peak_memory_stats()
            model(batch).backward()
            model.zero_grad()
        del foreign
        return torch.accelerator.max_memory_allocated()

    torch.accelerator.reset_peak_memory_stats()
    room = budget - torch.accelerator.memory_allocated()
    assert peak_beside(int(0.55 * room)) <= budget
    assert shardpass.explain(model).memory.unforeseen >= 0.45 * room
    assert any(chosen(model, "recompute"))
    with pytest.warns(UserWarning, match=r"unforeseen \d.*goes on over the budget"):
        peak_beside(budget)


@pytest.mark.parametrize(
    ("recompute", "what", "why"),
    [(None, "sin in blocks.*", "recompute is off"), (True, "add in blocks.*", "other code reads")],
)
@on_ranks(1)
def test_the_report_lists_the_peak_by_size(recompute, what, why):
    model = shardpass.shard_compile(build(), recompute=recompute)
    report = shardpass.explain(model, args=(data(16 * ROWS, WIDTH),))
    sizes = [held.nbytes for held in report.at_peak]
    assert sizes == sorted(sizes, reverse=True) and sum(sizes) == report.memory.activations
    assert any(held.what == what and why in held.why for held in report.at_peak), report.at_peak
    assert report.at_peak[0].what in str(report)


class Skipping(Stack):
    def forward(self, x, depth=2):
        for block in self.blocks[:depth]:
            x = block(x)
        return self.head(x)


@contextmanager
def logged(level):
    logger, lines = logging.getLogger("shardpass"), []
    handler = logging.Handler(level)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@on_ranks(2)
def test_traces_plans_and_detours_are_logged():
    model = shardpass.shard_compile(Skipping(2, 7, BreakingBlock), policy=Block)
    with logged(logging.INFO) as lines, mock.patch.object(progress, "PATIENCE_SECONDS", 0.0):
        for _ in range(3):
            model(data(4, 7)).sum().backward()
        model(data(4, 7), depth=1).sum().backward()
    assert sum("is tracing Skipping" in line for line in lines) >= 1 or rank()
    assert not (rank() and any("is tracing" in line for line in lines))
    for start in (
        "Traced a part of Skipping in ",
        "Planned a step in ",
        "A forward left its plan at",
    ):
        assert any(line.startswith(start) for line in lines), lines
