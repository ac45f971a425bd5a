"""What loops do with a model's parameters between its calls."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from meshes import hybrid_mesh
from ranks import DEVICE, on_ranks
from reference import (
    WIDTH,
    Block,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    both_modes,
    capture,
    data,
    pair,
    rank,
    rows_of_this_rank,
    square_loss,
)
from torch import nn

import shardpass
from shardpass import ShardpassError


class Weighted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 3)
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.scales = nn.Parameter(torch.tensor([0.1, 0.2, 0.4]))


def penalty(model):
    return 0.1 * sum(param.square().sum() for param in model.parameters())


def gradient_norm(model, loss):
    alike_on_all_ranks = model(torch.ones(WIDTH)).square().mean()
    (grad,) = torch.autograd.grad(alike_on_all_ranks, model.weight, create_graph=True)
    return loss + grad.square().sum()


def added_in_place(model, loss):
    total, other = torch.zeros(()), model.bias.sum()
    total += model.weight.norm()
    other += loss
    other *= rank() + 1
    return total * other


def second_order(model, loss):
    (grad,) = torch.autograd.grad(
        (model.scales**3 * 1.0).sum() * torch.ones(()), model.scales, create_graph=True
    )
    return loss * grad.square().sum()


TOTALS = {
    "root": lambda m, loss: (loss + penalty(m)).sqrt(),
    "factor by rank": lambda m, loss: loss + (rank() * m.weight.square().sum()).cos(),
    "output into rows": lambda m, loss: (loss * m.scales).square().sum(),
    "product with data": lambda m, loss: loss + (data(2, WIDTH) @ m.weight.T).sin().sum(),
    "views": lambda m, loss: loss * m.weight.view(-1)[3:12].sum() + m.weight.diagonal().prod(),
    "in place": added_in_place,
    "second order": second_order,
    "penalty": lambda m, loss: loss + penalty(m),
    "norms": lambda m, loss: loss + m.weight.norm() + m.bias.abs().mean(),
    "penalty weighted by rank": lambda m, loss: (loss + penalty(m)) / (rank() + 1),
    "scalar factor": lambda m, loss: loss * (-m.scale).exp() + m.scale,
    "indexed factors": lambda m, loss: loss * m.scales[0] + loss.sqrt() * m.scales[2].exp(),
    "all factors": lambda m, loss: (loss * m.scales).sum(),
    "detached": lambda m, loss: loss + (loss.detach() - m.scale).square(),
    "stacked": lambda m, loss: torch.stack([loss, m.scale]).square().sum(),
    "gradient norm": gradient_norm,
}


@pytest.mark.parametrize("name", TOTALS)
@on_ranks(2)
def test_a_loss_with_parameters_in_it(name):
    def run(model, step):
        loss = square_loss(model, step)
        TOTALS[name](model, loss).backward()
        return loss.detach()

    with capture("eager"):
        assert_trains_alike(*pair(Weighted()), run, steps=2)


@on_ranks(2)
def test_a_loss_with_parameters_in_it_has_this_ranks_value():
    model, reference = pair(Weighted())
    with capture("eager"):
        ours, theirs = ((square_loss(m, 0) + penalty(m)) / 2 for m in (model, reference))
    file = io.BytesIO()
    torch.save(ours.detach(), file)
    for value in (
        ours,
        ours.full_tensor(),
        ours.to_local(),
        torch.load(io.BytesIO(file.getvalue())),
    ):
        assert value.item() == pytest.approx(theirs.item(), rel=1e-6)
    assert f"{ours:.3f}" == f"{theirs:.3f}"


@pytest.mark.parametrize("assign", [False, True])
@on_ranks(3)
def test_load_state_dict_takes_whole_tensors(assign):
    model, reference = copy.deepcopy(shardpass.shard_compile(Weighted())), Weighted()
    state = copy.deepcopy(reference.state_dict())
    model.load_state_dict(state, assign=assign)
    assert all(type(value) is torch.Tensor for value in state.values())
    with capture("eager"):
        assert_trains_alike(model, reference, square_loss, steps=1)
    with pytest.raises(RuntimeError, match="size mismatch for bias"):
        model.load_state_dict({**state, "bias": torch.zeros(4)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@on_ranks(2)
def test_a_conversion_keeps_hooks_and_attributes(dtype):
    model, reference = pair(Weighted())
    accumulated = []
    for each in (model, reference):
        each.weight.no_decay = True
        each.weight.register_hook(lambda grad: 2 * grad)
        each.bias.register_post_accumulate_grad_hook(accumulated.append)
        each.to(dtype)
    with capture("eager"):
        run = lambda m, step: m(data(4, WIDTH).to(dtype)).square().mean()  # noqa: E731
        assert_trains_alike(model, reference, run, steps=1)
    assert model.weight.no_decay and len(accumulated) == 2


@on_ranks(2)
def test_a_conversion_that_changes_nothing_may_come_before_backward():
    model, reference = pair(Weighted())
    for each in (model, reference):
        with capture("eager"):
            loss = square_loss(each, 0)
        each.to(DEVICE)
        loss.backward()
    average_gradients(reference)
    assert_same_gradients(model, reference)


class Converting(Block):
    def forward(self, x):
        self.up.to(x)
        return super().forward(x)


@both_modes
@on_ranks(2)
def test_a_conversion_during_a_call(mode):
    model, reference = pair(Stack(depth=1, block=Converting))
    with capture(mode):
        assert_trains_alike(model, reference, square_loss, steps=2)
        with pytest.raises(ShardpassError, match="Convert the model between calls"):
            model(data(4, WIDTH).double())
    assert_same_weights(model, reference)


def assign_data(model):
    for param in model.parameters():
        param.data = param.data.clamp(-0.1, 0.1)
    model.bias.data = torch.arange(3.0)


def swap_data_and_back(model):
    kept = model.weight.data
    model.weight.data = torch.zeros_like(kept)
    model.weight.data = kept


def copy_unsharded_values(model):
    model.weight.data.copy_(torch.arange(3.0 * WIDTH).view(3, WIDTH) / 20)
    with torch.no_grad():
        model.bias.copy_(torch.arange(3.0))


def assign_to_indices(model):
    model.weight.data[2:] = model.weight.data[:1]
    model.weight.data[1] += 1
    model.weight.data[:, 1].zero_()
    with torch.no_grad():
        model.weight[model.weight < -0.2] = 0
        model.bias[[0, 2]] = torch.tensor([1.0, 2.0])


@pytest.mark.parametrize(
    "edit", [assign_data, swap_data_and_back, copy_unsharded_values, assign_to_indices]
)
@on_ranks(2)
def test_edits_of_shards(edit):
    def run(model, step):
        edit(model)
        return square_loss(model, step)

    with capture("eager"):
        assert_trains_alike(*pair(Weighted()), run, steps=2)


@on_ranks(2)
def test_edits_that_cannot_land_are_refused():
    model = shardpass.shard_compile(Weighted())
    with pytest.raises(ShardpassError, match="Resize parameters before"):
        model.bias.data = torch.zeros(4)
    with pytest.raises(ShardpassError, match="Resize parameters before"):
        model.weight.t_()
    with pytest.raises(ShardpassError, match="one at a time"):
        torch._foreach_zero_([model.weight.data[0], model.weight.data[1]])
    with pytest.raises(ShardpassError, match="while autograd records"):
        model.weight.clone()[0] = 1
    with pytest.raises(ShardpassError, match="while autograd records"):
        model.weight.sum().add_(data(1).requires_grad_().sum())


@on_ranks(2)
def test_numbers_from_shards_are_those_of_the_whole():
    def numbers(model):
        grad = model.weight.grad
        grad.data = grad.data * 2
        found = [grad.norm().item(), float(grad.sum()), bool((grad == grad.max()).any())]
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return [*found, norm.item() if rank() == 0 else 0]

    model, reference = pair(Weighted())
    with capture("eager"):
        square_loss(model, 0).backward()
    square_loss(reference, 0).backward()
    average_gradients(reference)
    assert numbers(model) == pytest.approx(numbers(reference), rel=1e-5)


@on_ranks(4)
def test_parameters_in_the_losses_of_microbatches_on_a_hybrid_mesh():
    model, reference = pair(Weighted(), mesh=hybrid_mesh())

    def run(each, step):
        for number in range(3):
            with each.no_sync() if each is model and number < 2 else contextlib.nullcontext():
                loss = square_loss(each, number)
                (loss * each.scale + each.weight.square().sum()).backward()
        return loss.detach()

    with capture("eager"):
        assert_trains_alike(model, reference, run, steps=1)


@on_ranks(2)
def test_the_rows_that_another_rank_saved_are_refused():
    model, file = shardpass.shard_compile(nn.Linear(2, 2)), io.BytesIO()
    torch.save(rows_of_this_rank(model), file)
    saved = [None, None]
    dist.all_gather_object(saved, file.getvalue())
    model.load_state_dict(torch.load(io.BytesIO(saved[rank()])))
    with pytest.raises(ShardpassError, match="another rank's rows"):
        model.load_state_dict(torch.load(io.BytesIO(saved[1 - rank()])))


@on_ranks(2)
def test_gathered_writes_back_freezing_and_refuses_another_dtype():
    model = shardpass.shard_compile(Weighted())
    with shardpass.gathered(model, writeback=True):
        model.bias.requires_grad = False
    assert model.weight.requires_grad and not model.bias.requires_grad
    with pytest.raises(ShardpassError, match="dtype"), shardpass.gathered(model, writeback=True):
        model.double()
