"""ShardpassTrainer against transformers' own Trainer, which uses DDP."""

import os
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import VOCABULARY, llama, t5
from frameworks import RunsCode, alone, eagerly, launched, on_two_ranks, run_example
from ranks import pool, slow
from reference import assert_same_weights, rank, whole
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import shardpass
from shardpass import ShardpassError
from shardpass.integrations.transformers import ShardpassSeq2SeqTrainer, ShardpassTrainer

BOTH = ShardpassTrainer, hf.Trainer


def texts(count):
    ids = torch.randint(3, VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in ids]


def tiny():
    torch.manual_seed(0)
    return llama(num_hidden_layers=1, tie_word_embeddings=True)


def with_lora():
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"])
    return peft.get_peft_model(tiny(), config)


def with_prompts():
    config = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    return peft.get_peft_model(tiny(), config)


def make(kind, folder, build=tiny, given=None, arguments=hf.TrainingArguments, **changes):
    settings = {
        "use_cpu": True,
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # or a gradient that is all rounding would become a full step
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        **changes,
    }
    given = {"train_dataset": texts(16), "eval_dataset": texts(5), **(given or {})}
    return kind(build and build(), arguments(folder / kind.__name__, **settings), **given)


def numbers(trainer):
    keys = ("loss", "grad_norm", "eval_loss", "learning_rate")
    return [float(log[key]) for log in trainer.state.log_history for key in keys if key in log]


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.slow
@on_two_ranks
def test_evaluate_train_predict_and_save_match_ddp(tmp_path):
    settings = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "logging_steps": 1}
    ours, theirs = (make(kind, tmp_path, weight_decay=0.1, **settings) for kind in BOTH)
    assert isinstance(ours.model.lm_head.weight, DTensor)
    assert_close(ours.evaluate()["eval_loss"], make(hf.Trainer, tmp_path).evaluate()["eval_loss"])
    for _ in range(2):
        ours.train()
        theirs.train()
        assert_close(numbers(ours), numbers(theirs))
        assert_same_weights(ours.model, theirs.model)
    report = shardpass.explain(ours.model)
    assert report.graphs and not report.eager_regions
    assert_close(ours.predict(texts(5)).predictions, theirs.predict(texts(5)).predictions)

    ours.save_model(tmp_path / "saved")
    ours.model.save_pretrained(tmp_path / "directly")
    for name in ("saved", "directly"):
        assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path / name), theirs.model)
    (tmp_path / "taken").touch()
    with pytest.raises(ShardpassError, match="on rank 0: FileExistsError"):
        ours.save_model(tmp_path / "taken")


@pytest.mark.slow
@on_two_ranks
def test_bf16_and_activation_checkpointing_are_captured_and_match_ddp(tmp_path):
    settings = {"bf16": True, "gradient_checkpointing": True, "optim": "sgd", "logging_steps": 1}
    ours = make(ShardpassTrainer, tmp_path, lambda: shardpass.shard_compile(tiny()), **settings)
    theirs = make(hf.Trainer, tmp_path, **settings)
    ours.train()
    theirs.train()
    assert_close(numbers(ours), numbers(theirs), 1e-3)
    report = shardpass.explain(ours.model)
    assert any("bfloat16" in region.code for region in report.graphs[0].children())
    assert not report.eager_regions, report.eager_regions


@pytest.mark.parametrize("build", [tiny, slow(with_lora), slow(with_prompts)])
@on_two_ranks
@eagerly()
def test_checkpoints_resuming_and_the_best_model_match_ddp(build, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "step"}

    def make_one(kind, **changes):
        trainer = make(kind, tmp_path, build, load_best_model_at_end=True, **saving, **best)
        trainer.compute_metrics = lambda _: {"step": -abs(trainer.state.global_step - 2)}
        return trainer

    ours, theirs = map(make_one, BOTH)
    ours.train()
    theirs.train()
    dist.barrier()
    assert sorted(os.listdir(ours.args.output_dir)) == ["checkpoint-2", "checkpoint-4"]
    assert_same_weights(ours.model, theirs.model)

    reference = make(hf.Trainer, tmp_path / "whole run", build)
    reference.train()
    for first in (ours, theirs):
        resumed = make(ShardpassTrainer, tmp_path / "resumed", build)
        resumed.train(f"{first.args.output_dir}/checkpoint-2")
        assert_same_weights(resumed.model, reference.model)
    if build is not tiny:
        resumed.save_model(tmp_path / "adapter")
        ids = texts(1)[0]["input_ids"][None]
        opened = peft.PeftModel.from_pretrained(tiny(), tmp_path / "adapter")
        assert_close(opened(input_ids=ids).logits, reference.model(input_ids=ids).logits)


