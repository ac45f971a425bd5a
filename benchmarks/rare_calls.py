"""What calls cost that are not the usual training step, on a small Llama.

torchrun --standalone --nproc-per-node 2 -m benchmarks.rare_calls
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from .contenders import BASELINE, CONTENDERS, LIMIT
from .workloads import NARROW

_NAMES = (LIMIT, BASELINE, "shardpass", "shardpass-ample")


def seconds_of(action: Callable[..., object], *args: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def generate(model: Any) -> None:
    prompt = torch.ones(1, 8, dtype=torch.long)
    model.generate(prompt, min_new_tokens=48, max_new_tokens=48, pad_token_id=0)


def train(model: Any, *lengths: int) -> None:
    for length in lengths:
        ids = torch.randint(512, (2, length))
        model(ids, labels=ids, use_cache=False).loss.backward()


@torch.no_grad()
def evaluate(model: Any) -> None:
    for length in range(20, 28):
        model(torch.randint(512, (2, length)), use_cache=False)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    config = LlamaConfig(vocab_size=512, num_hidden_layers=4, **NARROW)
    generate(LlamaForCausalLM(config))  # so that no contender pays for transformers' imports
    for name in _NAMES:
        model = CONTENDERS[name](LlamaForCausalLM(config))
        first, *later = (seconds_of(generate, model) for _ in range(6))
        figures = {
            "first generate": first,
            "later ones": statistics.median(later),
            "first step": seconds_of(train, model, 16),
            "8 new lengths": seconds_of(train, model, *range(17, 25)),
            "8 evaluations": seconds_of(evaluate, model),
        }
        if not dist.get_rank():
            print(name, *(f"{what} {value:.3f} s" for what, value in figures.items()), sep="; ")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
