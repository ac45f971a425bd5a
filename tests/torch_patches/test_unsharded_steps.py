"""Optimizers that need unsharded tensors, against the same optimizer on the unsharded model."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import dp_tp_mesh, hybrid_mesh
from ranks import on_ranks, pool
from reference import Stack, assert_same_weights, data, pair, seeded, whole
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardpass
from shardpass import ShardpassError
from shardpass.torch_patches.step_rounds import rounds

WIDTH = 67  # bitsandbytes keeps 8-bit state from 4,096 elements


def make(kind, model):
    if kind == "muon":
        return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02)
    if kind == "adafactor":
        return torch.optim.Adafactor(model.parameters())
    if kind == "transformers":
        from transformers import Adafactor

        return Adafactor(model.parameters(), beta1=0.9)
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(model.parameters())


KINDS = pytest.mark.parametrize("kind", ["muon", "adafactor", "transformers", "8-bit"])


def build(width=WIDTH):
    torch.manual_seed(0)
    model = Stack(depth=2, width=width)
    model.scale = nn.Parameter(torch.tensor(2.0))
    return model


def step(number, model, optimizer):
    """With given gradients: rounding in a reduce would move Muon's bf16 and the 8-bit codes."""
    for at, param in enumerate(model.parameters()):
        is_left_out = number == 0 and at == 1
        grad = torch.randn(param.shape, generator=seeded(100 * number + at))
        param.grad = None if is_left_out else grad
    optimizer.step()


def assert_steps_alike(kind, model, reference, steps=range(3)):
    optimizers = [make(kind, each) for each in (model, reference)]
    for number in steps:
        step(number, model, optimizers[0])
        step(number, reference, optimizers[1])
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(whole(ours), theirs)
    return optimizers


@KINDS
@on_ranks(3)
def test_steps_equal_the_unsharded_ones_and_state_is_sharded(kind):
    model, reference = pair(build())
    ours, theirs = assert_steps_alike(kind, model, reference)
    param, same = model.blocks[0].up.weight, reference.blocks[0].up.weight
    assert ours.state[param].keys() == theirs.state[same].keys()
    for key, value in ours.state[param].items():
        assert isinstance(value, DTensor) == (getattr(value, "shape", None) == param.shape)
        torch.testing.assert_close(whole(value), theirs.state[same][key], atol=0, rtol=0)


@pytest.mark.parametrize("layout", ["columns", "hybrid", "tensor parallel"])
@on_ranks(4)
def test_other_layouts(layout):
    for kind in ("muon", "transformers"):
        model = build(8)
        reference, options = copy.deepcopy(model), {}
        if layout == "columns":
            options = {"shard_placement_fn": lambda p: Shard(p.ndim - 1) if p.ndim else None}
        elif layout == "hybrid":
            options = {"mesh": hybrid_mesh()}
        else:
            mesh = dp_tp_mesh()
            for block in model.blocks:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], plan)
            options = {"mesh": mesh["dp"]}
        assert_steps_alike(kind, shardpass.shard_compile(model, **options), reference)


def save_after_two_steps(kind, folder):
    model = shardpass.shard_compile(build())
    optimizer = make(kind, model)
    for number in range(2):
        step(number, model, optimizer)
    shardpass.save(folder, model, optimizer)


def resume(kind, folder):
    model, reference = pair(build())
    ours, theirs = make(kind, model), make(kind, reference)
    shardpass.load(folder, model, ours)
    for number in range(4):
        step(number, reference, theirs)
    for number in (2, 3):
        step(number, model, ours)
    assert_same_weights(model, reference)


@KINDS
def test_a_run_resumes_on_other_ranks(kind, tmp_path):
    pool(3).run(save_after_two_steps, kind=kind, folder=tmp_path)
    pool(2).run(resume, kind=kind, folder=tmp_path)


@on_ranks(2)
def test_each_matrix_is_orthogonalised_once_and_the_ranks_share_the_work():
    model = shardpass.shard_compile(build())
    stock = torch.optim._muon._zeropower_via_newtonschulz
    with mock.patch("torch.optim._muon._zeropower_via_newtonschulz", side_effect=stock) as spy:
        step(1, model, make("muon", model))
    counts = [None, None]
    dist.all_gather_object(counts, spy.call_count)
    assert sorted(counts) == [2, 3]


@on_ranks(2)
def test_a_closure_hooks_and_ignored_parameters():
    model, calls = build(), []
    reference = copy.deepcopy(model)
    shardpass.shard_compile(model, ignore=[model.head])
    for each in (model, reference):
        optimizer = make("adafactor", each)
        optimizer.register_step_pre_hook(
            lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.3)
        )
        optimizer.register_step_post_hook(lambda *_: calls.append(1))

        def closure(each=each):
            loss = each(torch.ones(2, WIDTH)).square().mean()
            loss.backward()
            return loss

        assert optimizer.step(closure) > 0
    assert calls == [1, 1]
    assert_same_weights(model, reference)


@on_ranks(2)
def test_an_error_on_the_stepping_rank_reaches_all():
    model = shardpass.shard_compile(build())
    optimizer = torch.optim.Muon([model.head.weight])
    optimizer.param_groups[0]["ns_steps"] = 1000
    with pytest.raises(ShardpassError, match="step of Muon raised ValueError"):
        step(1, model, optimizer)
    model(data(2, WIDTH)).sum().backward()


def test_no_rank_holds_more_than_the_largest_tensor_at_once():
    sizes = [3, 100, 40, 40, 40, 7, 100, 100, 1]
    shards = [SimpleNamespace(param=torch.empty(size)) for size in sizes]
    for shard in shards:
        shard.with_all_experts = lambda shard=shard: shard
    plan = list(rounds(shards, 2))
    assert sorted(len(task.shard.param) for tasks in plan for task in tasks) == sorted(sizes)
    loads = [
        sum(len(t.shard.param) for t in tasks if t.rank == r) for tasks in plan for r in (0, 1)
    ]
    assert len(plan) == 3 and max(loads) == 100


@pytest.mark.parametrize("kind", ["muon", "8-bit"])
@on_ranks(2)
def test_a_subclass_with_a_step_of_its_own(kind):
    class Counting(type(make(kind, build()))):
        count = 0

        def step(self, closure=None):
            self.count += 1
            return super().step(closure)

    model, reference = pair(build())
    for each in (model, reference):
        optimizer = Counting([p for p in each.parameters() if p.ndim == 2], lr=0.02)
        for number in range(3):
            step(number, each, optimizer)
        assert optimizer.count == 3
    assert_same_weights(model, reference)
