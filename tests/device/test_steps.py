"""Training steps on the simulated device: right numbers, no race, and a host that never waits."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from architectures import SIZES, VOCABULARY, llama
from on_device import pair, rows, text, train
from ranks import on_simulated_device, slow
from reference import (
    Block,
    Stack,
    assert_close,
    average_gradients,
    averaged,
    link_of,
    operators,
    whole,
)
from simulated_device import device, watch
from tensor_memory import Regression
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardpass
from shardpass.runtime.collectives.packed import PackedGather

COMPUTE_STREAM = 0


class EagerBlock(Block):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("block", [Block, slow(EagerBlock)])
@on_simulated_device(2)
def test_the_default_step(block):
    assert not train(*pair(Regression(3, 7, block)), rows(4, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "padding", "options"),
    [
        ("flash", 0, {"recompute": True}),
        ("efficient", 2, {"recompute": "cheap"}),
        ("cudnn", 2, None),
    ],
)
@on_simulated_device(2)
def test_attention_with_dropout_under_autocast(kind, padding, options):
    """Recompute must draw the device's numbers again, and autocast on autograd's thread too."""
    model = llama(attention_dropout=0.2, use_cache=False)
    if options is None:
        model.gradient_checkpointing_enable()
    model, reference = pair(model, **options or {})
    autocast = partial(torch.autocast, "sim", torch.bfloat16)
    with sdpa_kernel(getattr(SDPBackend, f"{kind.upper()}_ATTENTION")):
        waits = train(model, reference, text(8, padding=padding), context=autocast)
    assert not waits
    assert f"aten._scaled_dot_product_{kind}_attention.default" in operators(
        shardpass.explain(model).graphs[0]
    )


@pytest.mark.slow
@on_simulated_device(2)
def test_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, master = pair(Regression(3, 7), mixed_precision=policy)
    for step in range(3):
        x = rows(4, 7)(step)["x"]
        with watch(device.synchronizations) as waits:
            model(x).backward()
        narrow = copy.deepcopy(master).bfloat16()
        narrow(x.bfloat16()).backward()
        for ours, theirs in zip(model.parameters(), narrow.parameters(), strict=True):
            assert torch.equal(whole(ours.grad), averaged(theirs.grad.float(), theirs))
        model.zero_grad()
    assert not waits


@pytest.mark.slow
@on_simulated_device(2)
def test_compute_does_not_wait_for_float8_scales():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = torch.nn.Sequential(torch.nn.Linear(16, 32, bias=False))
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    shardpass.shard_compile(convert_to_float8_training(model, config=config))
    shards = list(model._shardpass.engine.shards.values())
    with (
        mock.patch.object(device.order, "wait", wraps=device.order.wait) as wait,
        watch(device.synchronizations) as host_waits,
    ):
        gather = PackedGather(link_of(model), "0", shards, None, 1.0)
        assert {call.args[0] for call in wait.call_args_list}.isdisjoint({COMPUTE_STREAM})
        gather.wait(1.0)
        assert COMPUTE_STREAM in {call.args[0] for call in wait.call_args_list}
    gather.release()
    assert not host_waits


@pytest.mark.slow
@on_simulated_device(2)
def test_accumulation_evaluation_and_a_rank_that_leaves_the_plan():
    model, reference = pair(Stack())
    for each in (model, reference):
        for step in range(2):
            each(**rows(4, 7)(step)).square().mean().backward()
        with getattr(each, "no_sync", torch.enable_grad)():
            each(**rows(4, 7)(2)).square().mean().backward()
        skip = [torch.distributed.get_rank()]
        each(**rows(4, 7)(3), skip=skip).square().mean().backward()
    average_gradients(reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    with torch.inference_mode():
        assert_close(model(**rows(3, 7)(4)), reference(**rows(3, 7)(4)))


@pytest.mark.parametrize("options", [{}, slow({"recompute": True, "prefetch": 2})])
@on_simulated_device(2)
def test_offload(options):
    model, reference = pair(Regression(3, 7), offload=True, **options)
    waits = train(model, reference, rows(4, 7))
    assert all(param.to_local().is_pinned() for param in model.parameters())
    assert all("streams.py" in wait or "a copy to" in wait for wait in waits), waits


@pytest.mark.slow
@on_simulated_device(2)
def test_offloaded_shards_compute_without_a_backend_for_the_host():
    model, reference = pair(torch.nn.Linear(6, 5), offload=True)
    results = []
    for weight in (model.weight, reference.weight):
        terms = weight.norm(), weight.sum() ** 2, (rows(2, 6)(0)["x"] @ weight.T).sum()
        assert all(term.device.type == "sim" for term in terms)  # so one thread averages them
        sum(terms).backward()
        if weight is reference.weight:
            average_gradients(reference)
        with torch.no_grad():
            values = weight.norm(), weight.grad, weight.max(), weight.softmax(0), weight.T @ weight
        results.append([whole(value).cpu() for value in values])
    torch.testing.assert_close(*results)


@pytest.mark.slow
@on_simulated_device(2)
def test_experts():
    sizes = {**SIZES, "num_key_value_heads": 1, "head_dim": 8, "moe_intermediate_size": 12}
    config = hf.Qwen3MoeConfig(
        vocab_size=VOCABULARY, num_experts=4, num_experts_per_tok=2, use_cache=False, **sizes
    )
    model, reference = pair(hf.Qwen3MoeForCausalLM(config), expert_parallel=2)
    waits = train(model, reference, text(6))
    # In each layer the host must learn how many tokens travel. transformers' own waits are for
    # the grouped matmul that it uses on devices that it does not know.
    ours = [wait for wait in waits.elements() if " at integrations/moe.py" not in wait]
    assert len(ours) == config.num_hidden_layers and all("tokens.py" in wait for wait in ours), ours
