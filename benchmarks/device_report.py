"""Run the device tests and the benchmark in under eight minutes, and write a report to post."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

#: Where a device can differ from the CPU: streams, kernels, generators, memory and the profiler.
TESTS = (
    "tests/runtime/test_accelerator_path.py",
    "tests/runtime/test_activations_on_the_host.py",
    "tests/execution/test_live_memory.py",
    "tests/execution/test_decoding.py",
    "tests/execution/test_buckets.py",
    "tests/capture/test_causal_masks.py",
    "tests/checkpoint/test_meta_init.py",
    "tests/torch_patches/test_optimizers.py",
    "tests/sharding/test_precision.py",
)
_ROOT = Path(__file__).parents[1]
_SUITES = ("gpu", "gpu-compiled")
_GRACE_SECONDS = 5


def run(arguments: Sequence[str], log: Path, seconds: float) -> str:
    """Run a module of Python with its ranks, and say how that ended."""
    command, start = [sys.executable, "-m", *arguments], time.monotonic()
    print(f"{' '.join(arguments[:2])}, for at most {seconds:.0f} s; see {log}", flush=True)
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=_ROOT, stdout=file, stderr=file, start_new_session=True
        )
    try:
        outcome = "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "ran out of time"
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)  # so that pytest still prints its summary
            time.sleep(_GRACE_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return f"{outcome}, {time.monotonic() - start:.0f} s"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_report", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models; runs on a CPU too")
    parser.add_argument("--seconds", type=float, default=450, help="the limit for all of it")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args(argv)
    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if not (count or arguments.tiny):
        parser.error("PyTorch finds no GPU. Install a build with one, or try this with --tiny.")
    folder, deadline = arguments.output.resolve(), time.monotonic() + arguments.seconds
    folder.mkdir(parents=True, exist_ok=True)

    sections, outcomes = ["# shardpass on this machine"], []
    options = ["--output", str(folder), *["--tiny"] * arguments.tiny]
    for done, suite in enumerate(_SUITES):
        (table := folder / f"{suite}.md").unlink(missing_ok=True)
        share = (deadline - time.monotonic()) / (len(_SUITES) + 1 - done)
        outcomes.append(run(["benchmarks", suite, *options], folder / f"{suite}.log", share))
        sections.append(f"## Suite {suite}: {outcomes[-1]}")
        sections.append(table.read_text().strip() if table.exists() else f"See {suite}.log.")
    log = folder / "tests.log"
    outcomes.append(run(["pytest", "-q", "-rf", *TESTS], log, deadline - time.monotonic()))
    *lines, summary = log.read_text(errors="replace").splitlines() or [""]
    failures = [line for line in lines if line.startswith("FAILED")]
    sections += [f"## Tests: {outcomes[-1]}", "\n".join(["```", *failures, summary, "```"])]

    (folder / "report.md").write_text(text := "\n\n".join(sections) + "\n")
    print(f"\n{text}\nWrote {folder / 'report.md'}")
    return 0 if all(outcome.startswith("passed") for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
