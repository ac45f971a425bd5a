"""The predicted peak against what the allocator saw."""

import json

import pytest
import torch
import transformers as hf
from ranks import on_ranks, slow
from reference import BreakingBlock, Stack, data, rank, tokens
from tensor_memory import Regression, measure_training
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass
from benchmarks.tensor_memory import pooled_bytes
from shardpass.passes.estimates.memory import pool_bytes

VOCABULARY = 500
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def text():
    ids = tokens(VOCABULARY, 4, 48)
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": data(16, 3, 64, 64), "labels": tokens(5, 16)}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **SIZES))


def gpt2():
    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 48}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes))


def vit():
    config = hf.ViTConfig(image_size=64, patch_size=16, num_labels=5, **SIZES)
    return hf.ViTForImageClassification(config)


def resnet():
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [2, 1]}
    config = hf.ResNetConfig(num_labels=5, layer_type="basic", **sizes)
    return hf.ResNetForImageClassification(config)


CASES = {
    "llama": (llama, text),
    "gpt2": (gpt2, text),
    "vit": (vit, images),
    "resnet": (resnet, images),
}


def assert_predicted(model, measured, label):
    report = shardpass.explain(model)
    if rank() == 0:  # for `pytest -s`, which is where the figures in the docs come from
        print(f"\n{label}: predicted {report.peak_bytes}, measured {measured}")
    assert report.peak_bytes == pytest.approx(measured, rel=0.1)
    assert report.memory.gathered == pytest.approx(pooled_bytes(model), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", slow("vit"), slow("resnet")])
@on_ranks(2)
def test_peak_is_within_a_tenth_of_the_measured_one(name):
    build, batch = CASES[name]
    model = shardpass.shard_compile(build())
    assert_predicted(model, measure_training(model, lambda m: m(**batch())), name)


@pytest.mark.slow
@on_ranks(3)
def test_prediction_follows_the_sizes_of_the_call_and_accumulation():
    model = shardpass.shard_compile(Regression(depth=4, width=256))
    for rows, microbatches in [(8, 1), (16, 2), (900, 1)]:
        measured = measure_training(model, lambda m, n=rows: m(data(n, 256)), microbatches)
        assert_predicted(model, measured, f"mlp, {microbatches} x {rows} rows")
    assert model._shardpass.compiler.captures == 2  # so the last two shared a symbolic graph


@on_ranks(2)
def test_prediction_spans_a_model_that_is_captured_block_by_block():
    model = shardpass.shard_compile(Regression(depth=18, width=192))
    measured = measure_training(model, lambda m: m(data(256, 192)))
    assert not shardpass.explain(model).is_fully_captured
    assert_predicted(model, measured, "mlp, 18 blocks")


@on_ranks(2)
def test_prediction_knows_mixed_precision():
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = shardpass.shard_compile(Regression(depth=4, width=256), mixed_precision=precision)
    assert_predicted(model, measure_training(model, lambda m: m(data(128, 256))), "mlp, bf16")


@on_ranks(2)
def test_example_inputs_predict_what_the_real_call_reports():
    model = shardpass.shard_compile(Regression(depth=3, width=32))
    before = shardpass.explain(model, args=(data(50, 32),))
    model(data(50, 32)).backward()
    after = shardpass.explain(model)
    assert before.memory == after.memory
    assert after.is_fully_captured
    assert "Predicted peak" in str(after)
    assert json.loads(after.to_json())["peak_bytes"] == after.peak_bytes


@on_ranks(2)
def test_frozen_weights_and_optimizer_slots_count():
    model = Stack(width=8)
    model.blocks.requires_grad_(False)
    shardpass.shard_compile(model, optimizer_slots=3)
    head = sum(p.to_local().nbytes for p in model.head.parameters())
    assert shardpass.explain(model).memory.optimizer == 3 * head


@on_ranks(2)
def test_a_call_with_eager_regions_says_what_is_not_counted():
    model = shardpass.shard_compile(Stack(block=BreakingBlock))
    model(torch.ones(2, 7)).sum().backward()
    report = shardpass.explain(model)
    assert not report.is_fully_captured
    assert "not counted" in str(report)
    assert report.memory.activations > 0


def test_pool_outgrows_its_buffers_instead_of_adding_some():
    assert pool_bytes([("a", 10), ("a", 0), ("b", 30), ("b", 0)]) == 30
    assert pool_bytes([("a", 10), ("b", 30), ("a", 0), ("c", 20), ("b", 0), ("c", 0)]) == 50
