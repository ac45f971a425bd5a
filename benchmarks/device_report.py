"""Check shardpass on this machine's GPUs within ten minutes, and write a report to post.

Each part runs in processes of its own, and the report is written again as soon as one ends.
"""

from __future__ import annotations

import argparse
import importlib
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from shardpass.demo.launch import Launcher, RankFailed
from shardpass.demo.measure import LOSS_TOLERANCE
from shardpass.passes.estimates.memory import format_bytes

from . import device_checks as checks
from .device_checks import Figures
from .tables import markdown

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
# None of these starts the device, after which a process could not fork.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
_VARIABLES = {"HF_HUB_OFFLINE": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@dataclass(frozen=True)
class Part:
    job: Callable[..., Figures]
    ranks: int
    #: The most that it may take. One that hangs then leaves time for the others.
    seconds: float
    #: The part whose peak is this one's budget, and whose speed and losses it is compared with.
    beside: str = ""


@dataclass
class Result:
    outcome: str = NOT_RUN
    seconds: float = 0
    figures: Figures = field(default_factory=dict)
    details: str = ""


def parts_for(device: str, ranks: int, is_tiny: bool) -> dict[str, Part]:
    """The most valuable first, since the time may run out."""
    small, large = (checks.TINY, checks.TINY) if is_tiny else (checks.SMALL, checks.LARGE)
    several = max(ranks, 2)  # two share a lone GPU, or no collective would run

    def numbers(**options: Any) -> Part:
        return Part(partial(checks.numbers, device, small, **options), several, 75)

    ours = partial(checks.with_shardpass, device, large, memory_budget="auto")
    theirs = partial(checks.with_fsdp2, device, large)
    return {
        "machine": Part(partial(checks.describe, device), several, 90),
        "numbers": numbers(),
        "numbers-recompute": numbers(is_narrow=True, recompute=True),
        "numbers-smallest-budget": numbers(memory_budget=1),
        "numbers-offload": numbers(offload=True),
        "numbers-experts": numbers(expert_parallel=several),
        "budget": Part(partial(ours, is_oversized=True), ranks, 120),
        "fsdp2": Part(partial(theirs, "eager"), ranks, 75),
        "shardpass": Part(ours, ranks, 75, beside="fsdp2"),
        "fsdp2-compiled": Part(partial(theirs, "inductor"), ranks, 120),
        "shardpass-compiled": Part(partial(ours, backend="inductor"), ranks, 240, "fsdp2-compiled"),
    }


def run(parts: Mapping[str, Part], device: str, seconds: float, folder: Path) -> dict[str, Result]:
    results, deadline = {name: Result() for name in parts}, time.monotonic() + seconds
    write(results, folder)
    for name, part in parts.items():
        start = time.monotonic()
        if (limit := min(part.seconds, round(deadline - start, 1))) <= 0:
            break
        print(f"{name}, for at most {limit:.0f} s", flush=True)
        launcher = Launcher(part.ranks, device, limit=limit, start_method="forkserver")
        results[name] = _run_part(part, launcher, results.get(part.beside, Result()).figures)
        results[name].seconds = time.monotonic() - start
        write(results, folder)
    return results


def _run_part(part: Part, launcher: Launcher, other: Figures) -> Result:
    job = partial(part.job, memory_budget=other["peak_bytes"]) if other else part.job
    try:
        figures = launcher.run(job)[0]
    except RankFailed as failure:
        return Result(FAILED, details=str(failure))
    faults = [figures.pop("fault", "")]
    if not all(map(math.isfinite, figures.get("losses", ()))):
        faults.append("A loss is not finite.")
    if other:
        figures["times_as_fast"] = other["step_seconds"] / figures["step_seconds"]
        is_close = partial(math.isclose, rel_tol=LOSS_TOLERANCE)
        if not all(map(is_close, figures["losses"], other["losses"])):
            faults.append(f"The losses are {figures['losses']}, but {other['losses']} beside it.")
    return Result(FAILED if any(faults) else PASSED, 0, figures, " ".join(faults).strip())


def write(results: Mapping[str, Result], folder: Path) -> None:
    rows = [
        [name, result.outcome, f"{result.seconds:.0f}", _figures_as_text(result.figures)]
        for name, result in results.items()
    ]
    sections = ["# shardpass on this machine", markdown(["Part", "", "Seconds", "Figures"], rows)]
    sections += [f"## {n}\n\n```\n{r.details}\n```" for n, r in results.items() if r.details]
    document = json.dumps({name: asdict(result) for name, result in results.items()}, indent=2)
    for name, text in (("report.md", "\n\n".join(sections)), ("report.json", document)):
        (unfinished := folder / f"{name}.tmp").write_text(text + "\n")
        unfinished.replace(folder / name)


def _figures_as_text(figures: Figures) -> str:
    texts = []
    for name, value in figures.items():
        if name.endswith("_bytes"):
            name, value = name.removesuffix("_bytes"), format_bytes(value)
        if name != "losses":
            shown = f"{value:.3g}" if isinstance(value, float) else value
            texts.append(f"{name.replace('_', ' ')} {shown}")
    return ", ".join(texts)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_report", description=__doc__)
    add, names = parser.add_argument, list(parts_for("cpu", 1, is_tiny=True))
    add("--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    add("--tiny", action="store_true", help="tiny models; runs on a CPU too")
    add("--ranks", type=int, help="default: one for each device")
    add("--seconds", type=float, default=570, help="the limit for all of it")
    add("--output", type=Path, default=Path("results"), help="a folder")
    add("--import", nargs="+", default=[], dest="modules", help="modules that add a device")
    arguments = parser.parse_args(argv)
    if dist.is_torchelastic_launched():
        parser.error("It starts its own ranks. Run it with python, not with torchrun.")
    if arguments.seconds <= 0 or (arguments.ranks is not None and arguments.ranks < 1):
        parser.error("--seconds and --ranks must be positive.")

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
        mock.patch.dict(os.environ, _VARIABLES, TORCHINDUCTOR_CACHE_DIR=cache),
    ):
        for module in arguments.modules:
            importlib.import_module(module)
        multiprocessing.set_forkserver_preload([*_PRELOADED, *arguments.modules])
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if not (accelerator or arguments.tiny):
            parser.error("PyTorch finds no GPU. Install a build with one, or try this with --tiny.")
        device = accelerator.type if accelerator else "cpu"
        ranks = arguments.ranks or (torch.accelerator.device_count() if accelerator else 2)
        parts = parts_for(device, ranks, arguments.tiny)
        chosen = {name: part for name, part in parts.items() if name in arguments.parts}
        arguments.output.mkdir(parents=True, exist_ok=True)
        results = run(chosen, device, arguments.seconds, arguments.output)
    path = arguments.output / "report.md"
    print(f"\n{path.read_text()}\nWrote {path} and {path.with_suffix('.json')}")
    return 0 if all(result.outcome == PASSED for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
