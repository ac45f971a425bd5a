"""What the ranks run for the device report. Each function returns figures by name."""

from __future__ import annotations

import copy
import gc
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass
from shardpass.demo.baseline import blocks_of, fsdp2
from shardpass.demo.measure import WARM_UP_STEPS
from shardpass.demo.training import Batch, Parallelize, Trainer, Workload

from .tensor_memory import peak_of_step

Figures = dict[str, Any]

_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
#: Of a gradient's norm. Kernels on a GPU add in any order, which bf16 shows.
_TOLERANCE, _BF16_TOLERANCE = 1e-4, 2e-2
_TIMED_STEPS = 5


@dataclass(frozen=True)
class Size:
    hidden: int
    intermediate: int
    heads: int
    vocabulary: int
    length: int

    def model(self, layers: int, is_mixture: bool = False, **changes: Any) -> nn.Module:
        import transformers as hf  # only in the ranks, since it may start the device

        config: Any = partial(hf.LlamaConfig, intermediate_size=self.intermediate)
        if is_mixture:
            experts = {"num_local_experts": 2 * dist.get_world_size()}
            config = partial(hf.MixtralConfig, **config.keywords, **experts)
        sizes = {"num_attention_heads": self.heads, "num_key_value_heads": self.heads // 4}
        sizes |= {"hidden_size": self.hidden, "vocab_size": self.vocabulary}
        return hf.AutoModelForCausalLM.from_config(
            config(num_hidden_layers=layers, use_cache=False, **sizes, **changes)
        ).train()

    def text(self, rows: int, varies: bool = False) -> Batch:
        length = int(torch.randint(self.length // 2, self.length, ())) if varies else self.length
        ids = torch.randint(self.vocabulary, (rows, length))
        return {"input_ids": ids, "labels": ids}

    def filling(self, memory: int, ranks: int) -> tuple[int, int]:
        """The layers, and rows for each rank, with which FSDP2 takes most of that memory."""
        ends = 2 * self.vocabulary * self.hidden
        layer = 2.5 * self.hidden**2 + 3 * self.hidden * self.intermediate
        # AdamW in fp32 takes 16 bytes for a weight, and each rank first builds all at 4 bytes.
        weights = min(0.4 * memory * ranks / 16, 0.5 * memory / 4)
        layers = int(min(max((weights - ends) // layer, 1), 32))
        left = 0.75 * memory - 16 * (ends + layers * layer) / ranks
        token = layers * (24 * self.hidden + 8 * self.intermediate) + 14 * self.vocabulary
        return layers, int(max(left // (token * self.length), 1))


#: The large one has the widths of Mistral 7B.
TINY, SMALL, LARGE = (
    Size(32, 48, 4, 64, 16),
    Size(256, 704, 4, 1024, 256),
    Size(4096, 14336, 32, 32000, 2048),
)


def _over_ranks(value: float, operation: Any = dist.ReduceOp.MAX) -> float:
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64), operation)
    return total.item()


def describe(device: str) -> Figures:
    figures = {"torch": torch.__version__, "backends": dist.get_backend_config()}
    dist.all_reduce(count := torch.ones(1, device=device))
    if device != "cpu":
        figures["device"] = torch.get_device_module(device).get_device_name()
        figures["memory_bytes"] = torch.accelerator.get_memory_info()[1]
    return {**figures, "ranks": int(count)}


def numbers(device: str, size: Size, is_narrow: bool = False, **options: Any) -> Figures:
    """Gradients beside an unsharded copy's, averaged over ranks that have other data."""
    torch.manual_seed(0)
    has_experts, is_tight = "expert_parallel" in options, options.get("memory_budget") == 1
    layers = 1 if size == TINY else 4
    model = size.model(layers, has_experts, attention_dropout=0.1 * is_narrow).to(device)
    reference = copy.deepcopy(model)

    def backward(model: nn.Module, step: int) -> None:
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = {name: value.to(device) for name, value in size.text(4).items()}
        with torch.autocast(device, torch.bfloat16, enabled=is_narrow):
            loss = model(**batch).loss
        loss.backward()

    # A call that runs in pieces can be refused again, when its plan is known.
    while is_tight:
        try:
            probe = shardpass.shard_compile(copy.deepcopy(model), **options)
            for step in range(2):
                backward(probe, step)
            break
        except shardpass.ShardpassError as refusal:
            if getattr(refusal, "smallest", 0) <= options["memory_budget"]:
                raise
            options["memory_budget"] = vars(refusal)["smallest"]
    shardpass.shard_compile(model, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
    errors = []
    for step in range(3):
        backward(model, step)
        backward(reference, step)
        errors += map(_error, model.parameters(), reference.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    worst = _over_ranks(max(errors))
    tolerance = _BF16_TOLERANCE if is_narrow else _TOLERANCE
    fault = "" if worst <= tolerance else f"The error is above {tolerance:g}."
    return {"largest_gradient_error": worst, "fault": fault}


def _error(ours: Any, theirs: Any) -> float:
    """It also leaves the average in the reference's gradient."""
    dist.all_reduce(theirs.grad)
    expected: Tensor = theirs.grad.div_(dist.get_world_size())
    difference = ours.grad.full_tensor().to(expected) - expected
    return (difference.norm() / (expected.norm() + 1e-12)).nan_to_num(torch.inf).item()


def _train(
    device: str, size: Size, parallelize: Parallelize, is_oversized: bool = False
) -> tuple[Trainer, Figures]:
    layers, rows = 2, 2
    if size != TINY:
        memory = int(_over_ranks(torch.accelerator.get_memory_info()[1], dist.ReduceOp.MIN))
        ranks = dist.get_world_size()
        layers, rows = size.filling(memory // -(-ranks // torch.accelerator.device_count()), ranks)
    rows *= 3 if is_oversized else 1
    workload = Workload(partial(size.model, layers), partial(size.text, rows, is_oversized), 1e-5)
    trainer = Trainer(workload, parallelize, device)
    if device != "cpu":  # leave out the unsharded model that each rank has built
        gc.collect()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    for _ in range(WARM_UP_STEPS + _TIMED_STEPS):
        trainer.step()
    seconds = trainer.history.seconds
    figures = {
        "layers": layers,
        "batch": f"{rows}x{size.length}",
        "first_step_seconds": seconds[0],
        "step_seconds": statistics.median(seconds[WARM_UP_STEPS:]),
    }
    if device == "cpu":
        memory_figures = {
            "peak_bytes": peak_of_step(trainer.model, trainer.optimizer, trainer.step)
        }
    else:
        memory_figures = {
            "peak_bytes": torch.accelerator.max_memory_allocated(),
            "reserved_bytes": torch.accelerator.max_memory_reserved(),
            "allocator_retries": torch.accelerator.memory_stats().get("num_alloc_retries", 0),
        }
    figures |= {name: int(_over_ranks(value)) for name, value in memory_figures.items()}
    return trainer, {**figures, "losses": trainer.history.losses}


def with_fsdp2(device: str, size: Size, backend: str) -> Figures:
    def parallelize(model: nn.Module) -> nn.Module:
        if backend != "eager":
            for block in blocks_of(model):
                block.compile(backend=backend)
        return fsdp2(model, mp_policy=_BF16)

    return _train(device, size, parallelize)[1]


def with_shardpass(device: str, size: Size, is_oversized: bool = False, **options: Any) -> Figures:
    """An oversized batch has three times the rows, and another length in each step."""
    parallelize = partial(shardpass.shard_compile, mixed_precision=_BF16, **options)
    trainer, figures = _train(device, size, parallelize, is_oversized)
    report = shardpass.explain(trainer.model)
    figures |= {"budget_bytes": report.memory_budget, "predicted_bytes": report.peak_bytes}
    is_over = figures["peak_bytes"] > report.memory_budget
    return {**figures, "fault": "The peak is above the budget." if is_over else ""}
