"""The models that the benchmark trains, at full size or tiny. None keeps a cache."""

from __future__ import annotations

from functools import partial
from typing import Any

import peft
import torch
from torch import nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
    ViTConfig,
    ViTForImageClassification,
)

from shardpass.demo.training import Batch, Workload

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"

REFERENCE = {
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
}
NARROW = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
TINY_BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 88,
    "num_hidden_layers": 32,
    "num_attention_heads": 4,
}
VIT = {**REFERENCE, "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
MIXTURE = {
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_experts": 64,
    "head_dim": 32,
}
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
}
_TINY = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VOCABULARY, _IMAGE_SIZE, _CLASSES = 8192, 128, 100


def _llama(sizes: dict[str, Any]) -> nn.Module:
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def _llama_bf16(sizes: dict[str, Any]) -> nn.Module:
    return _llama(sizes).bfloat16()


def _lora(sizes: dict[str, Any]) -> nn.Module:
    base: Any = _llama(sizes)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


def _vit(sizes: dict[str, Any]) -> nn.Module:
    config = ViTConfig(image_size=_IMAGE_SIZE, patch_size=16, num_labels=_CLASSES, **sizes)
    return ViTForImageClassification(config)


def _mixture(sizes: dict[str, Any]) -> nn.Module:
    sizes = {"num_experts": 4, "moe_intermediate_size": 8, "num_key_value_heads": 2, **sizes}
    config = Qwen3MoeConfig(vocab_size=1024, num_experts_per_tok=4, use_cache=False, **sizes)
    return Qwen3MoeForCausalLM(config)


def _pretrained(sizes: dict[str, Any]) -> nn.Module:
    return LlamaForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, use_cache=False, **sizes
    )


def _text(rows: int, length: int, vocabulary: int = VOCABULARY) -> Batch:
    ids = torch.randint(vocabulary, (rows, length))
    return {"input_ids": ids, "labels": ids}


def _images(count: int) -> Batch:
    pixels = torch.randn(count, 3, _IMAGE_SIZE, _IMAGE_SIZE)
    return {"pixel_values": pixels, "labels": torch.randint(_CLASSES, (count,))}


def workloads(tiny: bool = False) -> dict[str, Workload]:
    def model(build: Any, sizes: dict[str, int]) -> partial[nn.Module]:
        return partial(build, _TINY if tiny else sizes)

    def narrow(blocks: int) -> partial[nn.Module]:
        return model(_llama, {**NARROW, "num_hidden_layers": blocks})

    workload = partial(Workload, epoch=2)
    short, long, longest = (partial(_text, *size) for size in ((1, 128), (2, 256), (4, 2048)))
    return {
        "1x128": workload(model(_llama, REFERENCE), short),
        "2x256": workload(model(_llama, REFERENCE), long),
        "deep": workload(narrow(32), short),
        "tiny-blocks": workload(model(_llama, TINY_BLOCKS), partial(_text, 1, 8)),
        "vit": workload(model(_vit, VIT), partial(_images, 4)),
        "lora": workload(model(_lora, REFERENCE), short),
        "moe": workload(model(_mixture, MIXTURE), partial(_text, 2, 384, 1024)),
        "accumulation": workload(model(_llama, REFERENCE), short, microbatches=4),
        "pretrained": workload(
            partial(_pretrained, {"num_hidden_layers": 1} if tiny else {}), short, 1e-5
        ),
        "1b": workload(model(_llama_bf16, BILLION), short if tiny else longest, 1e-5),
        "8-blocks": workload(narrow(8), short),
        "80-blocks": workload(narrow(80), short),
    }
