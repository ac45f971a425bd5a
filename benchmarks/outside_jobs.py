"""Jobs that others wrote, with their own defaults, under a share of FSDP2's measured peak.

python -m benchmarks.outside_jobs [sft] [dpo] [litgpt]
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from shardpass import shard_compile
from shardpass.demo.baseline import fsdp2
from shardpass.demo.launch import Launcher
from shardpass.passes.planning.budget import BudgetTooSmall

from .tables import markdown
from .tensor_memory import count_frees_on_all_threads, totals_in

MIB, STEPS = 2**20, 4
#: Llama 3.2 1B at 1/16 of its width, with 18 blocks.
_WIDTH, _MLP, _BLOCKS, _WORDS = 128, 512, 18, 8016


def post_train(trainer: str, length: int, budget: int | None) -> float:
    import accelerate
    import transformers
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    from shardpass.integrations.accelerate import enable

    words, draw = [f"w{number}" for number in range(_WORDS)], random.Random(0)
    splitter = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token=words[0], eos_token=words[1]
    )

    def text() -> str:
        return " " + " ".join(draw.choices(words[2:], k=draw.randint(length // 2, length)))

    def llama() -> Any:
        torch.manual_seed(0)
        sizes = {"hidden_size": _WIDTH, "intermediate_size": _MLP, "num_hidden_layers": _BLOCKS}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
        config = transformers.LlamaConfig(vocab_size=_WORDS, **sizes, **heads)
        model = transformers.LlamaForCausalLM(config)
        return model if budget else fsdp2(model)

    fields = ("text",) if trainer == "SFT" else ("prompt", "chosen", "rejected")
    rows = Dataset.from_list([{field: text() for field in fields} for _ in range(16 * STEPS)])
    prepare = accelerate.Accelerator.prepare_model
    if budget:
        enable(memory_budget=budget)
    else:  # Accelerate has no FSDP on CPUs, and would wrap the sharded model in DDP

        def prepare(self: Any, model: Any, *_: Any, stock: Any = prepare, **__: Any) -> Any:
            return stock(self, model, evaluation_mode=True)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(accelerate.Accelerator, "prepare_model", prepare),
    ):
        quiet = {"save_strategy": "no", "disable_tqdm": True}
        args = getattr(trl, f"{trainer}Config")(folder, max_steps=STEPS, use_cpu=True, **quiet)
        reference = {"ref_model": llama()} if trainer == "DPO" else {}
        job = getattr(trl, f"{trainer}Trainer")(
            llama(), args=args, train_dataset=rows, processing_class=tokenizer, **reference
        )
        return job.train().training_loss


def litgpt(budget: int | None) -> float:
    """The model and the step of litgpt's pretraining."""
    from litgpt.model import GPT
    from litgpt.utils import chunked_cross_entropy

    torch.manual_seed(0)
    sizes = {"n_embd": _WIDTH, "intermediate_size": _MLP, "n_layer": _BLOCKS, "block_size": 384}
    heads = {"n_head": 4, "n_query_groups": 1}
    model = GPT.from_name("Llama-3.2-1B", padded_vocab_size=_WORDS, **sizes, **heads)
    model = shard_compile(model, memory_budget=budget) if budget else fsdp2(model)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randint(_WORDS, (2, 385), generator=torch.manual_seed(dist.get_rank()))
    for _ in range(STEPS):
        logits = model(batch[:, :-1].contiguous())
        loss = chunked_cross_entropy(logits, batch[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


JOBS: dict[str, Callable[[int | None], float]] = {
    "sft": partial(post_train, "SFT", 128),
    "dpo": partial(post_train, "DPO", 32),
    "litgpt": litgpt,
}


def measure(job: str, budget: int | None) -> tuple[int, float | None]:
    """The peak since before the model was built, and the loss. Or the budget that it asks for."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    count_frees_on_all_threads()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        profiler.toggle_collection_dynamic(False, [ProfilerActivity.CPU])
        try:
            loss = JOBS[job](budget)
        except BudgetTooSmall as refusal:
            print(refusal)
            return refusal.smallest, None
    return max(totals_in(profiler)), loss


def on_ranks(job: str, budget: int | None) -> tuple[int, float | None]:
    """The highest peak, and the first rank's loss."""
    results = Launcher().run(partial(measure, job, budget))
    return max(peak for peak, _ in results), results[0][1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--share", type=float, default=0.5, help="of FSDP2's peak")
    given, rows = parser.parse_args(argv), []
    for job in given.jobs:
        theirs, their_loss = on_ranks(job, None)
        budget = int(given.share * theirs)
        ours, loss = on_ranks(job, budget)
        outcome = "refused" if loss is None else f"{loss:.4f}"
        figures = [f"{size / MIB:.1f}" for size in (theirs, budget, ours)]
        rows.append([job, *figures, f"{their_loss:.4f}", outcome])
    header = ["", "FSDP2, MiB", "Budget", "Peak, or the least that fits", "FSDP2's loss", "Loss"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
