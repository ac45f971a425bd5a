"""LoRA on a frozen, quantized base, against the same model unsharded."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import text
from frameworks import as_under_torchrun, eagerly, tiny_model_folder
from ranks import on_ranks, slow
from reference import Stack, assert_close, average_gradients, capture, data, rank
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass
from shardpass import ShardpassError
from shardpass.integrations.transformers import ShardpassTrainer


def qlora(folder, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, **settings}
    config = hf.BitsAndBytesConfig(**settings)
    base = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    for module in base.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # that kernel rounds to bf16
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def assert_same_step(model, reference, run):
    losses = [run(each) for each in (model, reference)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    average_gradients(nn.ParameterList(trainable(reference)))
    for ours, theirs in zip(trainable(model), trainable(reference), strict=True):
        assert_close(ours.grad, theirs.grad)


def assert_same_logits(model, reference):
    with torch.no_grad():
        assert_close(*(each.eval()(**text(0)).logits for each in (model, reference)))


@on_ranks(3)
@eagerly()
def test_a_four_bit_job_trains_evaluates_merges_and_saves(tmp_path):
    folder = tiny_model_folder(tmp_path / "base")
    model, reference = qlora(folder), qlora(folder)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj.base_layer
    layer.support_avx512bf16_for_cpu = True
    layer.weight.quant_state.absmax += rank()  # all ranks start from the first one's values
    shardpass.shard_compile(model)
    assert layer.weight.to_local().nbytes <= 64 * 64 / 2 / 3 + 1
    assert_same_step(model, reference, lambda each: each(**text(0)).loss)
    assert_same_logits(model, reference)
    with shardpass.gathered(model):
        assert_same_logits(model, reference)

    merged, expected = model.merge_and_unload(), reference.merge_and_unload()
    assert torch.equal(layer.weight.full_tensor(), expected.model.layers[0].self_attn.q_proj.weight)
    assert_same_logits(merged, expected)
    merged.save_pretrained(tmp_path / "merged")
    opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for module in opened.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False
    assert_same_logits(opened, expected)


@on_ranks(2)
@eagerly()
def test_a_checkpoint_brings_back_the_scales(tmp_path):
    folder = tiny_model_folder(tmp_path / "base")
    model, other = (shardpass.shard_compile(qlora(folder)) for _ in range(2))
    shardpass.save(tmp_path / "run", model)
    state = other.get_base_model().model.layers[0].mlp.up_proj.weight.quant_state
    state.offset *= 2
    state.absmax.zero_()
    shardpass.load(tmp_path / "run", other)
    assert_same_logits(other, model)


@on_ranks(2)
def test_codes_in_floating_point_storage_are_never_rounded(tmp_path):
    model = qlora(tiny_model_folder(tmp_path), bnb_4bit_quant_storage=torch.float32)
    with pytest.raises(ShardpassError, match="Leave out bnb_4bit_quant_storage"):
        shardpass.shard_compile(model, mixed_precision=MixedPrecisionPolicy(torch.bfloat16))


@on_ranks(2)
@eagerly()
def test_llm_int8_weights(tmp_path):
    folder = tiny_model_folder(tmp_path)
    model, reference = (qlora(folder, load_in_4bit=False, load_in_8bit=True) for _ in range(2))
    shardpass.shard_compile(model)
    for step in range(2):
        assert_same_step(model, reference, lambda each, step=step: each(**text(step)).loss)


class Nf4Linear(nn.Linear):
    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(x, self.weight) + self.bias


def with_torchao(kind):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

    torch.manual_seed(0)
    model = Stack(depth=2, width=60)
    for layer in (block.up for block in model.blocks):
        if kind == "int8":
            quantize_(layer, Int8WeightOnlyConfig())
        else:
            layer.__class__ = Nf4Linear
            layer.weight = nn.Parameter(to_nf4(layer.weight.data, 16, 4), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("int8", "graph"), ("nf4", "graph"), slow("int8", "eager"), slow("nf4", "eager")],
)
@on_ranks(3)
def test_torchao_weights(kind, mode, tmp_path):
    model, reference = with_torchao(kind), with_torchao(kind)
    shardpass.shard_compile(model)
    integers = [p for p in model.blocks[0].up.parameters() if not p.is_floating_point()]
    assert 0 < sum(p.to_local().nbytes for p in integers) < 60 * 64 * 0.4
    with capture(mode):
        for step in range(3):
            x = data(4, 60, step=step)
            assert_same_step(model, reference, lambda each, x=x: each(x).square().mean())
            model.zero_grad()
            reference.zero_grad()

    shardpass.save(tmp_path, model)
    with torch.no_grad():
        integers[0].zero_()
    shardpass.load(tmp_path, model)
    if state := shardpass.full_state_dict(model):
        assert state.keys() == reference.state_dict().keys()
        opened = with_torchao(kind)
        opened.load_state_dict(state, assign=True)
        assert_close(opened(x), reference(x))
    dist.barrier()


@on_ranks(2)
def test_a_refused_model_keeps_its_quantized_weights():
    model = with_torchao("int8")
    before = dict(model.named_parameters())
    for options in ({"policy": "absent"}, {"recompute": bool(rank())}):
        with pytest.raises(ShardpassError):
            shardpass.shard_compile(model, **options)
        assert list(map(id, model.parameters())) == list(map(id, before.values()))
    assert type(model.blocks[0].up) is nn.Linear and model(data(1, 60)).isfinite().all()


@on_ranks(2)
@eagerly()
def test_lora_on_torchao_weights_trains_under_a_trainer_and_merges(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    folder, models = tiny_model_folder(tmp_path / "base"), []
    for kind in (ShardpassTrainer, hf.Trainer):
        config = hf.TorchAoConfig(Int8WeightOnlyConfig())
        base = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
        args = hf.TrainingArguments(tmp_path, use_cpu=True, max_steps=2, save_strategy="no")
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).view(16, 3)]
        if kind is hf.Trainer:  # DDP cannot broadcast them
            frozen = [name for name, param in model.named_parameters() if not param.requires_grad]
            model._ddp_params_and_buffers_to_ignore = frozen
        with as_under_torchrun():
            kind(model, args, train_dataset=rows).train()
        models.append(model)
    assert_same_logits(*models)
    with shardpass.gathered(models[0]), pytest.raises(ShardpassError, match="Do it outside"):
        models[0].merge_adapter()
    assert_same_logits(*(model.merge_and_unload() for model in models))


@on_ranks(2)
def test_dora_on_four_bit_shards_is_refused(tmp_path):
    config = hf.BitsAndBytesConfig(load_in_4bit=True)
    base = hf.AutoModelForCausalLM.from_pretrained(
        tiny_model_folder(tmp_path), quantization_config=config
    )
    with pytest.raises(ShardpassError, match="use_dora=False"):
        shardpass.shard_compile(peft.get_peft_model(base, peft.LoraConfig(use_dora=True)))
