"""Fine-tune a causal language model on a text file. Needs transformers.

torchrun --standalone --nproc-per-node 2 examples/finetune.py book.txt --output tuned
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardpass


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch-size", type=positive, default=2, help="for each rank")
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--memory-budget", help="for each rank, such as 2GiB")
    parser.add_argument("--check", action="store_true", help="first compare with eager code")
    parser.add_argument("--explain", action="store_true", help="print the step graphs at the end")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    return parser.parse_args()


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text.")
    if not text.strip():
        sys.exit(f"{path} is empty.")
    return text


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.file)
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {arguments.model}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    longest = min(len(tokens), getattr(model.config, "max_position_embeddings", len(tokens)))
    if not 2 <= arguments.length <= longest:
        sys.exit(
            f"--length is {arguments.length}, but must lie between 2 and {longest} for this model "
            f"and the {len(tokens)} tokens of {arguments.file}."
        )
    sequences = tokens.unfold(0, arguments.length, 1)

    shardpass.shard_compile(model.train(), memory_budget=arguments.memory_budget)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=True)
    is_first = dist.get_rank() == 0
    torch.manual_seed(dist.get_rank())  # other data on each rank

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(model.device)
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    def draw() -> torch.Tensor:
        return sequences[torch.randint(len(sequences), (arguments.batch_size,))]

    if arguments.check:
        shardpass.check(model, lambda: loss_of(draw()))  # which puts the random state back
        if is_first:
            print("check passed", flush=True)

    for step in range(1, arguments.steps + 1):
        loss = loss_of(draw())
        loss.backward()
        shardpass.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        if is_first:
            print(f"step {step}: loss {total.item() / dist.get_world_size():.3f}", flush=True)

    if arguments.explain and is_first:
        print(shardpass.explain(model))
    if arguments.output:
        with shardpass.gathered(model):
            if is_first:
                model.save_pretrained(arguments.output)
                tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
