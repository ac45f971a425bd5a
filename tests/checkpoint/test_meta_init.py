"""Models that start on the meta device: random values, safetensors and Hugging Face folders."""

import json
import os
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from ranks import on_ranks, pool
from reference import WIDTH, assert_close, data, rank, whole
from safetensors.torch import load_file, save_file
from saved import (
    Awkward,
    assert_same,
    build,
    first_rank,
    on_meta,
    raises,
    snapshot,
    tensor_parallel,
    unsharded,
)
from torch import nn

import shardpass
from shardpass.checkpoint import placeholders, safetensors_format
from shardpass.sharding import boxes


def materialized(seed=0, layout="fsdp"):
    model, before = on_meta(layout=layout), torch.get_rng_state()
    assert shardpass.materialize(model, seed=seed) is model
    assert torch.equal(torch.get_rng_state(), before)
    assert model.first.weight is model.second.weight
    assert not model.first.bias.requires_grad and model.first.weight.requires_grad
    assert model.table.tolist() == list(range(WIDTH))
    return {name: value.tolist() for name, value in snapshot(model)["weights"].items()}


def test_values_depend_on_the_seed_alone():
    (expected,) = pool(1).run(materialized)
    assert pool(3).run(materialized) == [expected] * 3
    for layout in ("hsdp", "fsdp+tp"):
        assert pool(4).run(materialized, layout=layout) == [expected] * 4
    assert pool(1).run(materialized, seed=1) != [expected]
    rows = [tuple(row) for name in ("first", "block.up") for row in expected[f"{name}.weight"]]
    assert len(set(rows)) == len(rows)


@on_ranks(2)
def test_a_model_on_meta_refuses_to_run_and_trains_once_materialized():
    model, seen = on_meta(), []
    model.table = torch.arange(float(WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.scale.register_hook(lambda grad: seen.append("hook"))
    model.scale.register_post_accumulate_grad_hook(lambda param: seen.append(param.label))
    model.scale.label = "attribute"
    with raises("still on the meta device"):
        model(data(4, WIDTH))
    shardpass.explain(model, (data(4, WIDTH),))
    shardpass.materialize(model)
    reference = Awkward()
    reference.load_state_dict(snapshot(model)["weights"])
    output = model(data(4, WIDTH))
    assert_close(output, reference(data(4, WIDTH)))
    output.sum().backward()
    optimizer.step()
    assert seen == ["hook", "attribute"]
    assert whole(model.scale) != 1.5


def stock_layers():
    return nn.Sequential(
        nn.Embedding(9, 4, padding_idx=7),
        nn.LSTM(4, 4),
        nn.BatchNorm1d(4),
        nn.Transformer(4, 2, 1, 1, 8, batch_first=True),
    )


@on_ranks(2)
def test_init_sees_whole_tensors_also_of_children():
    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.orthogonal_(module.weight)
            module.bias.data = torch.arange(float(module.out_features))
        elif isinstance(module, nn.Sequential):
            row = module[0].weight.data[8]
            for param in module[1].parameters():
                param.div_(param.norm())
            row.fill_(2)
            module[2].weight = nn.Parameter(torch.full((4,), 3.0))

    model = on_meta(stock_layers)
    with mock.patch.object(placeholders, "_UNSHARDED_BYTES", 0):
        shardpass.materialize(model, init, seed=5)

    with torch.device("cpu"):  # whose generator `materialize` draws from, on any device
        expected, seen = stock_layers(), []
    expected.apply(seen.append)
    torch.manual_seed(5)
    with torch.no_grad(), torch.device("cpu"):
        for module in seen:
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", int))()
            init(module)
    assert_same(snapshot(model), snapshot(expected))


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.register_buffer("positions", torch.arange(3), persistent=False)
        self.mask = torch.ones(3, dtype=torch.bool)


@on_ranks(2)
def test_tensors_that_nothing_sets_are_refused_by_name(tmp_path):
    def init(module):
        if isinstance(module, Bare):
            module.gain.fill_(1)
            module.positions, module.mask = torch.arange(3), torch.ones(3, dtype=torch.bool)

    model = on_meta(Bare)
    with raises("Nothing gave values to 'gain', 'mask', 'positions'.* unchanged"):
        shardpass.materialize(model)
    shardpass.save(tmp_path, build(make=Bare)[0])
    with raises("do not hold 'mask', 'positions'"):
        shardpass.load(tmp_path, model)
    with raises("on rank 1: ZeroDivisionError"):
        shardpass.materialize(model, lambda module: 1 / 0 if rank() else init(module))
    with raises("The ranks differ in the seed"):
        shardpass.materialize(model, init, seed=rank())
    assert all(param.is_meta for param in model.parameters())
    shardpass.materialize(model, init)
    assert model.positions.tolist() == [0, 1, 2] and model.mask.all()
    with raises("No tensor of this model is on the meta device"):
        shardpass.materialize(model, init)


@on_ranks(2)
def test_tensors_that_have_values_keep_them():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, device="meta"))
    before = model[0].weight.detach().clone()
    shardpass.shard_compile(model)
    shardpass.materialize(model, lambda m: [nn.init.ones_(p) for p in m.parameters()])
    assert torch.equal(whole(model[0].weight), before)
    assert whole(model[1].weight).eq(1).all()


