"""Run other projects' examples unchanged on two CPU ranks, as they are and under `shardpass run`.

CHECKOUTS has a clone of each project under its own name. The scripts run offline, on the tiny
models and data of `upstream_inputs`.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from .tables import markdown

TOLERANCE = 1e-3
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")


class Script(NamedTuple):
    path: str
    arguments: str = ""
    #: Both runs start from the checkpoint of one more, since their random starts would differ.
    resumes: bool = False

    @property
    def name(self) -> str:
        return f"{self.path.partition('/')[0]}: {Path(self.path).stem}"


_FEATURE = "accelerate/examples/by_feature"
_PROMPTS = "peft/examples/sequence_classification/peft_no_lora_accelerate.py"
_PROMPT = "--model_name_or_path bert-base-cased --num_train_epochs 1 --output_dir out --peft_type"
_TRL = (
    "--model_name_or_path llama --output_dir out --max_steps 3 --per_device_train_batch_size 2 "
    "--learning_rate 1e-3 --adam_epsilon 1e-4 --use_cpu --bf16 false --report_to none "
    "--dataset_name"
)
_ROLLOUTS = (
    "prompts --reward_model_name_or_path reward --num_generations 2 --max_completion_length 4"
)
_IMAGES = "--train_data_dir images --resolution 8 --train_batch_size 2 --checkpointing_steps 2"
_UNCONDITIONAL = "diffusers/examples/unconditional_image_generation/train_unconditional.py"
_NOISE = (
    f"{_IMAGES} --model_config_name_or_path unet --num_epochs 2 --eval_batch_size 1 "
    "--ddpm_num_inference_steps 2 --save_images_epochs 1 --save_model_epochs 1"
)
_NLI = "sentence-transformers/examples/sentence_transformer/training/nli"
SCRIPTS = {
    "nlp": Script("accelerate/examples/nlp_example.py"),
    "complete": Script(
        "accelerate/examples/complete_nlp_example.py",
        "--checkpointing_steps epoch --output_dir out",
    ),
    "accumulation": Script(
        f"{_FEATURE}/gradient_accumulation.py", "--gradient_accumulation_steps 2"
    ),
    "autoregressive": Script(
        f"{_FEATURE}/gradient_accumulation_for_autoregressive_models.py",
        "--gradient_accumulation_steps 2 --per_device_batch_size 64",
    ),
    "checkpointing": Script(f"{_FEATURE}/checkpointing.py", "--checkpointing_steps 2"),
    "early-stopping": Script(f"{_FEATURE}/early_stopping.py"),
    "metrics": Script(f"{_FEATURE}/multi_process_metrics.py"),
    "schedule-free": Script(f"{_FEATURE}/schedule_free.py"),
    "local-sgd": Script(f"{_FEATURE}/local_sgd.py"),
    "p-tuning": Script(_PROMPTS, f"{_PROMPT} p_tuning"),
    "prefix-tuning": Script(_PROMPTS, f"{_PROMPT} prefix_tuning"),
    "olora": Script(
        "peft/examples/olora_finetuning/olora_finetuning.py",
        "--base_model llama --data_path instructions --device_map cpu --dtype float32 --lora_r 2 "
        "--batch_size 2 --val_set_size 4 --eval_step 2 --save_step 2 --seed 0",
    ),
    "sft": Script("trl/trl/scripts/sft.py", f"{_TRL} instructions"),
    "dpo": Script("trl/trl/scripts/dpo.py", f"{_TRL} pairs"),
    "reward": Script("trl/trl/scripts/reward.py", f"{_TRL} pairs"),
    "grpo": Script("trl/trl/scripts/grpo.py", f"{_TRL} {_ROLLOUTS}"),
    "rloo": Script("trl/trl/scripts/rloo.py", f"{_TRL} {_ROLLOUTS}"),
    "unconditional": Script(_UNCONDITIONAL, _NOISE),
    "unconditional-ema": Script(_UNCONDITIONAL, f"{_NOISE} --use_ema"),
    "text-to-image": Script(
        "diffusers/examples/text_to_image/train_text_to_image_lora.py",
        f"{_IMAGES} --pretrained_model_name_or_path stable --max_train_steps 3 "
        "--validation_prompt w1 --num_validation_images 1",
    ),
    "nli": Script(f"{_NLI}/training_nli_v2.py", "bert-base-cased"),
    "ddp": Script("examples/distributed/ddp/example.py"),
    "fsdp2": Script("examples/distributed/FSDP2/example.py", "--explicit-prefetching", True),
}


def launch(script: Script, folder: Path, given: argparse.Namespace, *switch: str) -> str:
    """Returns why it failed, or "" if it did not."""
    folder.mkdir(exist_ok=True, parents=True)
    for each in (given.work / "inputs").iterdir():
        if not (folder / each.name).exists():
            (folder / each.name).symlink_to(each)
    watched = ["-m", f"{__package__}.upstream_rank", str(given.checkouts / script.path)]
    command = [*shlex.split(given.launcher), *switch, *watched, *script.arguments.split()]
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, **dict.fromkeys(_OFFLINE, "1"), "ACCELERATE_USE_CPU": "true"}
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "HF_DATASETS_CACHE": str(folder / "cache")}
    with open(folder / "log", "w") as log:
        job = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        try:
            job.wait(given.seconds)
        except subprocess.TimeoutExpired:
            job.terminate()  # which torchrun passes on to its ranks
            return f"no end after {given.seconds} s"
    lines = [line for line in (folder / "log").read_text().splitlines() if "Error: " in line]
    ours = [line for line in lines if "ShardpassError" in line]
    return (ours or lines or ["an error"])[0][:200] if job.returncode else ""


def saved_in(folder: Path) -> list[torch.Tensor]:
    """Each file of weights as one vector, in the order of their names."""
    found = []
    for file in sorted(folder.rglob("*")):
        if file.suffix == ".safetensors" or file.name == "model_state_dict.pt":
            state = load_file(file) if file.suffix == ".safetensors" else torch.load(file)
            found.append(torch.cat([state[key].double().flatten() for key in sorted(state)]))
    return found


def compare(theirs: Path, ours: Path) -> list[str]:
    def logs(folder: Path) -> list[dict[str, Any]]:
        return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]

    def numbers(folder: Path, key: str) -> list[torch.Tensor]:
        return [torch.tensor(log[key], dtype=torch.float64) for log in logs(folder)]

    def difference(expected: list[torch.Tensor], found: list[torch.Tensor]) -> float:
        if [each.shape for each in expected] != [each.shape for each in found]:
            return torch.inf
        pairs = zip(expected, found, strict=True)
        ratios = (((a - b).norm() / a.norm()).nan_to_num(torch.inf) for a, b in pairs)
        return max(map(float, ratios), default=0.0)

    errors = [difference(numbers(theirs, key), numbers(ours, key)) for key in ("losses", "norms")]
    errors.append(difference(files := saved_in(theirs), saved_in(ours)))
    result = "matches" if max(errors) < TOLERANCE else "differs"
    result = result if all(log["is_sharded"] for log in logs(ours)) else "is not sharded"
    return [result, str(len(logs(ours)[0]["norms"])), str(len(files)), f"{max(errors):.0e}"]


def outcome(key: str, given: argparse.Namespace) -> list[str]:
    """The control runs once, and stays in the work folder."""
    script = SCRIPTS[key]
    start, theirs, ours = (given.work / key / name for name in ("start", "control", "shardpass"))

    def run(folder: Path, *switch: str) -> str:
        shutil.rmtree(folder, ignore_errors=True)
        if script.resumes and folder != start:
            shutil.copytree(start, folder, symlinks=True)
        return launch(script, folder, given, *switch)

    if not (done := given.work / key / "control ran").exists():
        if failure := (script.resumes and run(start)) or run(theirs):
            return [f"the control fails: {failure}", "", "", ""]
        done.touch()
    if failure := run(ours, "-m", "shardpass", "run", "--timeout", str(given.seconds)):
        return [f"fails: {failure}", "", "", ""]
    return compare(theirs, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkouts", type=lambda text: Path(text).resolve(), metavar="CHECKOUTS")
    add("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(SCRIPTS)}")
    add("--work", type=lambda text: Path(text).resolve(), default="build/upstream")
    add("--launcher", default=TORCHRUN, help="what starts two ranks of `-m module`")
    add("--seconds", type=int, default=300, help="for one run")
    given = parser.parse_args()
    if unknown := set(given.names) - SCRIPTS.keys():
        parser.error(f"there is no script {min(unknown)!r}")
    if not (given.work / "inputs").exists():
        from .upstream_inputs import write_all

        write_all(given.work / "partial")
        (given.work / "partial").rename(given.work / "inputs")
    rows = []
    for key in given.names or SCRIPTS:
        rows.append([key, SCRIPTS[key].name, *outcome(key, given)])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(markdown(["Name", "Script", "Result", "Steps", "Files", "Difference"], rows))


if __name__ == "__main__":
    main()
