"""Bytes alive, measured by the allocator: numbers alone would not show a whole weight kept."""

import gc
import weakref

import pytest
import torch
from ranks import DEVICE, on_ranks
from reference import Block, BreakingBlock, Stack, both_modes, capture, data, link_of
from torch.profiler import ProfilerActivity, profile

import shardpass

WIDTH, DEPTH = 512, 12  # wide enough for each matrix to travel alone
UNIT = sum(param.nbytes for param in Block(WIDTH).parameters())


def allocations(action):
    """The bytes that `action` leaves allocated, and the most that it had at any time."""
    if DEVICE == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = action()
        return (
            result,
            torch.cuda.memory_allocated() - before,
            torch.cuda.max_memory_allocated() - before,
        )
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = action()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    alive = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        alive += event.nbytes()
        peak = max(peak, alive)
    return result, alive, peak


def after_forward(model, autocast=False):
    def forward():
        with torch.autocast(DEVICE, enabled=autocast):
            return model(data(2, WIDTH)).float().sum()

    forward().backward()
    model.zero_grad()
    link_of(model).pool.trim()  # so that reused buffers count too
    return allocations(forward)


@both_modes
@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2)
def test_whole_weights_do_not_survive_from_forward_to_backward(mode, autocast):
    with capture(mode):
        model = shardpass.shard_compile(Stack(DEPTH, WIDTH))
        loss, alive, peak = after_forward(model, autocast)
        assert alive < 3.5 * UNIT and peak < 4.5 * UNIT
        _, _, peak = allocations(loss.backward)
    assert peak < (DEPTH / 2 + 3.5) * UNIT  # the gradient shards, and a few whole units


@both_modes
@on_ranks(2)
def test_the_measurement_sees_weights_that_are_kept(mode):
    with capture(mode):
        model = shardpass.shard_compile(Stack(DEPTH, WIDTH), reshard_after_forward=False)
        assert after_forward(model)[1] >= DEPTH * UNIT


@on_ranks(2)
def test_eager_code_prefetches():
    model = shardpass.shard_compile(Stack(4, 8, BreakingBlock), policy=BreakingBlock)
    seen = []
    held = model._shardpass.engine.weights.roles
    model.blocks[1].register_forward_hook(lambda *_: seen.append({g.unit for g in held}))
    with capture("eager"):
        for _ in range(2):
            model(data(2, 8))
    assert "blocks.2" not in seen[0] and "blocks.2" in seen[1]


@pytest.mark.parametrize("block", [Block, BreakingBlock])
@on_ranks(2)
def test_steps_leave_nothing_behind_even_for_the_garbage_collector(block):
    model = shardpass.shard_compile(Stack(3, WIDTH, block))

    def steps():
        for length in range(40, 46):
            model(data(length, WIDTH))
            model(data(length, WIDTH)).sum().backward()
            model.zero_grad()

    steps()
    gc.disable()
    try:
        assert allocations(steps)[1] == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("block", [Block, BreakingBlock])
@on_ranks(2)
def test_a_model_that_is_dropped_frees_its_shards(block):
    model = shardpass.shard_compile(Stack(2, 8, block))
    model(data(2, 8)).sum().backward()
    shard = weakref.ref(model.blocks[0].up.weight._local_tensor)
    del model
    gc.collect()
    assert shard() is None
