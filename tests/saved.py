"""Models and comparisons for the checkpoint tests."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from meshes import dp_tp_mesh, hybrid_mesh
from reference import WIDTH, Block, whole
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardpass


class Awkward(nn.Module):
    """A tie, a scalar, a single row, an unused and a frozen weight, and both kinds of buffer."""

    def __init__(self, width=WIDTH, hidden=11):
        super().__init__()
        self.block = Block(width)
        self.block.up, self.block.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.head, self.unused = nn.Linear(width, 1), nn.Linear(2, 3)
        self.first.bias.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("table", torch.arange(float(width)), persistent=False)

    def reset_parameters(self):
        nn.init.constant_(self.scale, 1.5)
        self.count.fill_(3)
        self.table = torch.arange(float(len(self.table)))

    def forward(self, x):
        return self.head(self.second(self.first(self.block(x + self.table)).tanh())) * self.scale


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def build(seed=0, steps=0, make=Awkward, optimizer=adam, shard=shardpass.shard_compile, **options):
    """A model and its optimizer, after some steps on made-up gradients."""
    torch.manual_seed(seed)
    model = shard(make(), **options)
    optimizer = optimizer(model)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def unsharded(model):
    return model


def hybrid(model, **options):
    return shardpass.shard_compile(model, mesh=hybrid_mesh(), **options)


def tensor_parallel(model, **options):
    plan = {"block.up": ColwiseParallel(), "block.down": RowwiseParallel()}
    parallelize_module(model, dp_tp_mesh()["tp"], plan)
    return shardpass.shard_compile(model, mesh=dp_tp_mesh()["dp"], **options)


LAYOUTS = {"fsdp": shardpass.shard_compile, "hsdp": hybrid, "fsdp+tp": tensor_parallel}


def on_meta(make=Awkward, layout="fsdp"):
    with torch.device("meta"):
        model = make()
    return LAYOUTS[layout](model)


def step(model, optimizer):
    """Needs no captured graph, and gives the same on any mesh."""
    for name, param in model.named_parameters():
        if param.requires_grad and "unused" not in name:
            param.grad = param.detach() * 0.5 + 0.25
    optimizer.step()
    optimizer.zero_grad()


def snapshot(model, optimizer=None):
    def gather(values):
        return {key: copy.deepcopy(whole(value)) for key, value in values.items()}

    with torch.no_grad():
        state = {"weights": gather(model.state_dict())}
        if optimizer:
            packed = optimizer.state_dict()
            state["state"] = {number: gather(values) for number, values in packed["state"].items()}
            state["groups"] = repr([sorted(group.items()) for group in packed["param_groups"]])
    return state


def assert_same(actual, expected, exactly=True):
    actual, expected = dict(actual), dict(expected)
    assert actual.pop("groups", None) == expected.pop("groups", None)
    limits = {"rtol": 0, "atol": 0} if exactly else {}
    torch.testing.assert_close(actual, expected, check_device=False, **limits)


def raises(pattern):
    return pytest.raises(shardpass.ShardpassError, match=pattern)


@contextmanager
def first_rank():
    """Yields whether this is the first rank; all wait before and after."""
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()
