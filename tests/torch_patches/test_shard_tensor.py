"""Reads and writes of parameters between calls, on even, uneven and empty shards."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from meshes import hybrid_mesh
from ranks import on_ranks
from reference import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    average_gradients,
    capture,
    pair,
    rank,
    square_loss,
)
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.optimizer import _default_to_fused_or_foreach

import shardpass
from shardpass import ShardpassError
from shardpass.torch_patches.shard_tensor import ShardTensor


def layers():
    """On three ranks: even rows, uneven rows, and a rank with none."""
    return nn.Sequential(nn.Linear(WIDTH, 6), nn.Linear(6, 5), nn.Linear(5, 2))


def with_gradients(**options):
    model, reference = pair(layers(), **options)
    with capture("eager"):
        square_loss(model, 0).backward()
    square_loss(reference, 0).backward()
    average_gradients(reference)
    return model, reference


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def ramp(like):
    return torch.arange(float(like.numel())).view(like.shape) / 10


def operator_on_a_row(w):
    row = w[0]
    row *= 2


def view_taken_before_another_write(w):
    row, flat = w[1], w.view(-1)
    w.add_(1)
    row.mul_(2)
    flat[-1] = row.sum()


def each_row(w):
    for index, row in enumerate(w):
        row += index


def through_a_view_of_a_sum(w):
    sums = w.sum(0)
    sums[1:].data.neg_()
    w.mul_(sums)


WRITES = [
    through_a_view_of_a_sum,
    lambda w: torch.inference_mode()(operator_on_a_row)(w),
    operator_on_a_row,
    view_taken_before_another_write,
    each_row,
    lambda w: nn.init.zeros_(w.data[1]),
    lambda w: w[:2].__setitem__(1, 0),
    lambda w: w.chunk(2)[1].zero_(),
    lambda w: w.diagonal().fill_(1),
    lambda w: w.fill_diagonal_(3),
    lambda w: w.T[1:, 1].data.neg_(),
    lambda w: w.flatten()[3:8].add_(1),
    lambda w: w[0].add_(w[1]),
    lambda w: w.sub_(w.mean(0)).div_(w.norm()),
    lambda w: w.mul_(ramp(w)).masked_fill_(ramp(w) > 0.6, 1),
    lambda w: w.tril_(),
    lambda w: w.data.t_()[1].mul_(2),
    lambda w: w.cumsum_(0),
    lambda w: w.index_fill_(0, torch.tensor([1]), 2),
    lambda w: w.addmm_(ramp(w), torch.eye(w.shape[1])),
    lambda w: nn.functional.relu(w[1], inplace=True),
    lambda w: torch._foreach_mul_([w[0], w], 2),
    lambda w: torch.add(w, ramp(w), out=w),
    lambda w: torch.mul(w[0], 2, out=w[1]),
    lambda w: torch.cumsum(w.clone(), 0, out=w),
    lambda w: torch.mm(ramp(w), torch.eye(w.shape[1]), out=w),
    lambda w: w.add_(torch.randn_like(w)),
    lambda w: w[1].normal_(),
    nn.init.eye_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
    nn.init.xavier_normal_,
    nn.init.trunc_normal_,
    nn.init.orthogonal_,
]


@on_ranks(3)
def test_every_write_lands():
    model, reference = with_gradients()
    for number, write in enumerate(WRITES):
        for each in (model, reference):
            torch.manual_seed(number)
            with torch.no_grad():
                for tensor in (each[0].weight, each[1].weight.grad, each[2].weight.data):
                    write(tensor.copy_(ramp(tensor).cos()))
        for ours, theirs in zip(model, reference, strict=True):
            assert_close(ours.weight, theirs.weight, f"write {number}")
            assert_close(ours.weight.grad, theirs.weight.grad, f"write {number}")
    with capture("eager"):
        assert_close(square_loss(model, 0), square_loss(reference, 0))


READS = [
    *(lambda w, p=p: w.norm(p) for p in (0, 1, 2, 3, -1, math.inf, -math.inf)),
    lambda w: w.norm(dim=0),
    lambda w: torch.linalg.matrix_norm(w, 2),
    lambda w: w.abs().max(),
    lambda w: w.amin(0),
    lambda w: w.argmax(),
    lambda w: w.mean(),
    lambda w: w.std(),
    lambda w: w.median(),
    lambda w: w.prod(),
    lambda w: w.softmax(0),
    lambda w: w.reshape(-1).topk(3).values,
    lambda w: w.sum() + 1,
    lambda w: w @ w.T,
    lambda w: w[torch.tensor([1, 0])],
    lambda w: torch.tensor(w.tolist()),
    lambda w: copy.deepcopy(w[1]),
    lambda w: w[[1, 0]],
    lambda w: torch.stack([w.norm(), w[0].norm(), w.norm(3)]).sum(),
    lambda w: w.norm(dim=0).sum(),
    lambda w: nn.functional.mse_loss(w, 2 * w),
    lambda w: torch.tensor([w.norm(), w.sum()]),
    lambda w: torch.tensor(float(f"{w.norm():.2f}")),
]


@on_ranks(3)
def test_every_read_is_that_of_the_whole():
    for ours, theirs in zip(*with_gradients(), strict=True):
        for number, read in enumerate(READS):
            assert_close(read(ours.weight.grad), read(theirs.weight.grad), f"read {number}")


@on_ranks(2)
def test_a_write_that_one_rank_alone_makes_to_a_row_is_an_error():
    model = shardpass.shard_compile(layers())
    row = model[0].weight.data[0]
    with pytest.raises(ShardpassError, match="every rank must"), capture("eager"):
        square_loss(model, 0) if rank() else row.zero_()


@on_ranks(4)
def test_ranks_with_other_seeds_draw_the_first_ranks_values():
    model, reference = pair(layers(), mesh=hybrid_mesh())
    for each, seed in ((model, rank()), (reference, 0)):
        torch.manual_seed(seed)
        for layer in each:
            layer.reset_parameters()
    assert_same_weights(model, reference)


@on_ranks(3)
def test_clipping_by_any_norm_with_empty_shards():
    model, reference = with_gradients()
    stock = nn.utils.clip_grad_norm_
    for clip in (stock, lambda *args: stock(*args, foreach=False), shardpass.clip_grad_norm_):
        for order in (0, 0.5, 1, 2, 3, -1, math.inf, -math.inf):
            limit = 0.9 * stock(reference.parameters(), math.inf, order).item()
            norm = clip(model.parameters(), limit, order)
            expected = stock(reference.parameters(), limit, order)
            if rank() == 0:
                assert_close(torch.tensor(norm.item()), expected, f"order {order}")
    assert_same_gradients(model, reference)


@on_ranks(3)
def test_parameters_as_one_vector():
    model, reference = pair(layers())
    ours, theirs = (parameters_to_vector(each.parameters()) for each in (model, reference))
    assert_close(ours, theirs)
    for vector in (2 * ours, 2 * theirs):
        vector_to_parameters(vector, model.parameters())
        vector_to_parameters(2 * theirs, reference.parameters())
        assert_same_weights(model, reference)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@on_ranks(3)
def test_lbfgs(search):
    model = layers().double()
    if search:
        model.unused = nn.Parameter(torch.ones(4).double())
    model, reference = pair(model)
    for each in (model, reference):
        optimizer = torch.optim.LBFGS(each.parameters(), max_iter=3, line_search_fn=search)

        def closure(each=each):
            each.zero_grad()
            loss = each(ramp(torch.empty(4, WIDTH)).add(rank()).cos().double()).square().mean()
            loss.backward()
            if each is reference:
                average_gradients(reference)
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
            return loss

        with capture("eager"):
            optimizer.step(closure)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_the_class_reaches_all_that_derives_from_a_parameter():
    model, _ = with_gradients()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    weight = model[0].weight
    derived = [weight, weight.grad, weight.data * 2, optimizer.state[weight]["exp_avg"]]
    derived += [copy.deepcopy(model)[0].weight, model.double()[0].weight]
    assert all(type(tensor) is ShardTensor for tensor in derived)
    state = saved_and_loaded(model.state_dict())
    model.load_state_dict(state, assign=True)
    assert type(model[0].weight) is ShardTensor and type(state["0.weight"]) is torch.Tensor
    choice = _default_to_fused_or_foreach
    assert (
        choice([weight], False, True) == choice([state["0.weight"]], False, True) == (True, False)
    )


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@pytest.mark.parametrize("case", ["an ignored parameter", "loaded state"])
@on_ranks(3)
def test_a_step_moves_no_bytes(kind, case):
    model = layers()
    model, reference = pair(model, ignore=[model[1]] * (case == "an ignored parameter"))
    optimizers = [torch.optim.AdamW(m.parameters(), **{kind: True}) for m in (model, reference)]
    for _ in range(2):
        for param in (*model.parameters(), *reference.parameters()):
            param.grad = ramp(param).cos()
        with CommDebugMode() as counter:
            for optimizer in optimizers:
                optimizer.step()
        assert counter.get_total_counts() == 0
        if case == "loaded state":
            optimizers[0].load_state_dict(saved_and_loaded(optimizers[0].state_dict()))
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_compiled_function_of_parameters():
    def total(model, loss):
        model[2].bias.data[1].mul_(2)
        row = model[1].bias.data[:2]
        row *= 3
        return (loss + model[2].weight.square().sum()).sqrt()

    model, reference = pair(layers())
    with capture("eager"):
        loss = square_loss(model, 0)
    torch.compile(total, backend="eager")(model, loss).backward()
    total(reference, square_loss(reference, 0)).backward()
    average_gradients(reference)
    assert_same_weights(model, reference)
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_compiled_optimizer_step():
    model, reference = with_gradients()
    optimizer = torch.optim.Adam(model[2].parameters(), foreach=True)
    plain = torch.optim.Adam(reference[2].parameters())
    steps = [torch.compile(optimizer.step, backend="aot_eager")]
    steps.append(torch.compile(plain.step, backend="eager"))
    for stance in ("default", "default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            for step in steps:
                step()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_compiled_step_that_needs_unsharded_weights():
    model, reference = with_gradients()
    optimizers = [torch.optim.Adafactor(each.parameters()) for each in (model, reference)]
    steps = torch.compile(optimizers[0].step, backend="eager"), optimizers[1].step
    for step in 2 * steps:
        step()
    assert_same_weights(model, reference)


@on_ranks(3)
def test_pytorchs_checkpoints_take_the_state_dict(tmp_path):
    model, reference = pair(layers())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    other = shardpass.shard_compile(layers())
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_same_weights(other, reference)


PENALTIES = [
    lambda w: w.norm(dim=0).sum(),
    lambda w: w.norm(dim=1).mean(),
    lambda w: torch.stack([w.norm(), w.T.norm(1)]).sum(),
    lambda w: w.abs().amax(),
    lambda w: nn.functional.mse_loss(w, w.detach() * 2),
    lambda w: w[[0, 1]].square().sum(),
    lambda w: (w @ w.T).logsumexp(0).sum(),
    lambda w: torch.compile(lambda w: w.square().sum(), backend="aot_eager", fullgraph=True)(w),
]


@on_ranks(3)
def test_penalties_on_even_uneven_and_empty_shards():
    for number, penalty in enumerate(PENALTIES):
        model, reference = pair(layers())
        for microbatch in range(2):
            with capture("eager"):
                losses = [square_loss(each, microbatch) for each in (model, reference)]
            for at, each in enumerate((model, reference)):
                losses[at] = losses[at] + sum(penalty(layer.weight) for layer in each)
                losses[at].backward()
        assert_close(losses[0].detach(), losses[1].detach(), f"penalty {number}")
        average_gradients(reference)
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_gradients_of_other_dtensors_keep_their_class():
    weight = shardpass.shard_compile(layers())[0].weight
    other = DTensor.from_local(torch.ones(2), weight.device_mesh).requires_grad_()
    grads = torch.autograd.grad([weight.sum(), other.sum()], [weight, other])
    assert list(map(type, grads)) == [ShardTensor, DTensor]
