"""Sharded stages under the schedules of `torch.distributed.pipelining`."""

import copy
import os
from collections import OrderedDict
from itertools import chain
from unittest import mock

import pytest
import torch
from meshes import dp_tp_mesh
from ranks import DEVICE, on_ranks, pool, slow
from reference import WIDTH, Block, assert_close, bytes_moved, rank
from safetensors.torch import load_file
from saved import adam, assert_same, raises, step, whole
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

import shardpass
from shardpass.checkpoint import saving
from shardpass.cli import main


def blocks(seed=0, count=8):
    torch.manual_seed(seed)
    return nn.Sequential(OrderedDict((f"block{n}", Block()) for n in range(count)))


@pytest.mark.parametrize(
    ("schedule", "each", "how"),
    [
        ("Schedule1F1B", 1, "default"),
        ("ScheduleGPipe", 1, "budget"),
        ("ScheduleInterleavedZeroBubble", 2, "keep"),
        slow("ScheduleInterleaved1F1B", 2, "default"),
        slow("ScheduleInterleavedZeroBubble", 2, "replicas"),
        slow("ScheduleInterleavedZeroBubble", 2, "budget"),
    ],
)
@on_ranks(4)
def test_a_step_reduces_once_and_clips_over_all_stages(schedule, each, how):
    mesh = dp_tp_mesh()  # its second dimension serves as the pipeline's
    index, group, dp = mesh["tp"].get_local_rank(), mesh["tp"].get_group(), mesh["dp"]
    x = (batches := torch.randn(2, 8, WIDTH))[dp.get_local_rank()]
    if how == "replicas":
        dp = init_device_mesh(DEVICE, (2, 1, 2), mesh_dim_names=("r", "s", "pp"))["r", "s"]
    options = {"budget": {"memory_budget": "1GiB"}, "keep": {"reshard_after_forward": False}}
    reference, places = blocks(count=4 * each), range(index, 2 * each, 2)
    models = [copy.deepcopy(reference[2 * place : 2 * place + 2]) for place in places]
    stages = [
        pipelining.PipelineStage(
            shardpass.shard_compile(model, mesh=dp, **options.get(how, {})),
            *(place, 2 * each, torch.device(DEVICE)),
            group=group,
        )
        for place, model in zip(places, models, strict=True)
    ]
    runner = getattr(pipelining, schedule)(
        stages if each > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss
    )
    params = dict(chain.from_iterable(model.named_parameters() for model in models))

    def run():
        nn.ModuleList(models).zero_grad()
        runner.step(target=x) if index else runner.step(x)

    run()
    gathered, reduced = bytes_moved(models[0], run)
    once = sum(-(-len(p) // 2) * p.shape[1:].numel() * 4 for p in params.values())
    if how != "replicas":
        assert reduced == once and gathered <= once * (5 if how == "default" else 1)
    nn.functional.mse_loss(reference(batches), batches).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert_close(shardpass.clip_grad_norm_(params.values(), 0.1), norm)
    for name, param in params.items():
        assert_close(param.grad, reference.get_parameter(name).grad, name)


def stages_of(seed, *splits, mesh=None):
    model = blocks(seed, 4)
    stages = [shardpass.shard_compile(model[split], mesh=mesh) for split in splits]
    return stages, [adam(stage) for stage in stages]


def assert_holds_the_saved_step(stages, optimizers):
    expected = blocks(0, 4)
    step(expected, optimizer := adam(expected))
    for stage, ours in zip(stages, optimizers, strict=True):
        for name, param in stage.named_parameters():
            assert_close(param, theirs := expected.get_parameter(name), name)
            assert_close(whole(ours.state[param]["exp_avg"]), optimizer.state[theirs]["exp_avg"])
    return expected


def save_and_split_anew(path):
    mesh, index = dp_tp_mesh()["tp"], rank() // 2
    saved = stages_of(0, slice(index, index + 1), slice(index + 2, index + 3), mesh=mesh)
    for stage, optimizer in zip(*saved, strict=True):
        step(stage, optimizer)
    for name in ("whole", "torn", "restarted"):
        shardpass.save(path / name, *saved, extra=7)
    shard = next(saved[0][0].parameters()).detach()
    shardpass.save(path / "averaged", *saved, extra=[shard])
    if index:
        shardpass.save(path / "torn", *saved, extra=8)
        # The first save of a restarted job, in which the other stage crashes.
        with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="9"):
            saving._saves.clear()
            shardpass.save(path / "restarted", *saved, extra=8)
    torch.distributed.barrier()
    resumed = stages_of(1, [slice(1), slice(1, 4)][index], mesh=mesh)
    assert shardpass.load(path / "whole", *resumed) == 7
    assert_holds_the_saved_step(*resumed)
    assert_close(shardpass.load(path / "averaged", *resumed)[0], whole(shard))
    for name in ("torn", "restarted"):
        with raises("from different saves"):
            shardpass.load(path / name, *resumed)
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="10"):
        shardpass.load(path / "whole", *saved)
        with raises("from different saves"):  # also under the split that saved them
            shardpass.load(path / "torn", *saved)
    with raises("Several of the stages have 'block"):
        shardpass.save(path / "twice", saved[0][:1] * 2)


def resume_unsplit(path):
    (model,), (optimizer,) = stages_of(1, slice(4))
    shardpass.load(path / "whole", model, optimizer)
    expected = assert_holds_the_saved_step([model], [optimizer])
    shardpass.save(path / "unsplit", model, optimizer)
    if not rank():
        assert main(["export", str(path / "whole"), str(path)]) == 0
        assert_same(load_file(path / "model.safetensors"), expected.state_dict(), exactly=False)


def resume_split(path):
    resumed = stages_of(1, [slice(3), slice(3, 4)][rank() // 2], mesh=dp_tp_mesh()["tp"])
    shardpass.load(path / "unsplit", *resumed, strict=False)
    assert_holds_the_saved_step(*resumed)


@pytest.mark.slow
def test_stages_save_to_one_folder_and_load_under_any_split(tmp_path):
    for size, run in ((4, save_and_split_anew), (2, resume_unsplit), (4, resume_split)):
        pool(size).run(run, path=tmp_path)
