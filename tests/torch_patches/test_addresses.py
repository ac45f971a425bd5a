"""Code that asks a parameter between calls for its memory, or takes a copy for it."""

import copy
import ctypes
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from meshes import hybrid_mesh
from ranks import on_ranks
from reference import WIDTH, assert_close, assert_same_weights, pair, rank
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import distribute_tensor

import shardpass
from shardpass import ShardpassError


@on_ranks(2)
def test_a_plain_tensor_cannot_take_a_shard_as_its_data():
    weight, plain = shardpass.shard_compile(nn.Linear(WIDTH, 3)).weight, nn.Linear(WIDTH, 3).weight
    before = plain.clone()
    for mode in (torch.enable_grad, torch.inference_mode):
        for value in (weight, weight.data, weight.data * 2):
            with pytest.raises(ShardpassError, match="full_tensor"), mode():
                plain.data = value
    assert_close(plain, before)

    other = distribute_tensor(torch.ones(2), weight.device_mesh)
    other.data = other * 2
    with FakeTensorMode():
        fake = torch.ones(2)
        fake.data = torch.ones(3)
    assert fake.shape == (3,)


@on_ranks(3)
def test_addresses_can_be_compared_but_not_followed():
    model = shardpass.shard_compile(nn.Linear(WIDTH, 2))  # the last rank has no rows
    weight, bias = model.parameters()
    for place in (lambda t: t.data_ptr(), lambda t: t.untyped_storage().data_ptr()):
        assert len({place(weight), place(weight.data), place(bias)}) == 2
    assert weight.untyped_storage().nbytes() == weight.to_local().nbytes
    for follow in (
        lambda: int(weight.data_ptr()),
        lambda: weight.data_ptr() + 4,
        lambda: weight.untyped_storage().copy_(torch.zeros(2, WIDTH).untyped_storage()),
        lambda: weight.storage()[0],
        lambda: torch.from_dlpack(weight.data),
    ):
        with pytest.raises(ShardpassError, match="no memory of its own"):
            follow()
    with pytest.raises(TypeError):
        torch.empty(0).set_(weight.untyped_storage())
    with pytest.raises(TypeError):
        ctypes.c_void_p(weight.data_ptr())


@on_ranks(2)
def test_shared_memory_arrays_and_pytorchs_own_staging(tmp_path):
    model, reference = pair(nn.Linear(WIDTH, 3))
    assert model.share_memory().weight.is_shared() and model.weight.to_local().is_shared()
    for array in (model.weight.detach().cpu().numpy(), np.asarray(model.weight.data.cpu())):
        assert_close(torch.tensor(array), reference.weight.detach())
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))
    assert_close(stager.stage(model.state_dict())["weight"], reference.weight.detach())
    assert_same_weights(model, reference)


@on_ranks(2)
def test_the_local_tensor_of_a_gathered_view_is_up_to_date_and_refuses_writes():
    model, reference = pair(nn.Linear(WIDTH, 3))
    row = model.weight.data[0]
    for each in (model, reference):
        each.weight.data.mul_(2)
    local = row.to_local()
    assert_close(local.clone().add_(0), reference.weight.data[0])
    for write in (
        lambda: local.zero_(),
        lambda: local[1:].data.add_(1),
        lambda: local.__setitem__(0, 1),
        lambda: torch.neg(local, out=local),
        lambda: nn.init.ones_(local),
        lambda: setattr(local, "data", torch.ones(WIDTH)),
    ):
        with pytest.raises(ShardpassError, match="would write to a copy"):
            write()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_each_rank_may_save_to_a_file_of_its_own(tmp_path):
    model, reference = pair(nn.Linear(WIDTH, 3))
    assert copy.copy(model.weight).requires_grad
    torch.save(model.state_dict(), tmp_path / f"{rank()}.pt")
    model.weight.data.zero_()
    model.load_state_dict(torch.load(tmp_path / f"{rank()}.pt"))
    assert_same_weights(model, reference)


@on_ranks(4)
def test_one_replica_may_save_and_gather_alone():
    model, reference = pair(nn.Linear(WIDTH, 3), mesh=hybrid_mesh())
    if rank() < 2:
        torch.save(model.state_dict(), io.BytesIO())
        assert_same_weights(model, reference)
    dist.barrier()
