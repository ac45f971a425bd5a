"""`from_pretrained` under the switch, against the same call without it."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import Accelerator
from frameworks import eagerly, on_two_ranks, switched_on, tiny_model_folder
from ranks import slow
from reference import assert_close, rank
from torch import nn

from shardpass.sharding.unread import is_unread

IDS = [[3, 4, 5]]


def unread_in(model):
    return [name for name, param in model.named_parameters() if is_unread(param)]


def loader(kind, folder):
    if kind == "experts":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        config = hf.MixtralConfig(
            vocab_size=32, **sizes, num_attention_heads=2, num_key_value_heads=2
        )
        if rank() == 0:
            hf.MixtralForCausalLM(config).save_pretrained(folder)
        dist.barrier()
    else:
        tiny_model_folder(folder)
    settings = {"dtype": torch.float64} if kind == "cast" else {}
    if kind.startswith("four-bit"):
        settings = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)}
    if kind == "four-bit file":
        model = hf.AutoModelForCausalLM.from_pretrained(folder, **settings)
        model.save_pretrained(folder := folder / "quantized")
        dist.barrier()
        settings = {}
    return lambda: hf.AutoModelForCausalLM.from_pretrained(folder, **settings)


@pytest.mark.parametrize("kind", ["cast", "experts", slow("four-bit"), slow("four-bit file")])
@on_two_ranks
@eagerly()
def test_no_rank_keeps_what_it_will_shard(kind, tmp_path):
    load, models = loader(kind, tmp_path), []
    with switched_on():
        model, alone, accelerator = load(), load(), Accelerator(cpu=True)
    for each in (model, reference := load()):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(each, config))
    lazy = [param for param in model.parameters() if is_unread(param)]
    assert len(lazy) == len(unread_in(alone)) >= 2 and not unread_in(reference)
    accelerator.prepare(models[0])
    assert all(map(is_unread, lazy))
    assert_close(*(each(torch.tensor(IDS)).logits for each in models))
    assert_close(alone(torch.tensor(IDS)).logits, load()(torch.tensor(IDS)).logits)


@on_two_ranks
def test_any_use_before_sharding_reads_the_values(tmp_path):
    load = loader("cast", tmp_path)
    expected = load().lm_head.weight.detach()
    uses = (
        lambda layer: layer.state_dict()["weight"],
        lambda layer: layer.weight.data,
        lambda layer: nn.Parameter(layer.weight),
        lambda layer: copy.deepcopy(layer).weight,
        lambda layer: layer.float().weight.double(),
        lambda layer: torch.stack([layer.weight])[0],
        lambda layer: torch.compile(layer, backend="eager")(torch.eye(64).double()).T,
    )
    with switched_on():
        for use in uses:
            layer = load().lm_head
            assert is_unread(layer.weight) and layer.weight.device.type == "cpu"
            assert torch.equal(use(layer), expected) and type(layer.weight) is nn.Parameter
        model = load()
        if rank() == 0:
            nn.init.ones_(model.lm_head.weight)
        assert_close(Accelerator(cpu=True).prepare(model).lm_head.weight, expected * 0 + 1)