@on_two_ranks
@eagerly()
def test_every_way_to_add_lora_saves_what_the_stock_trainer_does(tmp_path):
    def config():
        return peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)

    def added():
        model = tiny()
        model.add_adapter(config())
        return model

    def saved(trainer):
        dist.barrier()
        (file,) = Path(trainer.args.output_dir).glob("*.safetensors")
        return load_file(file)

    for name, build in {
        "added": added,
        "injected": lambda: peft.inject_adapter_in_model(config(), tiny()),
        "merged": lambda: peft.get_peft_model(tiny(), config()),
    }.items():
        ours, theirs = (make(kind, tmp_path / name, build) for kind in BOTH)
        for trainer in (ours, theirs):
            if name == "merged":
                trainer.model.merge_and_unload().save_pretrained(trainer.args.output_dir)
            else:
                trainer.save_model()
        assert_close(saved(ours), saved(theirs))


@launched
@eagerly()
def save_on_two_ranks(folder):
    trainer = make(ShardpassTrainer, folder, save_strategy="steps", save_steps=3)
    trainer.train()
    return whole(trainer.model.lm_head.weight).tolist()


@eagerly()
def resume_alone(folder):
    trainer = make(ShardpassTrainer, folder, per_device_train_batch_size=4)
    trainer.train(f"{trainer.args.output_dir}/checkpoint-3")
    return whole(trainer.model.lm_head.weight).tolist()


@pytest.mark.slow
def test_one_process_without_a_launcher_resumes_the_run_of_two(tmp_path):
    expected = pool(2).run(save_on_two_ranks, folder=tmp_path)[0]
    assert_close(alone(resume_alone, folder=tmp_path), expected)


@pytest.mark.slow
@on_two_ranks
@eagerly()
def test_model_init_and_an_optimizer_of_the_users(tmp_path):
    ours, theirs = (make(kind, tmp_path, None, {"model_init": tiny}) for kind in BOTH)
    ours.train()
    theirs.train()
    assert_same_weights(ours.model, theirs.model)

    models = tiny(), tiny()
    for kind, model in zip(BOTH, models, strict=True):
        optimizer = torch.optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=0.1)
        make(kind, tmp_path, lambda m=model: m, {"optimizers": (optimizer, None)}).train()
    assert_same_weights(*models)


@pytest.mark.slow
@on_two_ranks
@eagerly()
def test_generation_matches_ddp(tmp_path):
    predictions = []
    for kind in (ShardpassSeq2SeqTrainer, hf.Seq2SeqTrainer):
        torch.manual_seed(0)
        settings = {"arguments": hf.Seq2SeqTrainingArguments, "predict_with_generate": True}
        trainer = make(kind, tmp_path, t5, **settings)
        # The ranks stop at other lengths.
        predictions.append(trainer.predict(texts(4), max_length=3 + 2 * rank()).predictions)
    assert_close(*predictions)


@on_two_ranks
def test_what_cannot_work_is_refused(tmp_path):
    refusals = {
        "On CPUs, set use_cpu=True": {"use_cpu": False},
        "save_on_each_node": {"save_on_each_node": True},
        "needs unsharded, plain parameters": {"optim": "galore_adamw"},
        "prefetch=-1": {"given": {"prefetch": -1}},
    }
    for message, settings in refusals.items():
        with (
            mock.patch.dict(os.environ, LOCAL_RANK="-1" if "use_cpu" in settings else str(rank())),
            pytest.raises(ShardpassError, match=message),
        ):
            make(ShardpassTrainer, tmp_path, **settings)

    trainer = make(ShardpassTrainer, tmp_path)
    trainer.save_model(tmp_path / "bad")
    if rank() == 0:
        hf.TrainerState(train_batch_size=2).save_to_json(tmp_path / "bad" / "trainer_state.json")
        torch.save({"state": RunsCode(tmp_path / "ran")}, tmp_path / "bad" / "optimizer.pt")
    dist.barrier()
    with pytest.raises(ShardpassError, match="could run code"):
        trainer.train(str(tmp_path / "bad"))
    assert not (tmp_path / "ran").exists()


@on_two_ranks
@eagerly()
def test_the_example(tmp_path):
    run_example("trainer.py", tmp_path)
    ids = torch.arange(8)[None]
    assert (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "trainer_run")(ids, labels=ids).loss < 1
    )
