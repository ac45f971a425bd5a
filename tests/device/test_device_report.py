"""The report that users run on their GPUs."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks import device_report
from benchmarks.device_report import FAILED, NOT_RUN, PASSED, Part

ROOT = Path(__file__).parents[2]


def outcomes_in(folder):
    return {name: part["outcome"] for name, part in results_in(folder).items()}


def results_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_it_runs_on_the_simulated_device(tmp_path):
    # Inductor has no code for this device, and test_steps.py has the other kinds of numbers.
    names = ["machine", "numbers", "budget", "fsdp2", "shardpass"]
    command = [sys.executable, "-m", "benchmarks.device_report", "--tiny", "--ranks", "2"]
    command += ["--import", "simulated_device.installed", "transformers.modeling_utils"]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    done = subprocess.run([*command, "--output", tmp_path, "--parts", *names], env=variables)
    assert done.returncode == 0, (tmp_path / "report.md").read_text()

    figures = {name: part["figures"] for name, part in results_in(tmp_path).items()}
    assert list(figures) == names and figures["machine"]["device"] == "simulated device"
    assert figures["numbers"]["largest_gradient_error"] < 1e-5
    ours = figures["shardpass"]
    assert 0 < ours["peak_bytes"] <= ours["budget_bytes"] == figures["fsdp2"]["peak_bytes"]
    assert "times as fast" in (tmp_path / "report.md").read_text()


def read_the_report(folder):
    return {"seen": outcomes_in(folder)}


def step(loss, memory_budget=None):
    return {"losses": [loss], "step_seconds": 1.0, "peak_bytes": 8}


@pytest.mark.slow
def test_it_survives_its_parts_and_keeps_to_its_time(tmp_path):
    parts = {
        "raises": Part(partial(int, "x"), 1, 60),
        "dies": Part(partial(os._exit, 1), 1, 60),
        "hangs": Part(partial(time.sleep, 600), 1, 0.5),
        "reads": Part(partial(read_the_report, tmp_path), 1, 60),
        "peer": Part(partial(step, 1.0), 1, 60),
        "differs": Part(partial(step, 1.1), 1, 60, beside="peer"),
    }
    results = device_report.run(parts, "cpu", 300, tmp_path)
    seen = results["reads"].figures["seen"]
    assert list(seen.values()) == [FAILED] * 3 + [NOT_RUN] * 3
    assert list(outcomes_in(tmp_path).values()) == [FAILED] * 3 + [PASSED] * 2 + [FAILED]
    text = (tmp_path / "report.md").read_text()
    assert all(words in text for words in ("ValueError", "died", "timed out", "The losses are"))

    late = {"hangs": Part(partial(time.sleep, 600), 1, 600), "peer": parts["peer"]}
    device_report.run(late, "cpu", 0.5, tmp_path)
    assert outcomes_in(tmp_path) == {"hangs": FAILED, "peer": NOT_RUN}


def test_the_large_model_grows_with_the_devices():
    filling, gib = device_report.checks.LARGE.filling, 2**30
    layers = [filling(size * gib, ranks)[0] for size, ranks in ((24, 1), (80, 1), (80, 8))]
    assert layers[0] < layers[1] < layers[2] == 32
    assert filling(140 * gib, 8)[1] > filling(80 * gib, 8)[1] >= 1
