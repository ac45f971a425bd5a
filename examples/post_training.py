"""An ordinary TRL script, which never mentions the library that shards it. Run with:

torchrun --standalone --nproc-per-node 2 -m shardpass run examples/post_training.py dpo --lora

Without `-m shardpass run` it trains under DDP, with the same losses. It needs trl and peft, and
for --four-bit bitsandbytes.
"""

import argparse

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="post_trained")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--four-bit", action="store_true", help="QLoRA; implies --lora")
parser.add_argument("--resume", metavar="CHECKPOINT")
given = parser.parse_args()

torch.manual_seed(0)
has_gpu = torch.accelerator.is_available()
loading = {"dtype": torch.float32}
if given.four_bit:
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4"
    )
model = AutoModelForCausalLM.from_pretrained(given.model, **loading)

sums = [(f"{a} plus {b} is", f" {a + b}", f" {a + b + 1}") for a in range(5) for b in range(4)]
settings = {
    "output_dir": given.output,
    "max_steps": given.steps,
    "save_steps": max(given.steps // 2, 1),
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3 if given.lora or given.four_bit else 1e-4,
    "logging_steps": 1,
    "use_cpu": not has_gpu,
    "bf16": has_gpu,
}
common = {
    "model": model,
    "processing_class": AutoTokenizer.from_pretrained(given.model),
    "peft_config": LoraConfig(task_type="CAUSAL_LM") if given.lora or given.four_bit else None,
}


def has_digits(completions, **columns):
    return [sum(map(str.isdigit, text)) / (len(text) + 1) for text in completions]


if given.method == "sft":
    data = Dataset.from_list([{"prompt": p, "completion": right} for p, right, _ in sums])
    trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), train_dataset=data, **common)
elif given.method == "dpo":
    data = Dataset.from_list([{"prompt": p, "chosen": c, "rejected": r} for p, c, r in sums])
    trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings), train_dataset=data, **common)
else:
    data = Dataset.from_list([{"prompt": prompt} for prompt, _, _ in sums])
    args = trl.GRPOConfig(num_generations=4, max_completion_length=6, **settings)
    trainer = trl.GRPOTrainer(args=args, train_dataset=data, reward_funcs=has_digits, **common)

trainer.train(given.resume)
trainer.save_model()
if trainer.is_world_process_zero():
    for log in trainer.state.log_history[:-1]:
        print(f"step {log['step']}: loss {log['loss']:.6f} norm {log['grad_norm']:.6f}")
