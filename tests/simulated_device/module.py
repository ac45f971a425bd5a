"""`torch.sim`, which has what is used of `torch.cuda`."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Event, Stream, accelerator  # noqa: F401
from torch.accelerator import (  # noqa: F401
    current_stream,
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)

from .kernels import default_generator

mem_get_info = accelerator.get_memory_info
set_device, device = accelerator.set_device_index, lambda index: nullcontext()
is_available = is_initialized = is_bf16_supported = lambda: True
_initialized = True  # or a checkpoint would not restore the generator


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def stream(chosen):
    return chosen or nullcontext()


def get_device_name(device=None):
    return "simulated device"


def get_device_properties(device=None):
    """Each process has a device of its own."""
    return SimpleNamespace(name=get_device_name(), uuid=os.getpid(), total_memory=mem_get_info()[1])


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed(seed):
    """As on a GPU, the same seed gives other numbers than on the host."""
    default_generator().manual_seed(seed ^ 0x5EED)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return default_generator().get_state()


def set_rng_state(state, device=None):
    default_generator().set_state(state)
