"""The generators' state, and the operators with which a graph draws the same numbers again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

#: The size of the host's part of a state.
HOST_BYTES = torch.get_rng_state().nbytes


def get_rng_state(device: torch.device) -> Tensor:
    """Of the host's generator and the device's, since code for a device may draw on the host."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)])


def set_rng_state(state: Tensor, device: torch.device) -> None:
    torch.set_rng_state(state[:HOST_BYTES])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[HOST_BYTES:].clone(), device)


@torch.library.custom_op("shardpass::rng_state", mutates_args=())
def _rng_state(device: torch.device) -> Tensor:
    return get_rng_state(device)


@torch.library.custom_op("shardpass::swap_rng_state", mutates_args=())
def _swap_rng_state(state: Tensor, device: torch.device) -> Tensor:
    """Set the generator's state, and return the one that it had."""
    previous = get_rng_state(device)
    set_rng_state(state, device)
    return previous


@_rng_state.register_fake
@_swap_rng_state.register_fake
def _fake_state(*args: Any) -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


rng_state = torch.ops.shardpass.rng_state.default
swap_rng_state = torch.ops.shardpass.swap_rng_state.default
