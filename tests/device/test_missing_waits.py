"""Take out a wait of shardpass's, and the simulated device finds the race."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
from on_device import loss_of, rows, smallest_budget
from ranks import on_simulated_device
from reference import Block
from simulated_device import device, watch
from tensor_memory import Regression

import shardpass
from shardpass.runtime.transport.streams import Streams


def assert_race(pattern, model, batch, streams, wait):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with mock.patch.object(streams, wait), watch(device.races) as races:
        for step in range(2):
            loss_of(model, batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.sim.synchronize()
    device.races.subtract(races)
    assert re.search(pattern, "\n".join(races)), races


@on_simulated_device(2)
def test_between_compute_and_collectives():
    model, batch = shardpass.shard_compile(Regression(2, 7)), rows(4, 7)
    assert_race("on stream 0 may overtake .*gather", model, batch, Streams, "compute_after")
    assert_race("scatter.* may overtake .* on stream 0", model, batch, Streams, "after_compute")


@pytest.mark.slow
@on_simulated_device(2)
def test_between_the_host_and_offloaded_shards():
    model = shardpass.shard_compile(Regression(2, 7), offload=True)
    assert_race("the host wrote to pinned memory", model, rows(4, 7), Streams, "host_after")


@pytest.mark.slow
@on_simulated_device(2)
def test_between_compute_and_activations_on_the_host():
    build, batch = partial(Regression, 18, 8), rows(512, 8)
    budget = smallest_budget(build, batch, policy=Block)
    model = shardpass.shard_compile(build(), policy=Block, memory_budget=budget)
    streams = model._shardpass.engine.activations.streams
    assert_race("freed memory .* may overtake copy_", model, batch, streams, "compute_after")
