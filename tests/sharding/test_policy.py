"""Policies and the planner, which need no process group, and bad input, which needs one."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from architectures import resnet
from ranks import DEVICE, on_ranks
from reference import Block, Stack, rank
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import ShardingStrategy, fully_shard, wrap

import shardpass
from shardpass import ShardpassError
from shardpass.options import parse_bytes
from shardpass.passes.ir.plan import UnitOptions
from shardpass.sharding.structure import plan_with_casts


def units(policy, model=None, **options):
    return plan_with_casts(model or Stack(), policy, UnitOptions(**options), (), 2)[0].by_name


@pytest.mark.parametrize(
    "policy",
    [
        None,
        Block,
        "blocks.*",
        ["blocks.0", "blocks.[12]"],
        {Block, "blocks.1"},
        lambda module: isinstance(module, Block) or {},
        lambda name, module, unused=1: name.count(".") == 1 or None,
        lambda module, recurse, nonwrapped_numel: recurse or isinstance(module, Block),
        shardpass.by_size(100),
        wrap.ModuleWrapPolicy({Block}),
        wrap.CustomPolicy(lambda module: isinstance(module, Block)),
        partial(wrap.size_based_auto_wrap_policy, min_num_params=100),
        partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
        partial(wrap.lambda_auto_wrap_policy, lambda_fn=lambda module: isinstance(module, Block)),
    ],
)
def test_every_form_of_policy(policy):
    found = units(policy)
    assert list(found) == ["", "blocks.0", "blocks.1", "blocks.2"]
    assert found[""].params == ("head.weight", "head.bias")


def test_options_for_one_unit():
    answers = {
        "blocks.0": {"prefetch": 3},
        "blocks.1": {
            "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP,
            "backward_prefetch": None,
        },
        "blocks.2": True,
    }
    found = units(lambda name, _: answers.get(name), reshard_after_forward=True, prefetch=2)
    chosen = [(u.options.reshard_after_forward, u.options.prefetch) for u in found.values()]
    assert chosen == [(True, 2), (True, 3), (False, 0), (True, 2)]


def test_a_tied_weight_goes_to_the_innermost_unit_around_all_its_holders():
    model = nn.Sequential(Stack(), nn.Linear(2, 2))
    model[0].blocks[1].up.weight = model[0].blocks[0].up.weight
    owners = [
        unit.name
        for unit in units([Stack, Block], model).values()
        for name in unit.params
        if name.endswith("up.weight")
    ]
    assert owners == ["0", "0.blocks.2"]


def test_with_no_policy_large_layers_and_declared_blocks_are_units():
    model = Stack()
    model.head = nn.Linear(7, 100)
    assert list(units(None, model)) == ["blocks.0", "blocks.1", "blocks.2", "head"]
    assert "resnet.encoder.stages.1.layers.0.layer.1" in units(None, resnet())


@pytest.mark.parametrize(
    ("text", "expected"),
    [("12GiB", 12 * 2**30), ("500 mb", 5 * 10**8), (" 1.5KiB", 1536), ("64", 64), (1e9, 10**9)]
    + [(bad, None) for bad in ("", "GiB", "-1", "0", "3 apples", "1iB", True, float("inf"), [1])],
)
def test_byte_counts(text, expected):
    assert parse_bytes(text) == expected


@on_ranks(2)
def test_bad_input_names_the_cause_and_leaves_the_model_as_it_was():
    def for_second_block(answer):
        return lambda name, module: name == "blocks.1" and answer

    cases = [
        ({"policy": for_second_block({"prefech": 1})}, "'blocks.1'.*unknown key 'prefech'"),
        ({"policy": for_second_block({"prefetch": -1})}, "'blocks.1' sets prefetch=-1"),
        ({"policy": for_second_block("yes")}, "'blocks.1' is a str"),
        (
            {"policy": for_second_block({"sharding_strategy": ShardingStrategy.NO_SHARD})},
            "NO_SHARD",
        ),
        ({"policy": lambda module: module.weight.numel() > 9}, "raised AttributeError for module"),
        ({"policy": ["blocks.*", "layers.*"]}, r"'layers\.\*' matches no module"),
        ({"policy": lambda: True}, "takes 0 required arguments"),
        ({"policy": 5}, "policy is a int"),
        ({"policy": int}, "no module class"),
        ({"mesh": [0, 1]}, "Pass a DeviceMesh"),
        ({"mesh": init_device_mesh(DEVICE, (1, 1, 2))}, "3 dimensions"),
        ({"ignore": ["head"]}, "no part of the model"),
        ({"ignore": [nn.Linear(1, 1)]}, "no part of the model"),
        ({"reshard_after_forward": 2}, "True, False or None"),
        ({"memory_budget": "plenty"}, "memory_budget"),
        ({"backend": "tvm"}, '"eager" or "inductor"'),
        ({"timeout": 0}, "positive number of seconds"),
    ]
    model = Stack()
    params, attributes = list(model.parameters()), dict(vars(model))
    for options, message in cases:
        with pytest.raises(ShardpassError, match=message):
            shardpass.shard_compile(model, **options)
        assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
        assert vars(model) == attributes

    shardpass.shard_compile(model)
    for again in (model, model.blocks[0], nn.Sequential(model)):
        with pytest.raises(ShardpassError, match="already been through shard_compile"):
            shardpass.shard_compile(again)
    with pytest.raises(ShardpassError, match="no shape yet"):
        shardpass.shard_compile(nn.LazyLinear(3))


@on_ranks(2)
def test_a_leftover_fully_shard_is_refused_unless_ignored():
    model = Stack()
    fully_shard(model.blocks[1], mesh=init_device_mesh(DEVICE, (2,)))
    with pytest.raises(ShardpassError, match=r"'blocks\.1' has been through fully_shard"):
        shardpass.shard_compile(model)
    shardpass.shard_compile(model, ignore=[model.blocks[1]])


@on_ranks(2)
def test_a_mesh_of_some_ranks():
    mesh = DeviceMesh(DEVICE, [1])
    if rank() == 1:
        model = shardpass.shard_compile(nn.Linear(2, 3), mesh=mesh)
        model(torch.ones(2)).sum().backward()
        assert model.bias.grad.to_local().tolist() == [1, 1, 1]
    else:
        with pytest.raises(ShardpassError, match="Rank 0 is not in the mesh"):
            shardpass.shard_compile(nn.Linear(2, 3), mesh=mesh)
    dist.barrier()
