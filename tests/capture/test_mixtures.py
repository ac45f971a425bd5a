"""transformers' mixtures of experts."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import SIZES, VOCABULARY, text
from ranks import on_ranks, slow
from reference import assert_same_weights, assert_trains_alike, pair, rank
from safetensors.torch import save_file

import shardpass

MOE = {
    **SIZES,
    "vocab_size": VOCABULARY,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "use_cache": False,
}


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [False, slow(True)])
@on_ranks(2)
def test_router_logits_leave_each_block_one_graph(is_checkpointed):
    config = hf.Qwen3MoeConfig(**MOE | {"num_hidden_layers": 6}, output_router_logits=True)
    model = hf.Qwen3MoeForCausalLM(config)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    model, reference = pair(model)

    def run(each, step):
        output = each(**text(step))
        return output.loss + output.aux_loss + output.router_logits[4].square().mean()

    assert_trains_alike(model, reference, run, steps=2)
    regions = shardpass.explain(model).graphs[0].graph.find_nodes(op="call_module")
    assert is_checkpointed or len(regions) == 6 + 3


@on_ranks(3)
def test_a_file_with_transposed_experts_loads(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = hf.Qwen3VLMoeConfig(
        text_config={**MOE, "rope_parameters": rope},
        vision_config={**vision, "out_hidden_size": 16, "deepstack_visual_indexes": []},
    )
    reference, model = (hf.Qwen3VLMoeForConditionalGeneration(config) for _ in range(2))
    if not rank():
        state = reference.state_dict().items()
        stored = {key: (v.mT if ".experts." in key else v).contiguous() for key, v in state}
        save_file(stored, tmp_path / "model.safetensors")
    dist.barrier()
    shardpass.load(tmp_path, shardpass.shard_compile(model))
    assert_same_weights(model, reference)
    with torch.device("meta"):
        config.text_config.moe_intermediate_size = 20
        other = shardpass.shard_compile(hf.Qwen3VLMoeForConditionalGeneration(config))
    with pytest.raises(shardpass.ShardpassError, match="has the shape"):
        shardpass.load(tmp_path, other)
