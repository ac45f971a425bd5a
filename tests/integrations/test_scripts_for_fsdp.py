"""Scripts for `fully_shard`, and configurations for FSDP and DeepSpeed."""

import copy
import io
import json
import os
from contextlib import nullcontext, redirect_stderr
from unittest import mock

import pytest
import torch
import transformers as hf
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from frameworks import as_under_run, eagerly, on_two_ranks
from reference import WIDTH, Stack, assert_close, assert_trains_alike, data, rank, square_loss
from saved import raises
from test_trainer import make, numbers, tiny
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard

import shardpass


def units_of(model):
    return {unit.name: unit.options for unit in model._shardpass.plan.units}


def bottom_up(shard, model, **arguments):
    for block in model.blocks:
        shard(block, **arguments)
    return shard(model, **arguments)


@on_two_ranks
def test_the_calls_make_one_model_with_fsdp2s_units_and_methods():
    model = Stack()
    model.blocks[2].down.bias = model.blocks[0].down.bias
    reference, blocks = copy.deepcopy(model), model.blocks
    shardpass.fully_shard(blocks[0], reshard_after_forward=False)
    shardpass.fully_shard(blocks[1], shard_placement_fn=lambda param: Shard(param.ndim - 1))
    shardpass.fully_shard([blocks[2], model.head], reshard_after_forward=2)
    blocks[1].set_modules_to_backward_prefetch([blocks[0], model])
    shard = blocks[0].up.weight
    with raises("must be"):
        shardpass.fully_shard(model, prefetch=-1)
    with raises("lazy module"):
        shardpass.fully_shard(nn.Sequential(model, nn.LazyLinear(2)))
    assert_close(blocks[1](data(2, WIDTH)), reference.blocks[1](data(2, WIDTH)))
    assert shardpass.fully_shard(model, recompute=True) is model
    with raises("inner modules first"):
        shardpass.fully_shard(blocks[0].up)

    assert all(isinstance(each, fsdp.FSDPModule) for each in (model, *blocks))
    assert blocks[0].up.weight is shard and blocks[1].up.weight.placements == (Shard(1),)
    units = units_of(model)
    assert [units[f"blocks.{n}"].reshard_after_forward for n in range(3)] == [False, None, True]
    assert units["blocks.1"].prefetch == 2 and units["blocks.1"].recompute
    fsdp.register_fsdp_forward_method(blocks[0], "extra_repr")
    fsdp.share_comm_ctx([model, blocks[0]])
    model.set_is_last_backward(True)
    assert_trains_alike(model, reference, square_loss)
    report = shardpass.explain(model)
    assert report.is_fully_captured and "reduce_scatter blocks.2..head" in str(report)
    with eagerly():
        assert_close(square_loss(copy.deepcopy(model), 0), square_loss(reference, 0))


@on_two_ranks
@eagerly()
def test_precision_and_the_divide_factor_give_fsdp2s_gradients():
    mesh, found = init_device_mesh("cpu", (2,)), []
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for is_ours in (True, False):
        torch.manual_seed(0)
        model = Stack(depth=2)
        with as_under_run() if is_ours else nullcontext():
            fsdp.fully_shard(model.blocks[0], mesh=mesh, mp_policy=precision)
            model.blocks[0].set_gradient_divide_factor(1.0)
            model.blocks[0].set_force_sum_reduction_for_comms(True)
            fsdp.fully_shard(model.blocks[1], mesh=mesh, mp_policy=precision)
            fsdp.fully_shard(model, mesh=mesh, mp_policy=precision)
        assert hasattr(model, "_shardpass") == is_ours
        square_loss(model, 0).backward()
        found.append([param.grad.full_tensor() for param in model.parameters()])
    torch.testing.assert_close(*found)


@on_two_ranks
@eagerly()
def test_the_divide_factor_reaches_all_that_one_call_has_sharded():
    precision, found = fsdp.MixedPrecisionPolicy(torch.bfloat16), []
    for factor in (2.0, 1.0):
        torch.manual_seed(0)
        first = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
        model = nn.Sequential(first, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2))
        shardpass.fully_shard([first, model[1]], mp_policy=precision)
        shardpass.fully_shard(model, mp_policy=precision)
        first.set_gradient_divide_factor(factor)
        square_loss(model, 0).backward()
        found.append({name: param.grad.full_tensor() for name, param in model.named_parameters()})
    expected = {name: grad * (1 if name[0] == "2" else 2) for name, grad in found[0].items()}
    torch.testing.assert_close(found[1], expected)


@pytest.mark.parametrize("how", ["to_empty", "set_model_state_dict", "assign"])
@on_two_ranks
@eagerly()
def test_a_model_on_the_meta_device_gets_its_values(how):
    reference = Stack(depth=2)
    with torch.device("meta"):
        model = bottom_up(shardpass.fully_shard, Stack(depth=2))
    whole = dcp.StateDictOptions(full_state_dict=True)
    if how == "to_empty":
        model.to_empty(device="cpu")
        for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
            layer.reset_parameters()
        reference.load_state_dict(dcp.get_model_state_dict(model, options=whole))
        assert 0 < reference.head.weight.abs().min() < reference.head.weight.abs().max() < 1
    elif how == "assign":
        model.load_state_dict(reference.state_dict(), assign=True)
        model.unshard()
        model.reshard()
    else:
        first = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        dcp.set_model_state_dict(model, {} if rank() else reference.state_dict(), options=first)
    assert_trains_alike(model, reference, square_loss, steps=2)


