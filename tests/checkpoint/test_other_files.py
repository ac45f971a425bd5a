"""`load` of pickled weights and of PEFT's adapter folders."""

import io
import json

import peft
import pytest
import torch
import torch.distributed as dist
from architectures import llama, text
from frameworks import RunsCode, eagerly
from ranks import on_ranks
from reference import Stack, assert_close, assert_same_weights, rank, rows_of_this_rank
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import shardpass
from shardpass import ShardpassError


def on_first_rank(write):
    if rank() == 0:
        write()
    dist.barrier()


def seeded_llama(seed):
    torch.manual_seed(seed)
    return llama(tie_word_embeddings=True)


@pytest.mark.parametrize("form", ["one file", "several files", "before torch 1.6", "nested"])
@on_ranks(3)
def test_pickled_weights(form, tmp_path):
    reference, path = seeded_llama(0), tmp_path
    state = reference.state_dict()

    def write():
        if form == "several files":
            files = {key: f"pytorch_model-{at % 2}.bin" for at, key in enumerate(state)}
            for file in set(files.values()):
                torch.save({k: v for k, v in state.items() if files[k] == file}, tmp_path / file)
            (tmp_path / "pytorch_model.bin.index.json").write_text(
                json.dumps({"weight_map": files})
            )
        elif form == "nested":
            torch.save({"model": state, "epoch": 3}, path)
        else:
            is_zip = form == "one file"
            torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
        torch.save(RunsCode(tmp_path / "ran"), tmp_path / "training_args.bin")

    path = tmp_path / "last.pt" if form == "nested" else tmp_path
    on_first_rank(write)
    with torch.device("meta"):
        model = seeded_llama(1)
    shardpass.shard_compile(model)
    if form == "before torch 1.6" and torch.__version__ >= "2.16":
        with pytest.raises(ShardpassError, match=r"format from before torch 1\.6"):
            shardpass.load(path, model)
        return
    shardpass.load(path, model)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_pickle_that_is_not_plain_weights_is_refused(tmp_path):
    model, file = shardpass.shard_compile(Stack(1)), tmp_path / "pytorch_model.bin"
    torch.save(rows_of_this_rank(model), shards := io.BytesIO())
    for write, message in (
        (lambda: torch.save({"head.weight": RunsCode(tmp_path / "ran")}, file), "could run code"),
        (lambda: torch.save([1], file), "holds no state_dict"),
        (lambda: file.write_bytes(shards.getvalue()), "one rank saves its shards"),
        (lambda: file.write_bytes(file.read_bytes()[:200]), "Download or copy it again"),
        (lambda: file.write_bytes(b""), "Download or copy it again"),
    ):
        on_first_rank(write)
        with pytest.raises(ShardpassError, match=message):
            shardpass.load(tmp_path, model)
    assert not (tmp_path / "ran").exists()


def adapted(kind, seed, **changes):
    base = seeded_llama(0)
    torch.manual_seed(seed)
    if kind == "prompts":
        config = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
        return peft.get_peft_model(base, config)
    config = peft.LoraConfig(r=3, init_lora_weights=False, modules_to_save=["norm"], **changes)
    if kind == "injected":
        base.add_adapter(config)
    model = base if kind == "injected" else peft.get_peft_model(base, config)
    for param in (param for param in model.parameters() if param.requires_grad):
        torch.nn.init.normal_(param)
    return model


@pytest.mark.parametrize("kind", ["lora", "injected", "prompts", "pickled"])
@on_ranks(2)
@eagerly()
def test_an_adapter_folder_fills_the_adapter_alone(kind, tmp_path):
    reference, model = adapted(kind, 1), shardpass.shard_compile(adapted(kind, 2))
    if kind == "injected":  # transformers has all ranks meet in there
        reference.save_pretrained(tmp_path)
    settings = {"safe_serialization": kind != "pickled"}
    on_first_rank(lambda: kind == "injected" or reference.save_pretrained(tmp_path, **settings))
    shardpass.load(tmp_path, model)
    assert_close(model(**text(0)).logits, reference(**text(0)).logits)


@on_ranks(2)
def test_an_adapter_for_another_model_is_refused(tmp_path):
    on_first_rank(lambda: adapted("lora", 1).save_pretrained(tmp_path))
    for model, message in (
        (seeded_llama(0), "get_peft_model"),
        (adapted("lora", 1, lora_alpha=3), "lora_alpha=8"),
        (adapted("lora", 1, target_modules=["q_proj", "v_proj", "o_proj"]), "lacks .*o_proj"),
    ):
        with pytest.raises(ShardpassError, match=message):
            shardpass.load(tmp_path, shardpass.shard_compile(model))


@pytest.mark.parametrize("bits", [4, 8])
@on_ranks(2)
@eagerly()
def test_bitsandbytes_layers_compute_with_what_was_loaded(bits, tmp_path):
    def quantized(seed):
        seeded_llama(seed).save_pretrained(tmp_path / str(seed))
        dist.barrier()
        config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
        folder = tmp_path / str(seed)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).train()

    first, second, model = (shardpass.shard_compile(quantized(seed)) for seed in range(3))
    for source in (first, second):  # before the model's first call, and after it
        shardpass.save(tmp_path / "run", source)
        shardpass.load(tmp_path / "run", model)
        assert_close(model(**text(0)).logits, source(**text(0)).logits)


@on_ranks(1)
def test_a_weight_in_another_form_is_never_skipped(tmp_path):
    plain, normed = Stack(1), Stack(1)
    torch.nn.utils.parametrizations.spectral_norm(normed.head)
    for name, model in (("plain", plain), ("normed", normed)):
        torch.save(model.state_dict(), tmp_path / f"{name}.pt")
    for name, model in (("plain", normed), ("normed", plain)):
        with pytest.raises(ShardpassError, match="that weight in another form"):
            shardpass.load(tmp_path / f"{name}.pt", shardpass.shard_compile(model), strict=False)