@on_ranks(3)
def test_each_rank_reads_only_its_rows_of_a_safetensors_file(tmp_path):
    reference, _ = build(shard=unsharded)
    weights = reference.state_dict()
    del weights["first.weight"]  # the format holds a tied weight once
    weights["head.weight"] = weights["head.weight"].bfloat16()
    with first_rank() as is_first:
        if is_first:
            save_file(weights, tmp_path / "weights.safetensors")
    model = on_meta()
    reads = mock.patch.object(safetensors_format, "_bytes_of", wraps=safetensors_format._bytes_of)
    with reads as read, mock.patch.object(boxes, "PIECE_BYTES", 64):
        assert shardpass.load(tmp_path / "weights.safetensors", model) is None
    own = sum(param.to_local().numel() for param in model.parameters()) + model.count.numel()
    assert sum(call.args[0].numel() for call in read.call_args_list) == own
    reference.load_state_dict(weights, strict=False)
    assert_same(snapshot(model), snapshot(reference))


def test_a_safetensors_file_may_exceed_the_hosts_memory(tmp_path):
    file, side = tmp_path / "sparse.safetensors", 2**19
    entry = {"dtype": "U8", "shape": [side, side], "data_offsets": [0, side**2]}
    header = json.dumps({"weight": entry}).encode()
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.seek(side**2 - 1, os.SEEK_CUR)
        stream.write(b"\7")
    corner, stored = torch.ones(1, 2, dtype=torch.uint8), safetensors_format.open_file(file)
    stored.tree["weight"].read_into(corner, boxes.Box((side - 1, side - 2), (1, 2)))
    file.unlink()
    assert corner.tolist() == [[0, 7]]


@on_ranks(4)
def test_uneven_tensor_parallel_shards_get_the_rows_that_sharding_gives_them(tmp_path):
    for hidden in (1, 3, 5, 6):
        make, file = partial(Awkward, hidden=hidden), tmp_path / f"{hidden}.safetensors"
        weights = snapshot(build(make=make, shard=unsharded)[0])["weights"]
        with first_rank() as is_first:
            if is_first:
                save_file(weights, file)
        model, (expected, _) = on_meta(make, "fsdp+tp"), build(make=make, shard=tensor_parallel)
        shardpass.load(file, model)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            assert torch.equal(ours.to_local(), theirs.to_local())


def language_model(cls=transformers.LlamaForCausalLM, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    options = {"tie_word_embeddings": True, "num_key_value_heads": 2, **sizes, **options}
    return cls(cls.config_class(vocab_size=11, num_hidden_layers=1, **options))


def assert_same_model(model, reference):
    assert_same(snapshot(model), snapshot(reference))
    assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))


@on_ranks(2)
def test_hugging_face_folders(tmp_path):
    reference = language_model()
    with first_rank():
        reference.save_pretrained(tmp_path / "split", max_shard_size=1000)
        reference.model.save_pretrained(tmp_path / "base")
    for folder in ("split", "base"):
        model = on_meta(language_model)
        shardpass.load(tmp_path / folder, model)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same_model(model, reference)

    index = tmp_path / "split" / "model.safetensors.index.json"
    last = index.with_name(max(json.loads(index.read_text())["weight_map"].values()))
    for damage, message in (
        (lambda: os.truncate(last, last.stat().st_size - 1), f"{last.name} is truncated"),
        (lambda: last.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda: last.write_bytes(bytes([2, *[0] * 7]) + b"{["), f"{last.name} is .* damaged"),
        (lambda: torch.save({}, last), "looks like torch.save's"),
        (last.unlink, f"{last.name}, which .* is missing"),
        (lambda: index.write_text("{"), "index.json is not JSON"),
        (index.unlink, "no model.safetensors.index.json"),
    ):
        with first_rank() as is_first:
            if is_first:
                damage()
        with raises(message):
            shardpass.load(tmp_path / "split", model)


@on_ranks(3)
def test_a_hugging_face_folder_with_experts_stored_apart(tmp_path):
    make = partial(language_model, transformers.MixtralForCausalLM, num_local_experts=4)
    reference = make()
    with first_rank():
        reference.save_pretrained(tmp_path)
    assert not load_file(tmp_path / "model.safetensors").keys() <= reference.state_dict().keys()
    model = on_meta(make)
    shardpass.load(tmp_path, model)
    assert_same_model(model, reference)


def with_adapters():
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["lm_head", "norm"])
    return peft.get_peft_model(language_model(), config)


@pytest.mark.parametrize("is_materialized", [False, True])
@on_ranks(1)
def test_a_base_models_folder_fills_a_model_with_adapters(is_materialized, tmp_path):
    reference = language_model()
    reference.save_pretrained(tmp_path)
    model = on_meta(with_adapters)
    if is_materialized:
        shardpass.materialize(model)
    with pytest.warns(match=r"not loaded: '[^']*lora_A[^']*', '[^']*lora_B[^']*'\.$"):
        shardpass.load(tmp_path, model, strict=False)
    with shardpass.gathered(model):
        assert_same_model(model.merge_and_unload(), reference)


@on_ranks(2)
def test_a_transformers_model_gets_its_own_initialization():
    model = shardpass.materialize(on_meta(partial(language_model, initializer_range=1e-3)))
    weights = snapshot(model)["weights"]
    assert 5e-4 < weights["model.layers.0.mlp.up_proj.weight"].std() < 2e-3
    assert weights["model.norm.weight"].eq(1).all()
    assert_same(dict(model.named_buffers()), dict(language_model().named_buffers()))
