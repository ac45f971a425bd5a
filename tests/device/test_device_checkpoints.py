"""Saving, loading and initializing a model that is on the simulated device."""

import pytest
import torch
from ranks import on_simulated_device, slow
from reference import WIDTH, data
from saved import Awkward, adam, assert_same, build, snapshot

import shardpass


def train(model, optimizer, steps):
    for step in steps:
        model(data(4, WIDTH, step=step).to("sim")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, slow(True)])
@on_simulated_device(2)
def test_a_run_resumes_from_a_save_that_training_overtook(offload, tmp_path):
    model, optimizer = build(offload=offload)
    train(model, optimizer, range(2))
    saving = shardpass.async_save(tmp_path, model, optimizer)
    train(model, optimizer, range(2, 4))
    saving.result()

    with torch.device("meta"):
        resumed = Awkward()
    shardpass.materialize(shardpass.shard_compile(resumed, offload=offload))
    shardpass.load(tmp_path, resumed, other := adam(resumed))
    train(resumed, other, range(2, 4))
    assert_same(snapshot(resumed, other), snapshot(model, optimizer))
    assert resumed.first.weight.to_local().is_pinned() == offload


@pytest.mark.slow
@on_simulated_device(2)
def test_materialize_draws_on_the_host_whatever_the_default_device():
    with torch.device("meta"):
        model = torch.nn.Linear(5, 3)
    with torch.device("sim"):
        shardpass.materialize(shardpass.shard_compile(model), seed=5)
    torch.manual_seed(5)
    assert model.weight.device.type == "sim"
    assert_same(snapshot(model), snapshot(torch.nn.Linear(5, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("offload", [False, True])
@on_simulated_device(2)
def test_unsharded_weights_reach_the_host(offload, tmp_path):
    model, optimizer = build(offload=offload)
    train(model, optimizer, range(1))
    state, expected = shardpass.full_state_dict(model), snapshot(model)["weights"]
    if torch.distributed.get_rank() == 0:
        assert all(value.is_cpu for value in state.values())
        assert_same(state, expected)
    shardpass.save(tmp_path, model)
    shardpass.load(tmp_path, other := build(seed=1, offload=not offload)[0])
    assert_same(snapshot(other)["weights"], expected)
