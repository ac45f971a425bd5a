"""Several groups of ranks, or several models, that save to one folder."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from meshes import dp_tp_mesh
from ranks import on_ranks, pool
from reference import rank
from safetensors.torch import load_file
from saved import assert_same, build, raises, snapshot, unsharded
from torch import nn

import shardpass
from shardpass.cli import main

layer = partial(nn.Linear, 2, 3)


def stage(seed):
    """Ranks 0 and 1 are one stage, and ranks 2 and 3 another."""
    return build(seed + rank() // 2, steps=1, make=layer, mesh=dp_tp_mesh()["tp"])


def save_stages(path):
    for name, early in (("in turn", 1), ("at once", None)):
        for seed in (10, 0):
            saved, resumed = stage(seed), stage(20)
            for is_turn in (rank() // 2 == early, rank() // 2 != early):
                if is_turn:
                    shardpass.save(path / name, *saved, extra=rank() // 2)
                dist.barrier()
            assert shardpass.load(path / name, *resumed) == rank() // 2
            assert_same(snapshot(*resumed), snapshot(*saved))
    shardpass.save(path / f"stage {rank() // 2}", *saved)
    dist.barrier()
    others = path / f"stage {1 - rank() // 2}"
    with raises(r"saved by another group.*pass .*\.metadata"):
        shardpass.load(others, *resumed)
    assert_same(snapshot(*resumed), snapshot(*saved))
    shardpass.load(others / ".metadata", *resumed)


def resume_as_one_group(path):
    model, _ = build(make=layer)
    for call in (shardpass.load, shardpass.save):
        with raises(r"several groups.*'\.metadata', 'shardpass-group-0\.\w+-of-4'"):
            call(path / "in turn", model)
    assert shardpass.load(next((path / "in turn").glob("shardpass-group-*")), model) == 0
    assert shardpass.load(path / "in turn" / ".metadata", model) == 1
    shardpass.load(path / "stage 1", model)
    shardpass.save(path / "stage 1", model)
    assert len(list((path / "stage 1").iterdir())) == 4


@pytest.mark.slow
def test_each_pipeline_stage_gets_its_own_back(tmp_path, capsys):
    pool(4).run(save_stages, path=tmp_path)
    pool(2).run(resume_as_one_group, path=tmp_path)
    assert main(["export", str(tmp_path / "in turn"), str(tmp_path)]) == 1
    assert "several groups" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "stage 0"), str(tmp_path)]) == 0
    expected = build(steps=1, make=layer, shard=unsharded)[0].state_dict()
    assert_same(load_file(tmp_path / "model.safetensors"), expected, exactly=False)


def with_experts(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"dense": layer(), "experts": layer()})
    shardpass.shard_compile(model.experts, mesh=dp_tp_mesh()["dp"])
    return shardpass.shard_compile(model, ignore=[model.experts])


@on_ranks(4)
def test_experts_that_differ_by_group_are_refused_and_can_be_saved_apart(tmp_path):
    alike, model = with_experts(5), with_experts(rank() % 2)
    shardpass.save(tmp_path / "alike", alike)
    for call in (partial(shardpass.save, tmp_path / "run"), shardpass.full_state_dict):
        with raises(r"experts\.weight' differs between groups.*model\.experts"):
            call(model)
    assert not (tmp_path / "run").exists()
    for call, each in ((shardpass.save, model), (shardpass.load, alike)):
        call(tmp_path / "experts", each.experts)
        call(tmp_path / "rest", nn.ModuleDict({"dense": each.dense}))
    assert_same(snapshot(alike), snapshot(model))


@on_ranks(2)
def test_a_model_in_use_keeps_its_checkpoint_from_another(tmp_path):
    (first, _), (second, _) = build(make=layer), build(make=partial(nn.Linear, 3, 3))
    shardpass.async_save(tmp_path, first)
    for _ in range(2):
        with raises("another model's checkpoint, whose 'weight' would be lost"):
            shardpass.save(tmp_path, second)
    heir, _ = build(make=partial(nn.Linear, 2, 3, bias=False))
    shardpass.load(tmp_path, heir, strict=False)
    shardpass.save(tmp_path, heir)
    del heir, _
    shardpass.save(tmp_path, second)


@on_ranks(4)
def test_groups_with_the_same_first_rank_are_told_apart(tmp_path):
    row, _ = stage(10)
    column, _ = build(20 + rank() % 2, make=layer, mesh=dp_tp_mesh()["dp"])
    expected = snapshot(row)
    for each in (row, column):
        shardpass.save(tmp_path, each)
        dist.barrier()
    shardpass.load(tmp_path, row)
    assert_same(snapshot(row), expected)


@on_ranks(2)
def test_a_part_does_not_replace_the_whole_but_a_copy_may(tmp_path):
    both = nn.ModuleDict({"a": build(make=layer)[0], "b": build(make=layer)[0]})
    shardpass.save(tmp_path / "run", both)
    with raises(r"'b\.weight', 'b\.bias' would be lost"):
        shardpass.save(tmp_path / "run" / ".." / "run", both.a)
    shardpass.save(tmp_path / "run", copy.deepcopy(both))


def with_own_head():
    torch.manual_seed(rank())
    model = nn.Sequential(layer(), layer())
    return shardpass.shard_compile(model, ignore=[model[1]])


def save_own_heads(path):
    shardpass.save(path, with_own_head())


def load_own_heads(path):
    with raises(r"each with its own 'model\.1\.weight'"):
        shardpass.load(path, model := with_own_head())
    shardpass.load(path, model, strict=False)
    heads = [None] * 3
    dist.all_gather_object(heads, model[1].weight.tolist())
    assert heads[0] == heads[1] == heads[2]


def test_parameters_that_differed_by_rank_are_not_merged_unasked(tmp_path):
    pool(2).run(save_own_heads, path=tmp_path)
    pool(3).run(load_own_heads, path=tmp_path)
