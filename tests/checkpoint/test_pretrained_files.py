"""`load` of transformers' files, against `from_pretrained`."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers as hf
from architectures import llama, text
from ranks import on_ranks
from reference import assert_trains_alike, capture, rank
from safetensors.torch import load_file, save_file
from saved import assert_same, build, first_rank, on_meta, raises, snapshot
from torch import nn
from transformers import conversion_mapping, core_model_loading

import shardpass
from shardpass.checkpoint.conversions import converted
from shardpass.checkpoint.pickled import _Loaded
from shardpass.sharding.boxes import Box


def write(folder, model, edit=lambda weights: None, **config):
    model.save_pretrained(folder)
    with first_rank() as is_first:
        if is_first:
            weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
            edit(weights)
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
            file = folder / "config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | config))


def hollow(model):
    return on_meta(partial(type(model)._from_config, model.config))


def assert_as_from_pretrained(model, folder, **options):
    expected = type(model).from_pretrained(folder, **options)
    assert_same(snapshot(model), snapshot(expected))
    return expected


def own_head(weights):
    """It differs only in the last rank's rows."""
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] += 1


@pytest.mark.slow
@on_ranks(2)
def test_a_tied_head_with_values_of_its_own_is_untied_trains_and_resumes(tmp_path):
    write(tmp_path / "hub", source := llama(tie_word_embeddings=True), own_head)
    model = hollow(source)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with raises("holds no optimizer state.* unchanged"):
        shardpass.load(tmp_path / "hub", model, optimizer)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.is_meta
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))

    shardpass.load(tmp_path / "hub", model)
    reference = assert_as_from_pretrained(model, tmp_path / "hub").train()
    optimizers = {model: optimizer, reference: torch.optim.SGD(reference.parameters(), 0.1, 0.9)}
    assert_trains_alike(
        model, reference, lambda each, step: each(**text(step)).loss, optimizer=optimizers.get
    )
    shardpass.save(tmp_path / "run", model, optimizer)
    resumed = hollow(source)
    again = torch.optim.SGD(resumed.parameters(), 0.1, momentum=0.9)
    shardpass.load(tmp_path / "run", resumed, again)
    assert_same(snapshot(resumed, again), snapshot(model, optimizer))


@on_ranks(2)
def test_of_several_ties_only_those_that_differ_end(tmp_path):
    def edit(weights):
        weights["encoder.embed_tokens.weight"] = weights["shared.weight"].clone()
        weights["lm_head.weight"] = weights["shared.weight"] * 2

    config = hf.T5Config(vocab_size=11, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    write(tmp_path, source := hf.T5ForConditionalGeneration(config), edit)
    shardpass.load(tmp_path, model := hollow(source))
    assert_as_from_pretrained(model, tmp_path)
    assert model.shared.weight is model.encoder.embed_tokens.weight
    assert model.shared.weight is model.decoder.embed_tokens.weight


@on_ranks(2)
def test_a_tie_of_the_users_own_is_refused_if_the_values_differ(tmp_path):
    model, _ = build()
    before, state = snapshot(model), shardpass.full_state_dict(model)
    with first_rank() as is_first:
        if is_first:
            torch.save(state | {"second.weight": state["first.weight"] + 1}, tmp_path / "a.pt")
    with raises("'first.weight', 'second.weight' are one tensor in the model"):
        shardpass.load(tmp_path / "a.pt", model, strict=False)
    assert_same(snapshot(model), before)


@on_ranks(2)
def test_quantized_weights_are_never_read_without_their_scales(tmp_path):
    key = "model.layers.0.mlp.up_proj.weight"

    def quantize(scale, dtype, weights):
        weights[key] = weights[key].to(dtype)
        weights |= {scale: torch.ones(1)} if scale else {}

    def packed(weights):
        weights[key.replace("weight", "qweight")] = weights.pop(key).int()

    source = llama()
    for edit, config in (
        (partial(quantize, f"{key}_scale_inv", torch.float8_e4m3fn), {}),
        (partial(quantize, "scales.0", torch.float8_e4m3fn), {}),
        (partial(quantize, f"{key}_scale", torch.float32), {}),
        (packed, {"quantization_config": {"quant_method": "gptq"}}),
    ):
        write(tmp_path, source, edit, **config)
        for strict in (True, False):
            with raises("would be wrong without them"):
                shardpass.load(tmp_path, hollow(source), strict=strict)
    write(tmp_path, source, partial(quantize, None, torch.float8_e4m3fn))
    shardpass.load(tmp_path, model := hollow(source))
    assert_as_from_pretrained(model, tmp_path, dtype=torch.float32)


def with_older_norms(weights):
    for key in list(weights):
        older = key.replace("parametrizations.weight.original0", "weight_g")
        weights[older.replace("parametrizations.weight.original1", "weight_v")] = weights.pop(key)


@on_ranks(2)
def test_older_names_and_a_weight_that_the_file_lacks(tmp_path):
    def edit(weights):
        with_older_norms(weights)
        del weights["wav2vec2.masked_spec_embed"]

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3]}
    config = hf.Wav2Vec2Config(
        num_hidden_layers=1, num_conv_pos_embedding_groups=2, **sizes, **convolutions
    )
    write(tmp_path, source := hf.Wav2Vec2ForCTC(config), edit)
    with raises(r"lacks 'wav2vec2.masked_spec_embed'\. "):
        shardpass.load(tmp_path, model := hollow(source))
    shardpass.load(tmp_path, model, strict=False)
    ours, theirs = snapshot(model)["weights"], source.state_dict()
    drawn = ours.pop("wav2vec2.masked_spec_embed")
    assert 0 <= drawn.min() < drawn.max() <= 1
    assert_same(ours, {key: theirs[key] for key in ours})

    def normed():
        return nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))

    with_older_norms(state := dict((source := normed()).state_dict()))
    torch.save(state, tmp_path / f"{rank()}.pt")
    with first_rank():
        shardpass.load(tmp_path / "0.pt", model := on_meta(normed))
    assert_same(snapshot(model), snapshot(source))


