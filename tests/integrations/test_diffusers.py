"""diffusers' ways to save and to average a model."""

import copy

import pytest
import torch
import torch.distributed as dist
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from frameworks import eagerly, on_two_ranks, run_example
from ranks import on_ranks, pool
from reference import assert_close, assert_same_weights, pair, rank, seeded
from torch.distributed.tensor import DTensor

import shardpass


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks)


def average_of(model, foreach=True):
    return EMAModel(
        model.parameters(), 0.5, foreach=foreach, model_cls=UNet2DModel, model_config=model.config
    )


def drift(model, average, steps=range(4)):
    for step in steps:
        with torch.no_grad():
            for param in model.parameters():
                param += torch.randn(param.shape, generator=seeded(step))
        average.step(model.parameters())


@pytest.mark.slow
@on_two_ranks
@eagerly()
def test_the_example_matches_ddp(tmp_path):
    runs = []
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir(exist_ok=True)
        runs.append(run_example("diffusion.py", tmp_path / name, switch=name == "ours"))
    (variables, ours), (_, theirs) = runs
    assert isinstance(variables["average"].shadow_params[0], DTensor)
    assert ours == pytest.approx(theirs, abs=1e-3) and (rank() or ours[-1] < ours[0] / 2)
    dist.barrier()
    assert_same_weights(variables["unet"], UNet2DModel.from_pretrained(tmp_path / "ours/unet"))


@on_ranks(3)
def test_a_model_and_a_pipeline_save_themselves(tmp_path):
    model, reference = pair(unet())
    model.save_pretrained(tmp_path / "model")
    assert_same_weights(UNet2DModel.from_pretrained(tmp_path / "model"), reference)
    DDPMPipeline(model, DDPMScheduler()).save_pretrained(tmp_path / "all", variant="tiny")
    dist.barrier()
    assert_same_weights(
        DDPMPipeline.from_pretrained(tmp_path / "all", variant="tiny").unet, reference
    )


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("is_early", [True, False])
@on_ranks(2)
def test_an_average_built_before_or_after_sharding(foreach, is_early, tmp_path):
    model = unet()
    reference, early = copy.deepcopy(model), average_of(model, foreach)
    shardpass.shard_compile(model)
    ours, theirs = early if is_early else average_of(model, foreach), average_of(reference, foreach)
    drift(model, ours)
    drift(reference, theirs)
    ours.save_pretrained(tmp_path / str(rank()))
    for each, average in ((model, ours), (reference, theirs)):
        average.store(each.parameters())
        average.copy_to(each.parameters())
    assert_same_weights(model, reference)
    assert_same_weights(UNet2DModel.from_pretrained(tmp_path / str(rank())), reference)
    for each, average in ((model, ours), (reference, theirs)):
        average.restore(each.parameters())
    assert_same_weights(model, reference)


def save_with_an_average(folder):
    model = shardpass.shard_compile(unet())
    drift(model, average := average_of(model), range(3))
    shardpass.save(folder, model, extra={"average": average.state_dict(), "note": "kept"})


def resume_with_an_average(folder):
    model, reference = pair(unet())
    ours, theirs = average_of(model), average_of(reference)
    extra = shardpass.load(folder, model)
    ours.load_state_dict(extra["average"])
    drift(model, ours, range(3, 5))
    drift(reference, theirs, range(5))
    assert extra["note"] == "kept"
    for shard, expected in zip(ours.shadow_params, theirs.shadow_params, strict=True):
        assert isinstance(shard, DTensor)
        assert_close(shard, expected)


@pytest.mark.slow
def test_an_average_in_extra_resumes_on_other_ranks(tmp_path):
    pool(2).run(save_with_an_average, folder=tmp_path)
    pool(3).run(resume_with_an_average, folder=tmp_path)
