"""Unchanged Accelerate and Trainer scripts under `enable`, against the same scripts under DDP."""

import copy
import inspect
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from frameworks import eagerly, on_two_ranks, switched_on
from ranks import slow
from reference import WIDTH, Stack, assert_same_weights, data, rank, whole
from safetensors.torch import load_model
from test_trainer import make, numbers, tiny
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import shardpass
from shardpass import ShardpassError
from shardpass.integrations.transformers import ShardpassTrainer


def tied():
    torch.manual_seed(0)
    model = Stack(depth=2)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


class Script:
    def __init__(self, is_sharded, **settings):
        with switched_on() if is_sharded else nullcontext():
            self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **settings)
        model = tied()
        self.to_clip = list(model.parameters())
        optimizer = torch.optim.Adagrad(self.to_clip, lr=0.1, initial_accumulator_value=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            model, optimizer, scheduler
        )
        assert isinstance(self.model, DistributedDataParallel) != is_sharded

    def train(self, steps):
        for step in steps:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(data(4, WIDTH, step=step)).square().mean())
                if self.accelerator.sync_gradients:
                    torch.nn.utils.clip_grad_norm_(self.to_clip, 0.1)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self.accelerator.unwrap_model(self.model)


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-6), slow("bf16", 1e-3)])
@on_two_ranks
def test_a_loop_matches_ddp(precision, tolerance):
    scripts = [Script(each, mixed_precision=precision) for each in (True, False)]
    for steps in (range(4), range(4, 6)):
        ours, theirs = (script.train(steps) for script in scripts)
        for script in scripts:
            script.accelerator.unwrap_model(script.model, keep_fp32_wrapper=False)
    for shard, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(whole(shard), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("saved_by", "safe"), [("shardpass", True), ("shardpass", False), ("ddp", False)]
)
@on_two_ranks
@eagerly()
def test_save_state_resumes(saved_by, safe, tmp_path):
    naming = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    first = Script(saved_by == "shardpass", project_config=naming)
    first.train(range(4))
    first.accelerator.save_state(safe_serialization=safe)
    dist.barrier()
    second = Script(True, project_config=naming)
    second.accelerator.load_state()
    assert_same_weights(second.train(range(4, 8)), Script(False).train(range(8)))


@on_two_ranks
@eagerly()
def test_hooks_for_saving_and_loading_see_whole_models(tmp_path):
    def save(models, weights, folder):
        if rank() == 0:
            torch.save(models[0].state_dict(), tmp_path / "own.pt")
        weights.clear()

    def load(models, folder):
        models.pop().load_state_dict(torch.load(tmp_path / "own.pt"))

    first, second = Script(True), Script(True)
    first.accelerator.register_save_state_pre_hook(save)
    second.accelerator.register_load_state_pre_hook(load)
    first.train(range(2))
    first.accelerator.save_state(tmp_path)
    second.accelerator.load_state(tmp_path)
    assert_same_weights(second.train(range(2, 4)), Script(False).train(range(4)))


@on_two_ranks
@eagerly()
def test_the_other_ways_to_save_write_whole_weights(tmp_path):
    script = Script(True)
    model, accelerator = script.train(range(2)), script.accelerator
    accelerator.save_model(model, tmp_path)
    accelerator.save({"model": model.state_dict()}, tmp_path / "shards.pt")
    accelerator.save({"model": accelerator.get_state_dict(model)}, tmp_path / "whole.pt")
    accelerator.wait_for_everyone()
    load_model(opened := tied(), tmp_path / "model.safetensors")
    assert_same_weights(model, opened)
    for name in ("shards.pt", "whole.pt"):
        (opened := tied()).load_state_dict(torch.load(tmp_path / name)["model"])
        assert_same_weights(model, opened)