@on_ranks(2)
def test_a_conversion_that_keeps_name_and_shape_applies_to_the_librarys_files_alone(tmp_path):
    class Permuted(hf.LlamaForCausalLM):
        pass

    names = {"source_patterns": "q_proj.weight", "target_patterns": "q_proj.weight"}
    operations = [core_model_loading.Transpose(0, 1), core_model_loading.Interleave(0)]
    converter = core_model_loading.WeightConverter(**names, operations=operations[:1])
    rope = core_model_loading.WeightConverter("k_proj.weight", "k_proj.weight", operations[1:])
    conversion_mapping.register_checkpoint_conversion_mapping("Permuted", [converter, rope], True)
    write(tmp_path / "hub", source := Permuted(llama().config))
    stored, key = (
        load_file(tmp_path / "hub/model.safetensors"),
        "model.layers.0.self_attn.{}.weight",
    )
    for name in ("q_proj", "k_proj"):
        assert not torch.equal(stored[key.format(name)], source.state_dict()[key.format(name)])
    shardpass.load(tmp_path / "hub", model := hollow(source))
    assert_as_from_pretrained(model, tmp_path / "hub")
    shardpass.save(tmp_path / "run", model)
    with first_rank() as is_first:
        if is_first:
            save_file(source.state_dict(), tmp_path / "model.safetensors")
    for path in (tmp_path / "run", tmp_path):
        shardpass.load(path, model := hollow(source))
        assert_same(snapshot(model), snapshot(source))


@pytest.mark.parametrize(
    ("convert", "reads_all"),
    [
        (lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a], dim=0)], -1), False),
        (lambda a, b: torch.stack([a, b], 1).transpose(0, 2).contiguous().chunk(2)[1], False),
        (lambda a, b: torch.cat([a[1:, 2], b[0]]), False),
        (lambda a, b: a.t().contiguous().view(4, 6), True),
        (lambda a, b: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6), True),
        (lambda a, b: a.clone().mul_(2), True),
        (lambda a, b: torch.cat([a, b + 1])[::2], True),
    ],
)
def test_any_box_of_a_converted_tensor(convert, reads_all):
    class Counted(_Loaded):
        def read_into(self, out, box):
            read.append(box.numel)
            super().read_into(out, box)

    sources, read = torch.arange(48.0).view(2, 4, 6), []
    stored = converted(
        lambda each: {"x": convert(*each)}, list(map(Counted, sources)), torch.float32
    )
    expected = convert(*sources)
    box = Box.of([1] * expected.ndim, [size - 1 for size in expected.shape])
    stored["x"].read_into(out := torch.empty(box.sizes), box)
    assert torch.equal(out, box.view(expected))
    assert sum(read) == (sources.numel() if reads_all else box.numel)


@on_ranks(2)
def test_what_transformers_keeps_in_float32_ignores_and_does_not_expect(tmp_path):
    class Careful(hf.LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ("input_layernorm",)
        _keys_to_ignore_on_load_missing = ("model.norm.weight",)

    def edit(weights):
        weights["model.layers.0.input_layernorm.weight"] += 1e-4
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(2)
        del weights["model.norm.weight"]

    write(tmp_path, source := Careful(llama().config), edit)
    model = on_meta(partial(Careful._from_config, source.config, dtype=torch.bfloat16))
    shardpass.load(tmp_path, model)
    reference = assert_as_from_pretrained(model, tmp_path, dtype=torch.bfloat16)
    with capture("eager"), torch.autocast(torch.empty(0).device.type, torch.bfloat16):
        assert model(**text(0)).loss == reference(**text(0)).loss


@on_ranks(1)
def test_the_files_of_a_folder_are_chosen_as_transformers_chooses_them(tmp_path):
    source = llama(tie_word_embeddings=True)
    source.config.save_pretrained(tmp_path)
    state = {key: value.clone() for key, value in source.state_dict().items()}
    save_file(
        {key: value.half() for key, value in state.items()}, tmp_path / "model.fp16.safetensors"
    )
    torch.save(state, tmp_path / "pytorch_model.bin")
    shardpass.load(tmp_path, model := hollow(source))
    assert_as_from_pretrained(model, tmp_path)

    own_head(state)
    save_file(state, tmp_path / "part.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {"model.norm.weight": "part.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shardpass.load(tmp_path, model := hollow(source))
    assert_same(snapshot(model)["weights"], state)


@on_ranks(1)
def test_an_adapter_needs_its_base_and_all_its_settings(tmp_path):
    def adapted(kind=peft.LoHaConfig, **options):
        return peft.get_peft_model(llama(), kind(r=2, target_modules=["q_proj"], **options))

    adapted().save_pretrained(tmp_path)
    shardpass.load(tmp_path, shardpass.shard_compile(adapted(module_dropout=0.1)))
    with raises("alpha=8, and the model's adapter 4"):
        shardpass.load(tmp_path, shardpass.shard_compile(adapted(alpha=4)))
    with raises("embed_tokens.* would stay on the meta device"):
        shardpass.load(tmp_path, on_meta(adapted))
    adapted(peft.LoraConfig, init_lora_weights="olora").save_pretrained(tmp_path)
    with raises("init_lora_weights='olora'"):
        shardpass.load(tmp_path, shardpass.shard_compile(adapted(peft.LoraConfig)))
