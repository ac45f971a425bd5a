"""Pinned memory: how much of it is taken, and when the host waits for the copies."""

from unittest import mock

import pytest
import torch
from on_device import pair, rows
from ranks import on_simulated_device, slow
from reference import Block, Stack, assert_same_gradients, assert_trains_alike, average_gradients
from simulated_device import device, watch
from tensor_memory import Regression

import shardpass
from shardpass.runtime import activations
from shardpass.runtime.compat import local_of


def pinned_bytes():
    torch.sim.memory_allocated()  # so that it has seen all frees
    return device.pinned_bytes


@pytest.mark.parametrize("place", ["cpu", slow("meta")])
@on_simulated_device(2)
def test_shards_and_gradients_take_little_more_than_their_size(place):
    with torch.device(place):  # each shard is just over a power of two
        model = torch.nn.Sequential(*(torch.nn.Linear(66, 66, bias=False) for _ in range(20)))
    before = pinned_bytes()
    shardpass.shard_compile(model, offload=True)
    if place == "meta":
        shardpass.materialize(model)
    shards = [local_of(param) for param in model.parameters()]
    nbytes = sum(shard.nbytes for shard in shards)
    assert pinned_bytes() - before < 1.15 * nbytes
    assert all(s.is_pinned() and s.untyped_storage().nbytes() == s.nbytes for s in shards)
    for step in range(2):
        model.zero_grad()
        model(rows(2, 66)(step)["x"]).sum().backward()
    assert pinned_bytes() - before < 2 * 1.15 * nbytes


@pytest.mark.slow
@on_simulated_device(2)
def test_activations_take_little_more_than_their_size():
    store, saved = activations.HostStore(torch.device("sim")), torch.randn(33, 32, device="sim")
    before = pinned_bytes()
    with mock.patch.object(activations, "_PIECE_BYTES", 1024):
        copy = store.add("unit", [saved, saved[1:].T])
        store.send()
        store.settle()
        assert pinned_bytes() - before == saved.nbytes
        first, second = store.take(copy)
    assert torch.equal(first, saved) and torch.equal(second, saved[1:].T)


@on_simulated_device(2)
def test_the_host_waits_once_for_all_gradients():
    model, reference = pair(Regression(3, 7), offload=True, policy=Block)
    assert_trains_alike(model, reference, lambda m, step: m(**rows(4, 7)(step)), steps=2)
    loss = model(**rows(4, 7)(0))
    with (
        watch(device.synchronizations) as waits,
        mock.patch("shardpass.runtime.transport.streams.Streams.host_after", autospec=True) as wait,
    ):
        wait.side_effect = lambda streams, event: event.synchronize()
        loss.backward()
    link = model._shardpass.engine.group.link
    assert sum(call.args[0] is not link.streams for call in wait.call_args_list) == 1
    assert waits.total() == wait.call_count


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_simulated_device(2)
def test_offloaded_gradients_add_up_and_stay_the_users(dtype):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float32)
    model, reference = pair(Stack().to(dtype), offload=True, policy=Block, mixed_precision=policy)

    def backward(each, step, **kwargs):
        each(rows(4, 7)(step)["x"].to(dtype), **kwargs).square().mean().backward()

    backward(model, 0)
    kept = [(local_of(p.grad), local_of(p.grad).clone()) for p in model.parameters()]
    model.zero_grad()
    for each in (model, reference):
        backward(each, 1)
        with getattr(each, "no_sync", torch.enable_grad)():
            backward(each, 2)
        backward(each, 3, skip=[torch.distributed.get_rank()])
    average_gradients(reference)
    if dtype == torch.float32:
        assert_same_gradients(model, reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad.full_tensor().to("sim") - theirs.grad).norm() < theirs.grad.norm() / 50
    assert all(torch.equal(grad, copy) for grad, copy in kept)


@pytest.mark.slow
@on_simulated_device(2)
def test_hooks_get_offloaded_gradients_that_have_arrived():
    model, reference = pair(Regression(3, 7), offload=True, policy=Block)
    seen = {}
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: seen.update({p: p.grad.clone()}))
    for each in (model, reference):
        each(**rows(4, 7)(0)).backward()
    average_gradients(reference)
    assert_same_gradients(model, reference)
    assert all(torch.equal(local_of(seen[p]), local_of(p.grad)) for p in model.parameters())


@pytest.mark.slow
@on_simulated_device(2)
def test_clipping_sends_all_offloaded_norms_in_one_copy():
    model, reference = pair(Regression(2, 7), offload=True)
    for each in (model, reference):
        each(**rows(4, 7)(0)).backward()
    average_gradients(reference)
    with watch(device.synchronizations) as waits:
        norm = shardpass.clip_grad_norm_(model.parameters(), 0.01)
    assert waits.total() == 2  # there, and the factor back
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01))
    assert_same_gradients(model, reference)
