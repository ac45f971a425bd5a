"""A budget beside the caching allocator, and the host's waits for digests."""

from unittest import mock

import pytest
import torch
from on_device import loss_of, rows
from ranks import on_simulated_device
from reference import Block
from simulated_device import device, limited, watch
from tensor_memory import Regression

import shardpass
from shardpass.runtime import compat
from shardpass.sharding.capacity import expand_segments


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:64", "max_split_size_mb:64,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_segments_expand_unless_the_user_has_chosen(given, expected):
    before = compat.allocator_settings()
    torch._C._accelerator_setAllocatorSettings(given)
    try:
        with mock.patch.object(torch.cuda, "get_allocator_backend", return_value="native"):
            assert expand_segments(torch.device("cuda")) == expected.endswith("True")
        assert compat.allocator_settings() == expected
    finally:
        torch._C._accelerator_setAllocatorSettings(before)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_device")
@on_simulated_device(2)
def test_auto_holds_while_lengths_change_and_leaves_room_for_libraries():
    def hold_to(fraction, _):
        allocator.capacity = int(fraction * allocator.capacity)

    fractions = {
        "get_per_process_memory_fraction": lambda _: 1.0,
        "set_per_process_memory_fraction": hold_to,
    }
    with limited(2**20, shrink=2**12) as allocator, mock.patch.dict(vars(torch.sim), fractions):
        total = allocator.capacity
        model = shardpass.shard_compile(Regression(12, 8), policy=Block, memory_budget="auto")
        budget = model._shardpass.settings.memory_budget
        for step, share in enumerate([1, 0.5, 0.6, 0.7, 0.8, 0.9, 0.55, 1]):
            loss_of(model, rows(int(share * budget / 620), 8)(step)).backward()  # all that fits
            model.zero_grad()
        assert allocator.peak_allocated > 0.8 * budget
        assert allocator.peak_reserved <= 0.95 * total


@pytest.mark.slow
@on_simulated_device(2)
def test_a_digest_on_the_device_does_not_stall_forward():
    model, batch = shardpass.shard_compile(Regression(2, 7)), rows(4, 7)(0)

    def scale(factor):
        factor = torch.full((), factor, device="sim")
        with torch.no_grad():
            model.head.weight.mul_(factor)

    for _ in range(2):
        scale(0.5)
        loss_of(model, batch)
    scale(0.5)
    with watch(device.synchronizations) as waits:
        loss = loss_of(model, batch)
    assert loss.requires_grad and all("event" in cause for cause in waits)
    with watch(device.synchronizations) as waits:
        loss_of(model, batch)
    assert not waits
    scale(1.0 + torch.distributed.get_rank())
    with pytest.raises(shardpass.ShardpassError, match="different values"):
        loss_of(model, batch)
