"""What `shardpass plan` predicts, beside real runs on CPU ranks: python -m benchmarks.predictions

The plan gets the rates that the ranks measure for a memory budget. Times count only where each
rank has a core of its own.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardpass
from shardpass.demo.launch import Launcher
from shardpass.execution.calibration import hardware_of
from shardpass.execution.model import state_of
from shardpass.forecast.inputs import guess_inputs
from shardpass.forecast.job import Job
from shardpass.forecast.models import Blueprint

from .tables import markdown
from .tensor_memory import peak_of_step
from .workloads import NARROW, REFERENCE, VIT, VOCABULARY

_LLAMA = {"model_type": "llama", "vocab_size": VOCABULARY}
_GPT2 = {"model_type": "gpt2", "n_embd": 384, "n_head": 6, "n_layer": 6, "vocab_size": VOCABULARY}
_WARM_UP_STEPS, _TIMED_STEPS = 2, 5


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    batch: int
    seq: int | None
    mesh: tuple[int, int] = (1, 2)
    options: dict[str, Any] = field(default_factory=dict)


CASES = {
    "Llama 34M, 1x128": Case(_LLAMA | REFERENCE, 1, 128),
    "Llama 34M, 2x256": Case(_LLAMA | REFERENCE, 2, 256),
    "the same, recompute": Case(_LLAMA | REFERENCE, 2, 256, options={"recompute": True}),
    "Llama, 32 narrow blocks, 2x256": Case(_LLAMA | NARROW | {"num_hidden_layers": 32}, 2, 256),
    "GPT-2 14M, 2x256": Case(_GPT2, 2, 256),
    "ViT 14M, 4 images": Case(
        {"model_type": "vit", "architectures": ["ViTForImageClassification"], **VIT}, 4, None
    ),
    "Llama 34M, 1x128, 4 ranks": Case(_LLAMA | REFERENCE, 1, 128, (1, 4)),
    "the same, 2x2 mesh": Case(_LLAMA | REFERENCE, 1, 128, (2, 2)),
}


def train(case: Case, path: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model = Blueprint(path).factory()
    inputs = guess_inputs(model, case.batch, case.seq)
    for value in inputs.values():
        value.normal_() if value.is_floating_point() else value.random_(2)
    mesh = init_device_mesh("cpu", case.mesh if case.mesh[0] > 1 else case.mesh[1:])
    shardpass.shard_compile(model, mesh=mesh, **case.options)
    group = state_of(model, "train").engine.group
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        output = model(**inputs)
        output.loss.backward()
        del output
        optimizer.step()
        optimizer.zero_grad()

    def bytes_so_far() -> int:
        links = [link for link in (group.link, group.replicas) if link]
        return sum(link.bytes_gathered + link.bytes_reduced for link in links)

    seconds = []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        before = bytes_so_far()
        dist.barrier()
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    rates = hardware_of(group, state_of(model, "the rates").plan, may_measure=True)
    moved = bytes_so_far() - before
    peak = peak_of_step(model, optimizer, step)
    return {
        "peak": peak,
        "moved": moved,
        "seconds": statistics.median(seconds[_WARM_UP_STEPS:]),
        "exposed": sum(unit.measured_wait or 0.0 for unit in shardpass.explain(model).units),
        "rates": {k: v for k, v in asdict(rates).items() if isinstance(v, float)},
    }


def compare(name: str, path: Path) -> list[str]:
    case = CASES[name]
    path.write_text(json.dumps(case.config))
    replicas, shards = case.mesh
    ranks = Launcher(replicas * shards, start_method="forkserver").run(
        partial(train, case, str(path))
    )
    real = max(ranks, key=lambda rank: rank["peak"])
    sizes = (shards, replicas, case.batch, case.seq)
    report = Job(Blueprint(str(path)), *sizes, None, real["rates"], **case.options).report()
    timeline = report.timeline
    row = [
        name,
        _beside(report.peak_bytes / 2**20, real["peak"] / 2**20),
        _beside(sum(timeline.bytes_moved.values()) / 2**20, real["moved"] / 2**20),
    ]
    if len(ranks) > (os.cpu_count() or 1):
        return [*row, "", ""]
    exposed = statistics.mean(rank["exposed"] for rank in ranks)
    return [
        *row,
        _beside(timeline.seconds * 1e3, real["seconds"] * 1e3),
        _beside(timeline.exposed * 1e3, exposed * 1e3),
    ]


def _beside(predicted: float, real: float) -> str:
    return f"{predicted:.0f} / {real:.0f} ({predicted / real - 1:+.1%})"


def main() -> None:
    wanted = [name for name in CASES if all(word in name for word in sys.argv[1:])]
    multiprocessing.set_forkserver_preload(["shardpass", "transformers.modeling_utils"])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in wanted:
            rows.append(compare(name, Path(folder, "config.json")))
            print(*rows[-1], sep="; ", file=sys.stderr)
    header = ["Predicted / real", "Peak, MiB", "Received, MiB", "Step, ms", "Exposed, ms"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
