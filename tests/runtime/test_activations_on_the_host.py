"""Saved activations in host memory. A CPU rank plans as an accelerator would."""

import weakref
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from reference import Block, assert_trains_alike, data, pair
from tensor_memory import Regression

import shardpass
from shardpass import ShardpassError

DEPTH, WIDTH = 18, 8


def loss(model, step=0):
    return model(data(512, WIDTH, step=step))


def as_on_a_gpu(budget):
    torch.manual_seed(0)
    model, reference = pair(Regression(DEPTH, WIDTH), policy=Block, memory_budget=budget)
    model._shardpass.runner.assumed = {"device_type": "cuda"}
    return model, reference


def smallest(model):
    with pytest.raises(ShardpassError, match="too small") as refusal:
        loss(model)
    return refusal.value.smallest


@pytest.mark.slow
@on_ranks(2)
def test_the_smallest_budget_moves_them_and_changes_no_number():
    on_the_device = smallest(shardpass.shard_compile(Regression(DEPTH, WIDTH), memory_budget=1))
    budget = smallest(as_on_a_gpu(1)[0])
    assert budget < 0.6 * on_the_device
    model, reference = as_on_a_gpu(budget)

    def twice(model, step):
        (total := loss(model, step)).backward(retain_graph=True)
        return total

    assert_trains_alike(model, reference, loss, steps=2)
    report = shardpass.explain(model)
    assert "pinned host memory" in str(report) and report.ran_as_planned
    order = [node.name for node in report.graphs[1].graph.nodes]
    assert order.index("from_host_blocks_3") < order.index("run_blocks_4")
    assert_trains_alike(model, reference, twice, steps=1)


@on_ranks(2)
def test_device_memory_is_given_up_one_graph_later_and_in_the_first_step_too():
    model, _ = as_on_a_gpu(smallest(as_on_a_gpu(1)[0]))
    store = model._shardpass.engine.activations
    offload = store.add
    for _ in range(2):
        storages, alive = [], []

        def watch(module, tensors, storages=storages, alive=alive):
            alive.append(sum(each() is not None for each in storages))
            storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
            return offload(module, tensors)

        with mock.patch.object(store, "add", watch):
            total = loss(model)
        assert len(storages) > DEPTH // 2 and max(alive) <= 2
        with pytest.raises(ShardpassError, match="Raise memory_budget"):
            torch.autograd.grad(total, list(model.parameters()), create_graph=True)