@on_two_ranks
@eagerly()
def test_a_pipeline_takes_it_for_fsdp2s():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
    model = Stack(depth=1)
    reference = copy.deepcopy(model)
    bottom_up(shardpass.fully_shard, model, mesh=mesh["dp"])
    stage = PipelineStage(model, 0, 1, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)

    def run(each, step):
        if each is reference:
            square_loss(each, step).backward()
        else:
            schedule.step(data(4, WIDTH, step=step), target=torch.zeros(4, 2))
        return torch.zeros(())

    assert_trains_alike(model, reference, run, steps=2)


def said_by(action):
    with redirect_stderr(text := io.StringIO()):
        result = action()
    lines = [line for line in text.getvalue().splitlines() if line.startswith("shardpass: took")]
    assert len(lines) == (rank() == 0)
    return result, "".join(lines)


ZERO = {
    "zero_optimization": {"stage": 2, "overlap_comm": True},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
}


@pytest.mark.parametrize("library", ["FSDP", "DeepSpeed"])
@on_two_ranks
@eagerly()
def test_a_trainers_configuration_becomes_options(library, tmp_path):
    config = {"transformer_layer_cls_to_wrap": "LlamaMLP", "reshard_after_forward": False}
    given = {"fsdp": True, "fsdp_config": config} if library == "FSDP" else {"deepspeed": ZERO}
    with as_under_run(prefetch=2):
        ours, line = said_by(lambda: make(hf.Trainer, tmp_path, logging_steps=1, **given))
    theirs = make(hf.Trainer, tmp_path, logging_steps=1)
    for trainer in (ours, theirs):
        trainer.train()
    assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-5)
    options = units_of(ours.model)["model.layers.0" + ".mlp" * (library == "FSDP")]
    assert (options.reshard_after_forward, options.prefetch) == (False, 2)
    unused = "state_dict_type" if library == "FSDP" else "overlap_comm"
    assert rank() or ("reshard_after_forward=False" in line and unused in line)


@on_two_ranks
@eagerly()
def test_the_launchers_variables_and_a_plugin_become_options():
    variables = {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_SHARDING_STRATEGY": "NO_SHARD",
        "FSDP_ACTIVATION_CHECKPOINTING": "true",
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    }
    with mock.patch.dict(os.environ, variables), as_under_run():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model, _ = said_by(lambda: accelerator.prepare(tiny().bfloat16()))
    options = units_of(model)["model.layers.0"]
    assert options.recompute and options.mixed_precision.param_dtype == torch.bfloat16
    assert model.lm_head.weight.device_mesh.shape == (2, 1)
    assert_close(model.lm_head.weight, tiny().lm_head.weight.bfloat16().float())
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, cpu_offload=True, ignored_modules="head"
    )
    with as_under_run():
        model = Accelerator(cpu=True, fsdp_plugin=plugin).prepare(Stack())
    assert units_of(model)["blocks.0"].offload and not isinstance(model.head.weight, DTensor)


@on_two_ranks
@eagerly()
def test_what_deepspeed_would_do_to_the_loop_is_done_or_refused(tmp_path):
    def prepare(fused=None, **config):
        file = tmp_path / f"{rank()}.json"
        file.write_text(json.dumps({"zero_optimization": {"stage": 3}, **config}))
        variables = {
            "ACCELERATE_USE_DEEPSPEED": "true",
            "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file),
        }
        with mock.patch.dict(os.environ, variables), as_under_run():
            model = Stack(depth=1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
            return Accelerator(cpu=True).prepare(model, optimizer)

    model, optimizer = prepare(gradient_clipping=0.001)
    square_loss(model, 0).backward()
    optimizer.step()
    assert shardpass.clip_grad_norm_(model.parameters(), 1) == pytest.approx(0.001, rel=1e-3)
    model, optimizer = prepare(fused=True, gradient_clipping=0.1)
    scaler, before = torch.amp.GradScaler("cpu"), [p.full_tensor() for p in model.parameters()]
    scaler.scale(100 * square_loss(model, 0)).backward()
    scaler.step(optimizer.optimizer)
    moves = [p.full_tensor() - old for p, old in zip(model.parameters(), before, strict=True)]
    assert nn.utils.get_total_norm(moves).item() == pytest.approx(0.01, rel=1e-3)
    for config, message in (
        ({"scheduler": {"type": "WarmupLR"}}, "would build the scheduler"),
        ({"gradient_accumulation_steps": 4}, "accumulates 4 steps"),
        ({"fp16": {"enabled": True}}, "scale the loss"),
    ):
        with raises(message):
            prepare(**config)
