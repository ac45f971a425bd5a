"""Code that has nothing to do with a sharded model, on the same mesh."""

import io

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, Pool, on_ranks
from reference import WIDTH, assert_close, capture, rank, square_loss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.utils._foreach_utils import _has_foreach_support

import shardpass


def train_a_model():
    model = shardpass.shard_compile(nn.Linear(WIDTH, 3))
    with capture("eager"), torch.autograd.set_detect_anomaly(True):
        (square_loss(model, 0) + model.weight.norm()).backward()
        with pytest.raises(RuntimeError, match="nan"):
            (square_loss(model, 0) * (model.bias * 0).abs().sum().sqrt()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def compare_pytorchs_names():
    dispatcher = DTensor._op_dispatcher
    holders = (DTensor, torch.Tensor, dispatcher, nn.utils.clip_grad)
    tables = [*map(vars, holders), dispatcher._custom_op_handlers]
    before, backward = [dict(table) for table in tables], torch.autograd._engine_run_backward
    train_a_model()
    for table, old in zip(tables, before, strict=True):
        assert [key for key in table if table[key] is not old.get(key)] in ([], ["__slotnames__"])
    assert torch.autograd._engine_run_backward is backward


def test_nothing_of_dtensor_or_autograd_is_replaced():
    fresh = Pool(1)
    try:
        fresh.run(compare_pytorchs_names)
    finally:
        fresh.close()


@on_ranks(2)
def test_other_dtensors_behave_as_stock():
    model, mesh = train_a_model(), init_device_mesh(DEVICE, (dist.get_world_size(),))
    other = distribute_tensor(torch.ones(3, WIDTH), mesh, [Shard(0)])
    assert type(other.add_(0 * model.weight.data)) is DTensor
    assert type(other.lerp_(model.weight.data, 0)) is type(other * 2) is DTensor
    file = io.BytesIO()
    torch.save(other, file)
    assert type(torch.load(io.BytesIO(file.getvalue()))) is DTensor
    term = DTensor.from_local(torch.ones(()), mesh, [Partial()])
    if rank() == 0:
        assert term.item() == 1

    @torch.compile(fullgraph=True, backend="eager")
    def compiled(x):
        return x.clone().copy_(x.data * 2)[:, 1:].chunk(2, 1)[0]

    assert_close(compiled(other), torch.full((3, 3), 2.0))


@on_ranks(2)
def test_other_optimizers_behave_as_stock():
    old = nn.Linear(2, 2)
    kept, other = list(old.parameters()), nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([other], 0.5)
    shardpass.shard_compile(old)
    other.sum().backward()
    optimizer.step()
    assert kept and optimizer.param_groups[0]["params"][0] is other
    assert_close(other.detach(), torch.full((2,), 0.5))
    assert not _has_foreach_support(
        [other.as_subclass(type("Other", (torch.Tensor,), {}))], other.device
    )
