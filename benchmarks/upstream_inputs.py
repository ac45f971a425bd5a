"""Tiny models and data for `upstream`, under the names that its scripts ask the Hub for."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import diffusers
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(60))]
SIZES: dict[str, Any] = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


def write_all(folder: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    _write_language_models(folder)
    _write_diffusion_models(folder)
    _write_texts(folder)
    _write_images(folder / "images")


def _write_language_models(folder: Path) -> None:
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **special)
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
    for name, model in {
        "bert-base-cased": hf.BertModel(hf.BertConfig(**SIZES)),
        "llama": llama,
        "HuggingFaceTB/SmolLM-360M": llama,
        "reward": hf.LlamaForSequenceClassification(hf.LlamaConfig(**SIZES, num_labels=1)),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def _write_diffusion_models(folder: Path) -> None:
    small: dict[str, Any] = {
        "block_out_channels": (8,),
        "layers_per_block": 1,
        "norm_num_groups": 2,
    }
    plain = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    diffusers.UNet2DModel(8, **small, **plain, attention_head_dim=4).save_config(folder / "unet")
    crossed = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    letters = [*ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase)]
    vocabulary = {
        word: at for at, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])
    }
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**small, sample_size=8),
        hf.CLIPTextModel(hf.CLIPTextConfig(**SIZES, bos_token_id=0, eos_token_id=1)),
        hf.CLIPTokenizer(vocabulary, [], model_max_length=8),
        diffusers.UNet2DConditionModel(
            8, **small, **crossed, mid_block_type=None, cross_attention_dim=16, attention_head_dim=2
        ),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "stable")


def _sentence() -> str:
    return " ".join(random.choices(WORDS[4:], k=6))


def _write_texts(folder: Path) -> None:
    def table(name: str, config: str, splits: Mapping[str, int], **columns: Any) -> None:
        _write_table(folder / name, config, splits, columns)

    def texts(*names: str) -> dict[str, Callable[[], str]]:
        return dict.fromkeys(names, _sentence)

    two = texts("sentence1", "sentence2")
    for name in ("glue", "nyu-mll/glue"):
        labels = {"label": lambda: random.randrange(2), "idx": lambda: 0}
        table(name, "mrpc", {"train": 64, "validation": 16}, **two, **labels)
    table("Salesforce/wikitext", "wikitext-2-v1", {"train": 500, "validation": 64}, **texts("text"))
    table("instructions", "default", {"train": 16}, **texts("instruction", "output", "text"))
    table("pairs", "default", {"train": 16}, **texts("chosen", "rejected"))
    table("prompts", "default", {"train": 16}, **texts("prompt"))
    triplets = texts("anchor", "positive", "negative")
    table("sentence-transformers/all-nli", "triplet", {"train": 10_000, "dev": 1000}, **triplets)
    scored = {"validation": 16, "test": 16}
    table("sentence-transformers/stsb", "default", scored, **two, score=random.random)


def _write_table(
    folder: Path, config: str, splits: Mapping[str, int], columns: Mapping[str, Callable[[], Any]]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in splits.items():
        rows = ({name: make() for name, make in columns.items()} for _ in range(count))
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    configs = json.dumps([{"config_name": config, "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")


def _write_images(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    rows = [
        {"file_name": f"{number}.png", "text": f"a {ascii_lowercase[number]}"}
        for number in range(8)
    ]
    for row in rows:
        Image.frombytes("RGB", (8, 8), random.randbytes(192)).save(folder / row["file_name"])
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