@on_two_ranks
@eagerly()
def test_the_main_process_saves_alone(tmp_path):
    first, second = Script(True), Script(True)
    model, accelerator = first.train(range(2)), first.accelerator
    if accelerator.is_main_process:
        accelerator.save_state(tmp_path)
        accelerator.save_model(model, tmp_path / "model")
        accelerator.save(model.state_dict(), tmp_path / "model.pt")
    accelerator.wait_for_everyone()
    load_model(opened := tied(), tmp_path / "model" / "model.safetensors")
    assert_same_weights(model, opened)
    (opened := tied()).load_state_dict(torch.load(tmp_path / "model.pt"))
    assert_same_weights(model, opened)
    second.accelerator.load_state(tmp_path)
    assert_same_weights(second.train(range(2, 4)), Script(False).train(range(4)))


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor", "adamw_bnb_8bit"])
@on_two_ranks
@eagerly()
def test_a_stock_trainer_trains_and_resumes_as_under_ddp(optim, tmp_path):
    settings = {"optim": optim, "logging_steps": 1, "save_strategy": "steps", "save_steps": 2}
    theirs = make(hf.Trainer, tmp_path / "ddp", **settings)
    theirs.train()
    with switched_on():
        ours, *resumed = (make(hf.Trainer, tmp_path / name, **settings) for name in "abc")
    assert isinstance(ours.model.lm_head.weight, DTensor)
    ours.train()
    for trainer, folder in zip(resumed, ("a", "ddp"), strict=True):
        trainer.train(str(tmp_path / folder / "Trainer" / "checkpoint-2"))
    for trainer in (ours, *resumed):
        assert numbers(trainer) == pytest.approx(numbers(theirs), abs=1e-4)


@on_two_ranks
def test_without_the_switch_a_stock_trainer_says_what_to_do(tmp_path):
    trainer = make(hf.Trainer, tmp_path, lambda: shardpass.shard_compile(tiny()))
    with pytest.raises(ShardpassError, match="-m shardpass run"):
        trainer.train()


@on_two_ranks
def test_nothing_stays_switched_on_and_bad_options_are_refused():
    signatures = [inspect.signature(kind) for kind in (Accelerator, hf.Trainer)]
    with switched_on():
        assert type(Accelerator(cpu=True)) is not Accelerator
    assert type(copy.copy(Accelerator(cpu=True))) is Accelerator
    assert [inspect.signature(kind) for kind in (Accelerator, hf.Trainer)] == signatures
    for options, message in (({"budget": 1}, "no option 'budget'"), ({"prefetch": -1}, "prefetch")):
        with pytest.raises(ShardpassError, match=message), switched_on(**options):
            pass
    assert type(Accelerator(cpu=True)) is Accelerator


@on_two_ranks
@eagerly()
def test_parameters_that_were_listed_before_prepare_stand_for_their_shards():
    results = []
    for switch in (switched_on(), nullcontext()):
        with switch:
            accelerator, model = Accelerator(cpu=True), tied()
        listed = list(model.parameters())
        average = [param.detach().clone() for param in listed]
        model = accelerator.prepare(model)
        optimizer = accelerator.prepare(torch.optim.SGD(listed, lr=0.1))
        for step in range(2):
            accelerator.backward(model(data(4, WIDTH, step=step)).square().mean())
            norm = accelerator.clip_grad_norm_(listed, 0.1)
            optimizer.step()
            for mean, param in zip(average, listed, strict=True):
                mean.lerp_(param.detach(), 0.5)
                param.grad = None
        results.append([float(norm), *average])
    torch.testing.assert_close(*results)


@on_two_ranks
@eagerly()
def test_a_prepared_model_has_ddps_module():
    with switched_on():
        accelerator, model = Accelerator(cpu=True), tiny()
    prepared = accelerator.prepare(model)
    assert prepared.module is model is accelerator.unwrap_model(prepared)
    assert not hasattr(model, "module") and isinstance(prepared, type(model))
    assert list(prepared.state_dict()) == list(model.state_dict())
    assert not prepared.eval().module.training
    twin, x = copy.deepcopy(prepared), torch.tensor([[3, 4]])
    assert twin.module is not model and torch.equal(twin(x).logits, prepared(x).logits)


@on_two_ranks
def test_only_the_switch_shards_models_that_are_prepared_after_a_trainer_is_built(tmp_path):
    class Direct(hf.Trainer):
        def __init__(self, *args, **kwargs):
            hf.Trainer.__init__(self, *args, **kwargs)

    with switched_on():
        switched = make(Direct, tmp_path)
    for trainer in (switched, make(ShardpassTrainer, tmp_path)):
        teacher = trainer.accelerator.prepare_model(tiny(), evaluation_mode=True)
        assert isinstance(trainer.model.lm_head.weight, DTensor)
        assert isinstance(teacher.lm_head.weight, DTensor) == (trainer is switched)
