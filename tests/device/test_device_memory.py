"""Budgets against an allocator that runs out at its reserved bytes."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from on_device import loss_of, pair, rows, smallest_budget, train
from ranks import on_simulated_device
from reference import Block
from simulated_device import limited
from tensor_memory import Regression, measure_training

import shardpass
from shardpass.execution import calibration

DEPTH, WIDTH, ROWS = 18, 8, 512
build = partial(Regression, DEPTH, WIDTH)


@pytest.mark.slow
@on_simulated_device(2)
def test_the_smallest_budget_moves_activations_to_the_host():
    batch = rows(ROWS, WIDTH)
    budget = smallest_budget(build, batch, policy=Block)
    model, reference = pair(build(), policy=Block, memory_budget=budget)
    assert not train(model, reference, batch)
    assert "pinned host memory" in str(shardpass.explain(model))


@pytest.mark.slow
@on_simulated_device(2)
def test_a_budget_keeps_a_step_within_a_device_that_it_would_overflow():
    batch = rows(ROWS, WIDTH)

    def peak(room, **options):
        with limited(room, shrink=2**12):
            model = shardpass.shard_compile(build(), policy=Block, **options)
            return measure_training(model, partial(loss_of, batch=batch(0)))

    least, most = smallest_budget(build, batch, policy=Block), peak(2**30)
    room = int(0.8 * most)
    assert peak(room, memory_budget=least) <= least
    assert peak(room, memory_budget=int(0.8 * room)) <= 0.8 * room
    assert peak(room, memory_budget="auto") <= room
    with pytest.raises(torch.OutOfMemoryError):
        peak(room)


@pytest.mark.slow
@on_simulated_device(2)
def test_autograds_thread_does_not_keep_a_dropped_model():
    model = shardpass.shard_compile(Regression(2, 7))
    loss_of(model, rows(4, 7)(0)).backward()
    shard = weakref.ref(model.head.weight._local_tensor)
    del model
    gc.collect()
    assert shard() is None


@pytest.mark.slow
@on_simulated_device(2)
def test_calibration_measures_the_device():
    with (
        mock.patch.dict(calibration.ASSUMED_MACHINES, clear=True),
        mock.patch.object(calibration, "DEVICE_SIZES", (16, 2**12)),
    ):
        model, reference = pair(Regression(2, 7), memory_budget="1GiB")
        assert not train(model, reference, rows(4, 7))
    assert "rates measured on these ranks" in str(shardpass.explain(model))
