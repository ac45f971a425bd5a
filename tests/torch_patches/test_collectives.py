"""The user's own collectives on parameters and gradients, and functions with unknown effects."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from meshes import hybrid_mesh
from ranks import on_ranks
from reference import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    average_gradients,
    capture,
    data,
    pair,
    rank,
    square_loss,
)
from torch import nn
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.distributed.tensor.debug import CommDebugMode

import shardpass
from shardpass import ShardpassError

pytestmark = pytest.mark.skipif(
    "handle_torch_function" not in inspect.getsource(dist.broadcast),
    reason="torch 2.11 shows only five collectives to a tensor subclass, and raises for the others",
)


def with_gradients(**options):
    """On three ranks: uneven rows, and a rank with none."""
    model, reference = pair(nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, 2)), **options)
    with capture("eager"):
        square_loss(model, 0).backward()
    square_loss(reference, 0).backward()
    average_gradients(reference)
    return model, reference


def averaged(t):
    dist.all_reduce(t)
    t /= dist.get_world_size()


def flattened(t):
    flat = torch.cat([t.flatten(), t.flatten() * 2])
    dist.all_reduce(flat)
    t.copy_(flat[t.numel() :].view_as(t))


def of_a_sum(t):
    dist.all_reduce(total := t.square().sum())
    return total


def of_a_norm_scaled_by_rank(t):
    dist.all_reduce(norm := (t.norm() + 0) * (1 + rank()), dist.ReduceOp.MAX)
    t.div_(norm)


def gathered_into(make):
    def collective(t):
        dist.all_gather(parts := [make(t) for _ in range(dist.get_world_size())], t)
        return torch.stack(parts)

    return collective


def gathered_into_one(t):
    dist.all_gather_into_tensor(out := torch.empty(dist.get_world_size() * t.numel()), t.view(-1))
    return out


def gathered_on_one(t):
    parts = [torch.zeros(t.shape) for _ in range(dist.get_world_size())]
    dist.gather(t, None if rank() else parts, dst=0)
    return torch.stack(parts)


def exchanged(t):
    rows = t.repeat(dist.get_world_size(), 1)
    dist.all_to_all_single(out := torch.empty(rows.shape), rows)
    dist.reduce_scatter_tensor(t, rows)
    return out


def scattered(t):
    dist.scatter(t, None if rank() else [data(*t.shape)] * dist.get_world_size(), src=0)


def as_objects(t):
    dist.all_gather_object(norms := [None] * dist.get_world_size(), t.norm())
    return torch.tensor([norm.item() for norm in norms])


COLLECTIVES = [
    averaged,
    flattened,
    of_a_sum,
    of_a_norm_scaled_by_rank,
    gathered_into(torch.zeros_like),
    gathered_into(lambda t: torch.empty(t.shape)),
    gathered_into_one,
    gathered_on_one,
    exchanged,
    scattered,
    as_objects,
    lambda t: dist.all_reduce(t[1]),
    lambda t: dist.all_reduce(t, dist.ReduceOp.MIN),
    lambda t: dist.all_reduce(t, dist.ReduceOp.PRODUCT),
    lambda t: dist.all_reduce(t, async_op=True).wait() and None,
    lambda t: dist.all_reduce(t[0], async_op=True).wait() and None,
    lambda t: dist.broadcast(t, 1),
]


@on_ranks(3)
def test_each_collective_acts_as_on_unsharded_tensors():
    model, reference = with_gradients()
    for number, collective in enumerate(COLLECTIVES):
        for pick in (lambda m: m[0].weight.data, lambda m: m[1].weight.grad):
            ours, theirs = pick(model), pick(reference)
            for each in (ours, theirs):
                each.copy_(torch.arange(float(each.numel())).view(each.shape).cos())
            results = collective(ours), collective(theirs)
            assert_close(ours, theirs, f"collective {number}")
            assert_close(*results, f"result of collective {number}")
    with capture("eager"):
        assert_close(square_loss(model, 0), square_loss(reference, 0))


@on_ranks(2)
def test_averaging_by_hand_gathers_nothing():
    model, reference = with_gradients()
    with CommDebugMode() as counter:
        for param in model.parameters():
            averaged(param.grad)
            averaged(param.data)
    assert not any("gather" in str(op) for op in counter.get_comm_counts())
    assert_same_gradients(model, reference)
    assert_same_weights(model, reference)


@on_ranks(4)
def test_groups_within_the_mesh_and_across_meshes():
    within, across = (hybrid_mesh().get_group(name) for name in ("shard", "replicate"))
    for mesh, group in ((hybrid_mesh(), within), (hybrid_mesh()["shard"], across)):
        torch.manual_seed(0 if group is within else rank() // 2)
        model, reference = pair(nn.Linear(WIDTH, 3), mesh=mesh)
        for each in (model, reference):
            dist.all_reduce(each.weight.data, group=group)
            dist.broadcast(each.bias, group=group, group_src=1)
        assert_same_weights(model, reference)


def coalesced(t):
    with _coalescing_manager():
        dist.all_reduce(t)


def theirs(t):
    """As a library writes a function that tensor subclasses may override."""
    if torch.overrides.has_torch_function((t,)):
        return torch.overrides.handle_torch_function(theirs, (t,), t)


REFUSED = {
    "different values": lambda t: dist.reduce(t, 0),
    "put different values": lambda t: dist.scatter(t, None if rank() else list(data(2, *t.shape))),
    "isend cannot take": lambda t: dist.isend(t, 1 - rank()),
    "recv cannot take": lambda t: dist.recv(t, 1 - rank()),
    "all_reduce cannot take": lambda t: functional.all_reduce(t, "sum", dist.group.WORLD),
    "cannot be coalesced": coalesced,
    "theirs cannot take": theirs,
}


@on_ranks(2)
def test_the_rest_is_refused_and_changes_nothing():
    model, reference = with_gradients()
    for message, collective in REFUSED.items():
        with pytest.raises(ShardpassError, match=message):
            collective(model[0].weight.grad)
        dist.distributed_c10d._world.pg_coalesce_state.clear()  # an exception leaves it behind
    with pytest.raises(NotImplementedError, match="allreduce"):
        dist.group.WORLD.allreduce([model[0].weight.grad])
    with pytest.raises(RuntimeError, match="allgather"):  # PyTorch looks only at the input here
        dist.all_gather_into_tensor(model[1].bias.grad, torch.ones(1))
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_broadcast_of_what_one_rank_has_loaded_is_refused():
    model = shardpass.shard_compile(nn.Linear(WIDTH, 3))
    if rank() == 0:
        model.load_state_dict(nn.Linear(WIDTH, 3).state_dict())
    with pytest.raises(ShardpassError, match="only some ranks make"):
        dist.broadcast(model.weight.data, 0)


@on_ranks(3)
def test_writes_that_no_version_shows_reach_the_shards():
    def shift(t):
        t.data.add_(t.data.flip(0))

    model, reference = with_gradients()
    with torch.library._scoped_library("tests", "DEF") as library:
        library.define("is_shifted(Tensor(a!) t) -> ()")  # named as if it read no values
        library.impl("is_shifted", shift, "CompositeExplicitAutograd")
        for each in (model, reference):
            torch.ops.tests.is_shifted(each[1].weight.data)
            statistics = each[0].bias.data, each[0].bias.grad
            nn.functional.batch_norm(torch.arange(10.0).view(2, 5), *statistics, training=True)
    assert_same_weights(model, reference)
    assert_same_gradients(model, reference)
