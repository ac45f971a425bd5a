"""Numbers and plain tensors that differ by rank: right in a loss, and refused in a write."""

import pytest
import torch
from meshes import hybrid_mesh
from ranks import on_ranks
from reference import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    assert_trains_alike,
    average_gradients,
    capture,
    data,
    pair,
    rank,
    seeded,
    square_loss,
    whole,
)
from torch import nn

import shardpass
from shardpass import ShardpassError
from shardpass.torch_patches.digests import checksum

PENALTIES = [
    lambda w: ((0.1 + rank()) * w.square()).sum(),
    lambda w: (w * -(1 + rank())).abs().sum(),
    lambda w: (w + rank()).pow(2).mean(),
    lambda w: torch.add(w, w.sin(), alpha=rank()).norm(),
    lambda w: (w * (rank() == 1)).sum(),
    lambda w: w.clamp(max=0.1 * rank()).sum(),
    lambda w: w.sum().clamp(max=rank() - 1.0),
    lambda w: w[rank() % 2].square().sum(),
    lambda w: w[0, rank()].exp(),
    lambda w: w[:, : 1 + rank()].sum(),
    lambda w: w.flatten().topk(1 + rank()).values.sum(),
    lambda w: (w * (w.detach().norm() + 0).mul(rank())).sum(),
    torch.compile(lambda w: (w * (0.1 + rank())).square().sum(), backend="aot_eager"),
    lambda w: (data(WIDTH) * whole(w)).sum(),
    lambda w: (data(WIDTH) * whole(w[rank() % 2])).sum(),
]


@on_ranks(3)
def test_a_penalty_may_differ_by_rank():
    model, reference = pair(nn.Linear(WIDTH, 2))
    for number, penalty in enumerate(PENALTIES):
        losses = []
        for each in (model, reference):
            each.zero_grad()
            with capture("eager"):
                losses.append(square_loss(each, 0) + penalty(each.weight))
            losses[-1].backward()
        assert_close(losses[0].detach(), losses[1].detach(), f"penalty {number}")
        average_gradients(reference)
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_penalty_that_is_the_same_on_all_ranks_stays_sharded():
    weight = shardpass.shard_compile(nn.Linear(WIDTH, 2)).weight
    assert (0.1 * weight.pow(2)).placements == weight.placements


def step(model, optimizer=torch.optim.SGD, **options):
    model.weight.grad = torch.ones_like(model.weight)
    optimizer([model.weight], **options).step()


def clip(model, function):
    model.weight.grad = torch.ones_like(model.weight)
    function(model.parameters(), 0.1 + rank())


WRITES = [
    lambda m: m.weight.data.mul_(1 + rank()),
    lambda m: m.weight.data.mul_(torch.tensor(1.0 + rank())),
    lambda m: m.weight.data.add_(m.weight.data, alpha=rank()),
    lambda m: m.weight.data.sub_((m.weight.data * rank()).sin().to(torch.float64)),
    lambda m: m.weight.data.div_(m.weight.data.norm() + rank()),
    lambda m: m.weight.data.add_(data(2, WIDTH)),
    lambda m: m.weight.data.mul_(torch.arange(WIDTH) == rank()),
    lambda m: m.weight.data[rank() % 2].zero_(),
    lambda m: m.weight.data[:, rank()].zero_(),
    lambda m: m.weight.data.index_fill_(0, torch.tensor([rank() % 2]), 0),
    lambda m: nn.init.constant_(m.weight, rank()),
    lambda m: torch._foreach_mul_([m.weight.data, m.bias.data], [1, rank()]),
    lambda m: setattr(m.weight, "data", m.weight.data * rank()),
    lambda m: setattr(m.weight, "grad", data(2, WIDTH)),
    lambda m: rank() or m.bias.data.zero_(),
    lambda m: step(m, lr=0.1 + rank()),
    lambda m: step(m, torch.optim.Adam, betas=(0.9, 0.5 + rank() / 10), fused=True),
    lambda m: step(m, torch.optim.Muon, lr=0.1 + rank()),
    lambda m: clip(m, nn.utils.clip_grad_norm_),
    lambda m: clip(m, shardpass.clip_grad_norm_),
    lambda m: (m.weight.abs().pow(2 + rank()).sum() + torch.zeros(())).backward(),
    lambda m: (m.weight * 1).mul_(rank()).sum().backward(),
]


@pytest.mark.parametrize("is_hybrid", [False, True])
@on_ranks(4)
def test_a_write_that_differs_is_refused_by_the_next_call(is_hybrid):
    model = shardpass.shard_compile(nn.Linear(WIDTH, 2), mesh=hybrid_mesh() if is_hybrid else None)
    for number, write in enumerate(WRITES):
        with pytest.raises(ShardpassError, match="different values"), capture("eager"):
            write(model)
            square_loss(model, 0)
            pytest.fail(f"write {number} went unnoticed")
        model.zero_grad()
        with capture("eager"):
            square_loss(model, 0)  # the error is told once


READS = [
    lambda w: (w * rank()).full_tensor(),
    lambda w: (w * rank()).sum().item(),
    lambda w: (w * rank()).square().sum().sqrt().item(),
    lambda w: (w + rank()).softmax(0).tolist(),
    lambda w: torch._foreach_norm([w * rank()])[0].item(),
    lambda w: w[:, rank()] + torch.ones(2),
    lambda w: w.mul_(rank()).full_tensor(),
]


@on_ranks(2)
def test_rows_that_do_not_belong_together_are_never_gathered(tmp_path):
    model = shardpass.shard_compile(nn.Linear(WIDTH, 2))
    for number, read in enumerate(READS):
        with pytest.raises(ShardpassError, match="different values"):
            read(model.weight.data)
            pytest.fail(f"read {number} went unnoticed")
    model.bias.data.fill_(rank())
    with pytest.raises(ShardpassError, match="different values"):
        shardpass.save(tmp_path / "mixed", model)


@on_ranks(2)
def test_ranks_cannot_mix_up_two_parameters_of_one_shape():
    model = shardpass.shard_compile(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2))))
    weight = model[rank()].weight
    with pytest.raises(ShardpassError, match="same parameters on every rank"):
        (data(1) + weight.square().sum()).backward()
    torch.distributed.barrier()
    weight.data.zero_()
    with pytest.raises(ShardpassError, match="choice of parameter"), capture("eager"):
        square_loss(model, 0)


@on_ranks(2)
def test_what_does_no_harm_may_differ():
    def run(model, step):
        weight, bias = model.weight.data, model.bias.data
        for tensor in (weight, bias) if rank() else (bias, weight):
            tensor.mul_(0.9).add_(torch.ones(tensor.shape), alpha=0.01)
        if rank() == 0:
            _ = weight * 3
        total = weight.norm() + 0
        total += rank()
        return square_loss(model, step) * total.item()

    with capture("eager"):
        assert_trains_alike(*pair(nn.Linear(WIDTH, 2)), run, steps=2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("size", [2, 1021, 4096])
def test_a_checksum_tells_places_and_scales_apart(dtype, size):
    values = torch.randn(size, generator=seeded(0)).gt(0).to(dtype)
    values[0], values[1] = 1, 0
    assert checksum(values) == checksum(values.repeat_interleave(2)[::2])
    others = [values.roll(1), torch.zeros_like(values)]
    if dtype != torch.bool:
        others += [-values, values * 2]
    assert checksum(values) not in map(checksum, others)
