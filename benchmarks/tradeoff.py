"""Memory against step time: shardpass over a range of budgets, beside FSDP2 tuned by hand.

python -m benchmarks.tradeoff
"""

from __future__ import annotations

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import LlamaConfig, LlamaForCausalLM

from shardpass import explain, shard_compile
from shardpass.demo.baseline import fsdp2
from shardpass.demo.launch import Launcher
from shardpass.demo.measure import WARM_UP_STEPS, has_same_losses, take_turns
from shardpass.demo.training import Parallelize, Trainer, Workload
from shardpass.execution.model import state_of
from shardpass.execution.neighbours import EVERYONE

from .tables import markdown
from .tensor_memory import count_frees_on_all_threads, peak_of_step

MIB = 2**20
BUDGETS = (84, 130, 190, 255, 350, 520)
_VOCABULARY = 4008
_DEAR = [
    torch.ops.aten.mm.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]


def build(blocks: int) -> nn.Module:
    """Llama 3 8B, with every width a thirty-second."""
    widths = {"vocab_size": _VOCABULARY, "hidden_size": 128, "intermediate_size": 448}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    sizes: dict[str, Any] = {**widths, **heads, "num_hidden_layers": blocks}
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes))


def batch(length: int) -> dict[str, Tensor]:
    """As a tokenizer pads it: the second sequence is an eighth shorter."""
    ids = torch.randint(_VOCABULARY, (2, length))
    mask = (torch.arange(length) < torch.tensor([[length], [length - length // 8]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def tuned_fsdp2(model: Any, is_selective: bool, is_chunked: bool) -> nn.Module:
    options: dict[str, Any] = {"use_reentrant": False}
    if is_selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _DEAR)
    model.gradient_checkpointing_enable(options)
    if is_chunked:
        model.forward = partial(_with_chunked_loss, model)
    return fsdp2(model)


def _with_chunked_loss(model: Any, labels: Tensor, **inputs: Tensor) -> Tensor:
    rows = model.model(**inputs)[0][:, :-1].reshape(-1, model.config.hidden_size)
    chunks = nn.LinearCrossEntropyOptions(batch_chunk_size=128, chunking_method=None)
    following = labels[:, 1:].reshape(-1)
    return functional.linear_cross_entropy(rows, model.lm_head.weight, following, options=chunks)


def contenders(budgets: list[int]) -> dict[str, Parallelize]:
    found: dict[str, Parallelize] = {
        "FSDP2": fsdp2,
        "FSDP2, checkpointed": partial(tuned_fsdp2, is_selective=False, is_chunked=False),
        "FSDP2, checkpointed, chunked loss": partial(
            tuned_fsdp2, is_selective=False, is_chunked=True
        ),
        "FSDP2, selective, chunked loss": partial(tuned_fsdp2, is_selective=True, is_chunked=True),
        "no budget": shard_compile,
        'recompute="cheap"': partial(shard_compile, recompute="cheap"),
    }
    return found | {f"{n} MiB": partial(shard_compile, memory_budget=n * MIB) for n in budgets}


def measure(workload: Workload, budgets: list[int], turns: int) -> dict[str, dict[str, Any]]:
    count_frees_on_all_threads()
    trainers, figures = {}, {}
    for name, parallelize in contenders(budgets).items():
        trainers[name] = trainer = Trainer(workload, parallelize, "cpu")
        EVERYONE.clear()  # each stands for a job of its own, with its own budget
        is_ours = not name.startswith("FSDP2")
        if is_ours:  # the models of a process share their buffers
            state_of(trainer.model, "measure").engine.group.link.pool.trim()
        for _ in range(WARM_UP_STEPS):
            trainer.step()
        peak = peak_of_step(trainer.model, trainer.optimizer, trainer.step)
        figures[name] = {"peak": peak, "predicted": is_ours and explain(trainer.model).peak_bytes}
    for turn in range(turns):
        take_turns(list(trainers.values()), turn)
    baseline = trainers["FSDP2"].history
    for name, trainer in trainers.items():
        pairs = zip(trainer.history.seconds[-turns:], baseline.seconds[-turns:], strict=True)
        figures[name]["time"] = statistics.median(ours / theirs for ours, theirs in pairs)
        figures[name]["has_same_losses"] = has_same_losses(trainer.history, baseline)
    return figures


def plot(figures: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    points = {name: (each["peak"] / MIB, each["time"]) for name, each in figures.items()}
    curve = [point for name, point in points.items() if name.endswith("MiB")]
    axes.plot(*zip(*curve, strict=True), "o-", color="#1f6feb", label="shardpass, by memory_budget")
    theirs = {name: point for name, point in points.items() if name.startswith("FSDP2")}
    for (name, point), marker in zip(theirs.items(), "s^vD", strict=True):
        axes.plot(*point, marker, color="#c2410c", label=name)
    axes.set(xlabel="Peak tensor memory of a rank, MiB", ylabel="Step time, relative to FSDP2")
    slowest = max(time for _, time in points.values())
    axes.set(
        xlim=(0, None),
        ylim=(0, 1.1 * slowest),
        title="Llama 3 8B at 1/32 of its width, padded batches, 2 CPU ranks",
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=list(BUDGETS), metavar="MIB")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="to check the benchmark itself")
    parser.add_argument("--output", type=Path, default=Path("results"))
    given = parser.parse_args(argv)
    blocks, length = (1, 32) if given.tiny else (32, 512)
    workload = Workload(partial(build, blocks), partial(batch, length), epoch=2)
    figures = Launcher().run(partial(measure, workload, given.budgets, given.turns))[0]
    rows = [
        [
            name,
            f"{f['peak'] / MIB:.1f}",
            f"{f['predicted'] / MIB:.1f}" if f["predicted"] else "",
            f"{f['time']:.2f}",
        ]
        for name, f in figures.items()
    ]
    print(markdown(["", "Peak, MiB", "Predicted", "Step time"], rows))
    given.output.mkdir(parents=True, exist_ok=True)
    (given.output / "tradeoff.json").write_text(json.dumps(figures, indent=2))
    plot(figures, given.output / "tradeoff.png")
    return int(not all(each["has_same_losses"] for each in figures.values()))


if __name__ == "__main__":
    raise SystemExit(main())
