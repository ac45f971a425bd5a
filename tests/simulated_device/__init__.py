"""A device called "sim" that stands for a GPU. Its numbers are real, and its order is checked.

`install()` changes a process for good, so tests get it from `ranks.on_simulated_device`.
"""

import gc
import warnings
from contextlib import contextmanager
from functools import cache

import torch

from . import attention, autocast, collectives, kernels, module, native
from .allocator import CachingAllocator
from .collectives import BACKEND
from .device import device
from .kernels import NAME

__all__ = ["BACKEND", "NAME", "CachingAllocator", "device", "install", "limited", "watch"]


@cache
def install():
    """Returns the registrations, which last as long as this cache holds them."""
    torch.utils.rename_privateuse1_backend(NAME)
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module(NAME, module)
    native.connect(device.answer)
    aten, c10d, everything = (torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the collectives replace PyTorch's
        kernels.install(aten)
        attention.install(aten)
        autocast.install(aten, everything)
        collectives.install(c10d)
    if random := getattr(torch.accelerator, "random", None):  # from 2.14 on; it needs C++ hooks
        random.get_rng_state, random.set_rng_state = module.get_rng_state, module.set_rng_state
    _tell_shardpass()
    return aten, c10d, everything


def _tell_shardpass():
    from shardpass.execution import calibration
    from shardpass.passes.estimates.hardware import MACHINES

    calibration.ASSUMED_MACHINES[NAME] = MACHINES["H100"]


@contextmanager
def watch(counter):
    """Yields what the body adds to `device.races`, `synchronizations` or `launches`."""
    before, added = counter.copy(), type(counter)()
    try:
        yield added
    finally:
        device.answer("allocated", 0, 0)  # so that it has seen all frees
        added.update(counter - before)


@contextmanager
def limited(room, shrink=1):
    """The device has `room` bytes beside what is reserved now. See `CachingAllocator`."""
    gc.collect()
    module.empty_cache()
    module.reset_peak_memory_stats()
    allocator = device.allocator
    before = allocator.capacity, allocator.shrink
    allocator.capacity, allocator.shrink = allocator.reserved + room, shrink
    try:
        yield allocator
    finally:
        allocator.capacity, allocator.shrink = before
