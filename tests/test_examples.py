import io
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from architectures import gpt2
from ranks import DEVICE, pool
from tokenizers import Tokenizer, models, pre_tokenizers

import shardpass

EXAMPLES = Path(__file__).parents[1] / "examples"
SENTENCE = "the quick brown fox jumps over a lazy dog "


def losses_under_torchrun(script, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2" if DEVICE == "cpu" else "gpu"]
    command = [*torchrun, *options, EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@pytest.fixture
def model_folder(tmp_path):
    words = {word: index for index, word in enumerate(["?", *SENTENCE.split()])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    gpt2().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_basic():
    losses = losses_under_torchrun("basic.py")
    assert losses[-1] < losses[0] / 2


def run_example(script):
    """What it printed, and what it ran. The ranks are reused, so they keep their process group."""
    with (
        redirect_stdout(io.StringIO()) as out,
        mock.patch("torch.distributed.destroy_process_group"),
    ):
        model = runpy.run_path(str(EXAMPLES / script), run_name="__main__")["model"]
    shown = [str(shardpass.explain(model)), *(repr(p._spec) for p in model.parameters())]
    return out.getvalue(), "\n".join(shown)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "world_size", "sign"),
    [
        ("policy.py", 2, r"keep +0"),
        ("activation_checkpointing.py", 2, r"yes +one of a stack"),
        ("muon.py", 2, "all_gather"),
        ("float8.py", 2, "Float8"),
        ("hsdp.py", 4, "all_reduce"),
        ("tensor_parallel.py", 4, "StridedShard"),
        ("pipeline.py", 4, "unless accumulating"),
    ],
)
def test_an_example_learns_and_uses_its_feature(script, world_size, sign):
    printed, shown = max(pool(world_size).run(run_example, script=script))  # one rank prints
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
    assert re.search(sign, shown), shown


def pretrain_experts(folder):
    return runpy.run_path(str(EXAMPLES / "experts.py"))["main"](folder)


def pretrain_unsharded():
    example = runpy.run_path(str(EXAMPLES / "experts.py"))
    with torch.device("meta"):
        seeded = hf.Qwen3MoeForCausalLM(example["CONFIG"])
    shardpass.materialize(shardpass.shard_compile(seeded), seed=0)
    model = hf.Qwen3MoeForCausalLM(example["CONFIG"])
    model.load_state_dict(shardpass.full_state_dict(seeded))
    optimizer = torch.optim.AdamW(model.parameters(), lr=example["LEARNING_RATE"])
    losses = []
    for ids in map(example["batch"], range(2 * example["STEPS_PER_RUN"])):
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_experts_resume_on_fewer_ranks_with_the_unsharded_losses(tmp_path):
    runs = [pool(size).run(pretrain_experts, folder=tmp_path)[0] for size in (4, 2)]
    assert [*runs[0], *runs[1]] == pytest.approx(pool(1).run(pretrain_unsharded)[0], abs=1e-4)


@pytest.mark.slow
def test_finetune_saves_a_model_that_has_learned(model_folder, tmp_path):
    (tmp_path / "text").write_text(SENTENCE * 20)
    paths = [tmp_path / "text", "--model", model_folder, "--output", tmp_path / "tuned"]
    losses = losses_under_torchrun("finetune.py", *paths, "--length=16", "--learning-rate=0.02")
    assert losses[-1] < losses[0] / 2

    ids = hf.AutoTokenizer.from_pretrained(tmp_path / "tuned")(SENTENCE, return_tensors="pt")
    tuned = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned(ids.input_ids, labels=ids.input_ids).loss < losses[0] / 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "Cannot read"),
        (b" \n", "is empty"),
        (b"\xff\xfe", "not UTF-8"),
        (b"a dog", "2 tokens"),
    ],
)
def test_finetune_explains_a_bad_file(contents, message, model_folder, tmp_path, monkeypatch):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "text"), "--model", str(model_folder)])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLES / "finetune.py"), run_name="__main__")


def test_the_example_of_a_new_kind_of_node_is_run_and_shown():
    printed, shown = max(pool(2).run(run_example, script="custom_node.py"))
    assert "weight_norm    1" in shown and re.search(r"{'0': 4\.\d+, '1': 4", printed)
