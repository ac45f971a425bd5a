"""Saving and resuming: against unsharded training, on other ranks, and with PyTorch's tools."""

import shutil
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import DEVICE, on_ranks, pool
from reference import WIDTH, Block, average_gradients, rank, seeded
from saved import (
    LAYOUTS,
    Awkward,
    adam,
    assert_same,
    build,
    first_rank,
    on_meta,
    snapshot,
    step,
    unsharded,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardpass
from shardpass.checkpoint import folder
from shardpass.sharding import boxes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-format-1"


def train(model, optimizer, steps, layout, is_reference=False):
    for number in steps:
        # The ranks of one tensor-parallel group share their data.
        seed = 10 * number + (rank() // 2 if layout == "fsdp+tp" else rank())
        inputs = torch.randn(4, WIDTH, generator=seeded(seed))
        model(inputs).square().mean().backward()
        if is_reference:
            average_gradients(model)
        optimizer.step()
        optimizer.zero_grad()


def resume_training(path, layout):
    # Rowwise layers need their input split evenly.
    make = partial(Awkward, hidden=10)
    sharded = partial(build, make=make, shard=LAYOUTS[layout])
    original, resumed, reference = sharded(), sharded(seed=1), build(make=make, shard=unsharded)
    train(*original, [0, 1], layout)
    shardpass.save(path, *original, extra={"step": 2})
    assert shardpass.load(path, *resumed) == {"step": 2}
    train(*resumed, [2], layout)
    train(*original, [2], layout)
    train(*reference, [0, 1, 2], layout, is_reference=True)
    assert_same(snapshot(*resumed), snapshot(*original))
    assert_same(snapshot(*resumed), snapshot(*reference), exactly=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resumed_training_is_bit_exact_and_as_unsharded(tmp_path, layout):
    pool(2 if layout == "fsdp" else 4).run(resume_training, path=tmp_path, layout=layout)


def save_two_steps(path, layout="fsdp"):
    with mock.patch.object(boxes, "PIECE_BYTES", 64):  # several chunks to a shard
        shardpass.save(path, *build(steps=2, shard=LAYOUTS[layout]))


def resume_third_step(path, layout="fsdp"):
    resumed = build(seed=1, policy=Block, shard=LAYOUTS[layout])
    assert shardpass.load(path, *resumed) is None
    step(*resumed)
    expected = build(steps=3, shard=unsharded)
    assert_same(snapshot(*resumed), snapshot(*expected), exactly=False)
    weights = shardpass.full_state_dict(resumed[0])
    assert_same(weights, {} if rank() else expected[0].state_dict(), exactly=False)


@pytest.mark.slow
def test_resumes_on_other_ranks_policies_and_meshes(tmp_path):
    pool(2).run(save_two_steps, path=tmp_path)
    for ranks in (1, 3, 4):
        pool(ranks).run(resume_third_step, path=tmp_path)
    for layout in ("hsdp", "fsdp+tp"):
        pool(4).run(resume_third_step, path=tmp_path, layout=layout)
        pool(4).run(save_two_steps, path=tmp_path, layout=layout)
        pool(3).run(resume_third_step, path=tmp_path)


@on_ranks(4)
def test_replicas_are_written_once(tmp_path):
    shardpass.save(tmp_path, build(make=partial(nn.Linear, 500, 500), shard=LAYOUTS["hsdp"])[0])
    sizes = [file.stat().st_size for file in tmp_path.glob("*.distcp")]
    assert 4 * 500**2 < sum(sizes) < 1.1 * 4 * 500**2


@on_ranks(2)
def test_resumes_on_meta_with_an_optimizer_built_before(tmp_path):
    saved = build(steps=2)
    shardpass.save(tmp_path, *saved)
    model = on_meta()
    optimizer = adam(model)
    shardpass.load(tmp_path, model, optimizer)
    assert model.first.weight is model.second.weight
    assert model.table.tolist() == list(range(WIDTH))
    step(*saved)
    step(model, optimizer)
    assert_same(snapshot(model, optimizer), snapshot(*saved))


@on_ranks(2, 3)
def test_the_first_format_still_loads():
    model, optimizer = build(seed=1, make=partial(nn.Linear, 2, 3))
    note = "ab"[rank()] if dist.get_world_size() == 2 else "a"
    assert shardpass.load(FIXTURE, model, optimizer) == {"step": 1, "note": (note, None)}
    state = snapshot(model, optimizer)
    assert state["weights"]["weight"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert state["weights"]["bias"].tolist() == [6, 7, 8]
    assert list(state["state"]) == [0]
    assert state["state"][0]["step"] == 1
    assert state["state"][0]["exp_avg"].tolist() == [[0.5, 0.5]] * 3
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)


@on_ranks(2)
def test_saving_does_not_step_a_fresh_optimizer_and_loading_clears_a_used_one(tmp_path):
    fresh, used = build(), build(seed=1, steps=1)
    shardpass.save(tmp_path, *fresh)
    assert not fresh[1].state
    shardpass.load(tmp_path, *used)
    assert_same(snapshot(*used), snapshot(*fresh))


@on_ranks(2)
def test_state_is_restored_although_gradients_exist(tmp_path):
    saved, (model, optimizer) = build(steps=2), build(seed=1)
    shardpass.save(tmp_path, *saved)
    model.scale.grad = torch.ones_like(model.scale)
    shardpass.load(tmp_path, model, optimizer)
    assert model.unused.weight not in optimizer.state
    assert_same(snapshot(model, optimizer), snapshot(*saved))


class Factored(torch.optim.Optimizer):
    """Its state is of other shapes than the parameters, and in part a sum pending over ranks."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None and param.ndim == 2 and len(param) > 1:
                state = self.state[param]
                for name, dim in (("columns", 0), ("rows", 1)):
                    if name in state:
                        param.sub_(state[name])
                    state[name] = param.grad.sum(dim, keepdim=True)


@on_ranks(2)
def test_other_optimizers_resume(tmp_path):
    for make in (
        partial(torch.optim.SGD, lr=np.float64(0.1), momentum=0.9),
        partial(torch.optim.AdamW, lr=torch.tensor(0.1), fused=True),
        partial(torch.optim.NAdam, foreach=True),
        Factored,
    ):

        def optimizer(model, make=make):
            return make(model.parameters())

        saved, resumed = build(steps=2, optimizer=optimizer), build(1, optimizer=optimizer)
        shardpass.save(tmp_path, *saved)
        shardpass.load(tmp_path, *resumed)
        step(*saved)
        step(*resumed)
        assert_same(snapshot(*resumed), snapshot(*saved))


@on_ranks(2)
def test_several_models_and_optimizers(tmp_path):
    (a, for_a), (b, for_b) = build(0, steps=1), build(1, steps=2)
    shardpass.save(tmp_path, nn.ModuleDict({"a": a, "b": checkpoint_wrapper(b)}), [for_a, for_b])
    (c, for_c), (d, for_d) = build(2), build(3)
    shardpass.load(tmp_path, nn.ModuleDict({"a": c, "b": d}), [for_c, for_d])
    assert_same(snapshot(c, for_c), snapshot(a, for_a))
    assert_same(snapshot(d, for_d), snapshot(b, for_b))


class Noted(Awkward):
    note = None

    def get_extra_state(self):
        return {"note": self.note, "by_number": {1: torch.ones(2)}}

    def set_extra_state(self, state):
        self.note = state["note"], list(state["by_number"])


def save_what_differs(path):
    model, _ = build(make=Noted)
    model.count.fill_(10 + rank())
    model.note = "kept"
    extra = {"rank": rank(), "numpy": np.arange(3), "milestones": Counter([4]), 5: torch.ones(1)}
    shardpass.save(path, model, extra=extra)
    resumed, _ = build(seed=1, make=Noted)
    extra = shardpass.load(path, resumed)
    assert (resumed.count, resumed.note) == (10 + rank(), ("kept", [1]))
    assert (extra["rank"], extra["milestones"], extra[5]) == (rank(), Counter([4]), 1)
    assert extra["numpy"].tolist() == [0, 1, 2]


def load_first_ranks_values(path):
    model, _ = build(seed=1, make=Noted)
    with pytest.warns(match="differed in 'model.count', 'extra'"):
        assert shardpass.load(path, model)["rank"] == 0
    assert model.count == 10


def test_each_rank_gets_its_own_buffers_and_extra_back(tmp_path):
    pool(2).run(save_what_differs, path=tmp_path)
    pool(1).run(load_first_ranks_values, path=tmp_path)


@on_ranks(2)
def test_async_save_keeps_the_values_of_the_moment_while_training_goes_on(tmp_path):
    model, optimizer = build(steps=1)
    expected, extra = snapshot(model, optimizer), {"step": 1}
    may_write, durable = threading.Event(), folder.durable
    with mock.patch.object(folder, "durable", lambda file: may_write.wait() and durable(file)):
        future = shardpass.async_save(tmp_path, model, optimizer, extra=extra)
        extra["step"] = 2
        with shardpass.gathered(model):
            dist.barrier()
        step(model, optimizer)
        assert not future.done()
        may_write.set()
        assert shardpass.load(tmp_path, model, optimizer) == {"step": 1}
    assert future.done() and future.result() is None
    assert_same(snapshot(model, optimizer), expected)


@on_ranks(1, 3)
def test_full_state_dict():
    (model, optimizer), (reference, _) = build(), build(shard=unsharded)
    state = shardpass.full_state_dict(model)
    step(model, optimizer)
    if rank():
        assert state == {}
    else:
        assert list(state) == list(reference.state_dict())
        assert {type(value) for value in state.values()} == {torch.Tensor}
        assert state["first.weight"] is state["second.weight"]
        assert_same(state, reference.state_dict())


def three_layers():
    return nn.Sequential(Block(), nn.Linear(WIDTH, 1))


def with_fsdp2(model):
    return fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))


def pytorch_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def pytorch_load(path, model, optimizer):
    state = pytorch_state(model, optimizer)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@on_ranks(2)
def test_checkpoints_pass_both_ways_with_fsdp2_and_pytorchs_functions(tmp_path):
    ours = partial(build, make=three_layers)
    theirs = partial(ours, shard=with_fsdp2)

    def pytorch_save(path, *both):
        dcp.save(pytorch_state(*both), checkpoint_id=path)

    def nested_save(path, *both):
        weights, state = get_state_dict(*both)
        dcp.save({"app": {"net": weights, "optim": state}, "step": 4}, checkpoint_id=path)

    for writer, save, reader, load in (
        (ours, shardpass.save, theirs, pytorch_load),
        (ours, pytorch_save, theirs, pytorch_load),
        (theirs, pytorch_save, ours, pytorch_load),
        (theirs, nested_save, ours, shardpass.load),
    ):
        with first_rank() as is_first:
            if is_first:
                shutil.rmtree(tmp_path)
        saved, resumed = writer(steps=2), reader(seed=1)
        save(tmp_path, *saved)
        load(tmp_path, *resumed)
        step(*saved)
        step(*resumed)
        assert_same(snapshot(*resumed), snapshot(*saved))
    shardpass.save(tmp_path, *resumed)
    assert not list(tmp_path.glob("__*"))
