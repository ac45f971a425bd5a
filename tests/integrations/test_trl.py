"""TRL's trainers under the switch and as mix-ins, against the same scripts under DDP."""

from contextlib import nullcontext

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from datasets import Dataset
from frameworks import eagerly, on_two_ranks, run_example, switched_on, tiny_model_folder
from reference import assert_same_weights, capture, whole
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import shardpass
from shardpass.integrations.transformers import ShardpassTrainer


def numbers(trainer):
    logs = trainer.state.log_history
    return [
        float(log[key]) for log in logs for key in ("loss", "grad_norm", "eval_loss") if key in log
    ]


def is_sharded(model):
    return all(isinstance(param, DTensor) for param in model.parameters())


def post_train(folder, output, *flags, sharded=True):
    flags = [*flags, "--model", folder / "model", "--steps=4", "--output", output]
    return run_example("post_training.py", folder, flags, sharded)[0]["trainer"]


#: Traces take most of a job's time, so only some run captured. All resume eagerly.
MODES = {
    **dict.fromkeys(["sft", "sft --lora", "sft --four-bit", "dpo"], "graph"),
    **dict.fromkeys(["dpo --lora", "grpo", "grpo --lora"], "eager"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("job", "mode"), MODES.items())
@on_two_ranks
def test_the_example_trains_saves_and_resumes_as_under_ddp(job, mode, tmp_path):
    is_slow_to_trace = job in ("sft --lora", "dpo")
    tiny_model_folder(tmp_path / "model", num_hidden_layers=1 if is_slow_to_trace else 2)
    with capture(mode):
        ours = post_train(tmp_path, "ours", *job.split())
    theirs = post_train(tmp_path, "theirs", *job.split(), sharded=False)
    assert is_sharded(ours.model) and not is_sharded(theirs.model)
    assert max(numbers(theirs)) > 0
    assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-4)

    dist.barrier()
    has_adapter = "--" in job
    file = "adapter_model.safetensors" if has_adapter else "model.safetensors"
    saved = [load_file(tmp_path / name / file) for name in ("ours", "theirs")]
    torch.testing.assert_close(*saved, atol=1e-4, rtol=1e-2)
    opener = peft.AutoPeftModelForCausalLM if has_adapter else hf.AutoModelForCausalLM
    assert opener.from_pretrained(tmp_path / "ours")(torch.tensor([[3, 4]])).logits.isfinite().all()

    with eagerly():
        resumed = post_train(tmp_path, "again", *job.split(), "--resume=ours/checkpoint-2")
    assert numbers(resumed) == pytest.approx(numbers(ours), abs=1e-4)


PAIRS = [{"prompt": f"{n} plus 1 is", "chosen": f" {n + 1}", "rejected": " 0"} for n in range(8)]


def settings(folder):
    return {
        "output_dir": folder / "run",
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "sync_ref_model": True,
        "ref_model_sync_steps": 1,
    }


@on_two_ranks
@eagerly()
def test_a_mix_in_shards_its_reference_model_and_keeps_it_in_step(tmp_path):
    class Mixed(ShardpassTrainer, trl.DPOTrainer):
        pass

    path, data = str(tiny_model_folder(tmp_path / "model")), Dataset.from_list(PAIRS)
    trainers = []
    for kind in (Mixed, trl.DPOTrainer):
        args = trl.DPOConfig(**settings(tmp_path))
        trainers.append(kind(path, None, args, train_dataset=data, eval_dataset=data))
        trainers[-1].train()
        trainers[-1].evaluate()
    ours, theirs = trainers
    assert is_sharded(ours.ref_model)
    assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-4)
    assert_same_weights(ours.ref_model, theirs.ref_model)
    start = hf.AutoModelForCausalLM.from_pretrained(path).lm_head.weight
    assert not torch.allclose(whole(ours.ref_model.lm_head.weight), start)


@on_two_ranks
@eagerly()
def test_reward_and_reference_models_are_sharded_without_the_trained_ones_options(tmp_path):
    path = str(tiny_model_folder(tmp_path / "model"))

    def train():
        torch.manual_seed(0)
        reward = hf.AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
        args = trl.GRPOConfig(
            num_generations=2, max_completion_length=4, beta=0.1, **settings(tmp_path)
        )
        data = Dataset.from_list(PAIRS).select_columns("prompt")
        trainer = trl.GRPOTrainer(model=path, reward_funcs=reward, args=args, train_dataset=data)
        trainer.train()
        return trainer

    with switched_on(policy="lm_head"):
        ours = train()
    assert is_sharded(ours.ref_model) and is_sharded(ours.reward_funcs[0])
    assert numbers(ours) == pytest.approx(numbers(train()), abs=1e-4)


@pytest.mark.slow
@on_two_ranks
@eagerly()
def test_a_model_that_the_script_has_sharded_is_taken_as_it_is(tmp_path):
    path = tiny_model_folder(tmp_path / "model")
    model = shardpass.shard_compile(hf.AutoModelForCausalLM.from_pretrained(path))
    args = {**settings(tmp_path), "sync_ref_model": False}
    data = Dataset.from_list(PAIRS)
    with switched_on():
        ours = trl.DPOTrainer(model, args=trl.DPOConfig(**args), train_dataset=data)
    ours.train()
    theirs = trl.DPOTrainer(str(path), args=trl.DPOConfig(**args), train_dataset=data)
    theirs.train()
    assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-4)


@pytest.mark.parametrize("changes", [{"bf16": True}, {"precompute_ref_log_probs": True}], ids=str)
@on_two_ranks
@eagerly()
def test_what_trl_does_to_the_model_in_its_constructor_is_kept(changes, tmp_path):
    if dist.get_rank() == 0:  # TRL's ranks share what they precompute through the dataset's folder
        Dataset.from_list(PAIRS).save_to_disk(tmp_path / "data")
    path, found = str(tiny_model_folder(tmp_path / "model")), []
    for switch in (switched_on(), nullcontext()):
        args = trl.DPOConfig(**{**settings(tmp_path), "sync_ref_model": False, **changes})
        with switch:
            trainer = trl.DPOTrainer(
                path, args=args, train_dataset=Dataset.load_from_disk(tmp_path / "data")
            )
        dtypes = set()
        trainer.model.model.layers[0].mlp.register_forward_hook(
            lambda module, inputs, output, dtypes=dtypes: dtypes.add(output.dtype)
        )
        trainer.train()
        found.append((dtypes, numbers(trainer)))
    assert found[0][0] == found[1][0] == {torch.bfloat16 if "bf16" in changes else torch.float32}
    assert found[0][1] == pytest.approx(found[1][1], abs=1e-4)
