"""The simulated device notices what a GPU would get wrong only now and then."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_simulated_device
from simulated_device import CachingAllocator, device, limited, watch
from torch.nn.attention import SDPBackend, sdpa_kernel

MIB = 2**20


def races_of(action):
    with watch(device.races) as races:
        action()
        torch.sim.synchronize()
    device.races.subtract(races)
    return " ".join(races)


@on_simulated_device(2)
def test_streams_race_unless_an_event_orders_them():
    side, main = torch.sim.Stream(), torch.sim.current_stream()

    def use_on_the_side(waits_before, waits_after):
        tensor = torch.ones(4, device="sim")
        if waits_before:
            side.wait_stream(main)
        with side:
            tensor.add_(1)
        if waits_after:
            main.wait_stream(side)

    assert not races_of(lambda: use_on_the_side(True, True))
    assert "may overtake fill_" in races_of(lambda: use_on_the_side(False, True))
    assert "reuse of freed memory" in races_of(lambda: use_on_the_side(True, False))


@on_simulated_device(2)
def test_the_host_must_wait_for_copies_of_pinned_memory():
    pinned, tensor = torch.ones(4).pin_memory(), torch.zeros(4, device="sim")
    assert pinned.is_pinned() and not torch.ones(4).is_pinned()
    with watch(device.synchronizations) as waits:
        arriving = tensor.to("cpu", non_blocking=True)
    assert arriving.isnan().all() and not waits
    torch.sim.synchronize()
    assert arriving.tolist() == [0] * 4

    def overwrite_the_source():
        tensor.copy_(pinned, non_blocking=True)
        pinned.zero_()

    assert "the host wrote" in races_of(overwrite_the_source)


@on_simulated_device(2)
def test_it_behaves_as_a_gpu_does():
    tensor, threads = torch.ones(3, device="sim", requires_grad=True), []
    tensor.register_hook(lambda grad: threads.append(threading.current_thread()))
    host_state = torch.get_rng_state()
    F.dropout(tensor).sum().backward()
    assert threads != [threading.current_thread()]
    assert torch.equal(torch.get_rng_state(), host_state)
    assert copy.deepcopy(tensor).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(3)
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(torch.ones(3))
    with watch(device.synchronizations) as waits:
        dist.all_reduce(total := tensor.detach().sum())
        assert total.item() == 6 and len(tensor[tensor > 0]) == 3
    assert waits.total() == 2
    with limited(64 * MIB), pytest.raises(torch.OutOfMemoryError):
        torch.empty(65 * MIB, dtype=torch.uint8, device="sim")


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
@on_simulated_device(2)
def test_attention_has_the_cpus_numbers(kind):
    inputs = [torch.randn(2, 2, 5, 8).half().requires_grad_() for _ in range(3)]
    results = []
    for place in ("cpu", "sim"):
        backend = getattr(SDPBackend, f"{kind.upper()}_ATTENTION")
        with sdpa_kernel([backend, SDPBackend.MATH]), watch(device.launches) as launches:
            out = F.scaled_dot_product_attention(*(t.to(place) for t in inputs), is_causal=True)
            results.append([out.cpu(), *torch.autograd.grad(out.sin().sum(), inputs)])
    assert launches[f"_scaled_dot_product_{kind}_attention_backward"] == 1
    torch.testing.assert_close(*results, atol=4e-3, rtol=4e-3)


def test_the_allocator_runs_out_at_its_reserved_bytes():
    allocator = CachingAllocator(40 * MIB)
    blocks = [allocator.take(5 * MIB) for _ in range(8)]
    for block in blocks[::2]:
        allocator.give_back(block)
    assert (allocator.allocated, allocator.reserved) == (20 * MIB, 40 * MIB)
    assert allocator.take(6 * MIB) is None and allocator.take(5 * MIB, stream=1) is None
    allocator.give_back(blocks[1])
    assert allocator.take(15 * MIB).address == 0
