"""`shardpass run`, around scripts that know nothing of it."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch
from frameworks import EXAMPLES, TORCHRUN, on_two_ranks
from reference import rank

from shardpass.cli import main
from shardpass.integrations import accelerate

SCRIPT = """
import json, sys, torch
from accelerate import Accelerator
from neighbour import build

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(build())
accelerator.backward(model(torch.ones(1, 4)).float().sum())
plan = model._shardpass.plan
found = {
    "argv": sys.argv[1:],
    "units": [unit.name for unit in plan.units],
    "options": repr(plan.units[0].options),
}
with open(f"{__file__}.{accelerator.process_index}", "w") as file:
    json.dump(found, file)
"""
NEIGHBOUR = """
from torch import nn
def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Identity())
"""
OWN_WORDS = ["--recompute", "cheap", "--help", "--", "two words"]


def write_script(folder):
    folder.mkdir(exist_ok=True)
    (folder / "neighbour.py").write_text(NEIGHBOUR)
    (folder / "my script.py").write_text(SCRIPT)
    return str(folder / "my script.py")


def run(*words):
    try:
        with mock.patch.object(sys, "path", [*sys.path]), mock.patch.object(sys, "argv"):
            return main(["run", *map(str, words)])
    finally:
        accelerate.disable()


@on_two_ranks
def test_options_reach_the_model_and_arguments_the_script(tmp_path):
    script = write_script(tmp_path / str(rank()))
    flags = ["--policy", "Linear", "--mixed-precision=bf16", "--mesh=1x2", "--recompute", "cheap"]
    assert run(*flags, script, *OWN_WORDS) == 0
    with open(f"{script}.{rank()}") as file:
        found = json.load(file)
    assert (found["argv"], found["units"]) == (OWN_WORDS, ["0", "1"])
    assert "'cheap'" in found["options"] and str(torch.bfloat16) in found["options"]


@on_two_ranks
def test_a_script_that_shards_its_own_model_gets_no_warning(tmp_path):
    script = tmp_path / f"{rank()}.py"
    script.write_text("import shardpass, torch; shardpass.shard_compile(torch.nn.Linear(2, 2))")
    with redirect_stderr(text := io.StringIO()):
        assert run(script) == 0
    assert "nothing was sharded" not in text.getvalue()


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    script = write_script(tmp_path)
    launch = [sys.executable, *TORCHRUN, "--nproc-per-node=2", "-m", "shardpass", "run"]
    done = subprocess.run([*launch, script, "x"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "my script.py.1").read_text())["argv"] == ["x"]


def test_what_cannot_run_or_shards_nothing_says_so(tmp_path, capsys):
    (tmp_path / "plain.py").write_text("print('ran')")
    for words, status, message in (
        ([], 1, "Name the script"),
        ([tmp_path / "absent.py"], 1, "is no file"),
        (["-m", "absent.module"], 1, "no module 'absent.module'"),
        (["--timeout=-1", tmp_path / "plain.py"], 1, "timeout"),
        (["--reduce-dtype=fp32", tmp_path / "plain.py"], 1, "needs --mixed-precision"),
        ([tmp_path / "plain.py"], 0, "nothing was sharded"),
    ):
        assert run(*words) == status
        printed = capsys.readouterr()
        assert message in printed.err and ("ran" in printed.out) == (status == 0)


@pytest.mark.slow
def test_exec_reaches_the_processes_that_a_command_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own start')")
    child = (
        "import accelerate; from shardpass.integrations.switch import SWITCH; print(SWITCH.options)"
    )
    parent = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    parent += "; assert 'torch' not in sys.modules"
    command = [sys.executable, "-m", "shardpass", "exec", "--recompute", "cheap", sys.executable]
    paths = os.pathsep.join([str(tmp_path), str(EXAMPLES.parent)])
    variables = {**os.environ, "PYTHONPATH": paths}
    done = subprocess.run(
        [*command, "-c", parent], env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "'recompute': 'cheap'" in done.stdout and done.stdout.count("own start") == 3


def test_exec_says_what_it_cannot_start(capsys):
    for words, message in (([], "Name the command"), (["--", "./absent"], "cannot be started")):
        assert main(["exec", *words]) == 1 and message in capsys.readouterr().err
