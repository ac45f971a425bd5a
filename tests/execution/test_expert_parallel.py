"""Tokens that travel to their experts."""

import copy
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from architectures import SIZES, VOCABULARY
from meshes import hybrid_mesh
from ranks import DEVICE, on_ranks, pool, slow
from reference import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    averaged,
    bytes_moved,
    data,
    link_of,
    pair,
    rank,
    tokens,
    whole,
)
from saved import adam, assert_same, raises, snapshot
from tensor_memory import measure_training
from torch import nn
from torch.distributed import nn as differentiable
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_mm

import shardpass
from shardpass import ir

WIDTH = 8
SHARED = {**SIZES, "vocab_size": VOCABULARY, "num_experts_per_tok": 2, "use_cache": False}
SHARED["intermediate_size"] = 24  # PyTorch's grouped matmul wants rows of 16 bytes
HEADS = {"num_key_value_heads": 1, "head_dim": 8}
CONFIGS = {
    "qwen3": hf.Qwen3MoeConfig(**SHARED, **HEADS, num_experts=4, moe_intermediate_size=12),
    "mixtral": hf.MixtralConfig(**SHARED, **HEADS, num_local_experts=4),
    "gpt-oss": hf.GptOssConfig(**SHARED, **HEADS, num_local_experts=4),
    "deepseek": hf.DeepseekV3Config(
        **SHARED,
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim", "moe_intermediate_size"), 8),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "n_routed_experts"), 4),
        **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
        num_key_value_heads=SIZES["num_attention_heads"],
    ),
}


def mixture(name="qwen3", **changes):
    config = copy.deepcopy(CONFIGS[name])
    config.update(changes)
    model = hf.AutoModelForCausalLM.from_config(config).train()
    for key, param in model.named_parameters():
        if "experts" in key:
            nn.init.normal_(param, std=0.2)
    return model


def language_loss(model, step):
    ids = tokens(VOCABULARY, 2, 5 + rank(), step=step)
    return model(ids, labels=ids).loss


class Experts(nn.Module):
    def __init__(self, count=4, width=WIDTH, between=F.silu):
        super().__init__()
        self.router, self.between = nn.Linear(width, count), between
        self.up = nn.Parameter(torch.randn(count, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, 2 * width, width) / width)

    def forward(self, x, bias):
        scores, choice = (self.router(x) + bias).softmax(-1).max(-1)
        ids, order = choice.sort(stable=True)
        offsets = (ids[:, None] <= torch.arange(len(self.up))).sum(0).int()
        hidden = self.between(_grouped_mm(x[order], self.up, offsets))
        return x + _grouped_mm(hidden, self.down, offsets)[order.argsort()] * scores[:, None]


class Mixture(nn.Module):
    def __init__(self, depth=2, count=4, **options):
        super().__init__()
        self.layers = nn.ModuleList(Experts(count, **options) for _ in range(depth))
        self.count = count

    def forward(self, x, favourite=None, skip=(), is_checkpointed=False):
        bias = torch.zeros(self.count) if favourite is None else 5.0 * favourite
        for index, layer in enumerate(self.layers):
            if index not in skip and is_checkpointed:
                x = checkpoint(layer, x, bias, use_reentrant=False)
            elif index not in skip:
                x = layer(x, bias)
        return x


def loss_of(model, step=0, rows=6, width=WIDTH, **options):
    return model(data(rows, width, step=step), **options).square().mean()


def exchanges(model):
    graphs = shardpass.explain(model).graphs
    return [[n.args[1] for n in g.graph.nodes if n.target is ir.all_to_all] for g in graphs]


def token_bytes(model, action):
    before = link_of(model).bytes_of_tokens
    action()
    return link_of(model).bytes_of_tokens - before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", *map(slow, ("deepseek", "qwen3", "mixtral"))])
@on_ranks(2)
def test_transformers_mixtures_train_alike_and_no_expert_moves(name):
    model, reference = pair(mixture(name), expert_parallel=2)
    assert_trains_alike(model, reference, language_loss, steps=2)
    report = shardpass.explain(model)
    assert report.experts and all("tokens travel" in fate for fate in report.experts.values())
    moved = ("up_proj", "down_proj", "up_proj_bias")
    dense = [
        p for k, p in reference.named_parameters() if not (".experts." in k and k.endswith(moved))
    ]
    gathered, reduced = bytes_moved(model, lambda: language_loss(model, 0).backward())
    assert reduced == pytest.approx(sum(p.nbytes for p in dense) / 2, rel=0.02)  # with padding
    assert gathered <= 2 * reduced


@pytest.mark.parametrize(
    ("ranks", "parts", "count", "dim"),
    [(3, 3, 4, 0), slow(4, 2, 4, 0), (4, 2, 2, 1), slow(4, 4, 3, 2)],
)
def test_any_division_of_the_experts(ranks, parts, count, dim):
    pool(ranks).run(train_divided, parts=parts, count=count, dim=dim)


def train_divided(parts, count, dim):
    def placement(param):
        return Shard(dim) if param.ndim == 3 else None

    options = {"expert_parallel": parts, "shard_placement_fn": placement}
    model, reference = pair(Mixture(count=count), **options)

    def run(each, step):
        """At step 1 all tokens go to one expert, so the other ranks get none."""
        return loss_of(each, step, favourite=torch.eye(count)[0] * 4 * (step == 1))

    assert_trains_alike(model, reference, run)
    assert exchanges(model) == [
        ["count_tokens", "dispatch", "combine"] * 2,
        ["dispatch", "combine", "dispatch"],
    ]
    moved = bytes_moved(model, lambda: run(model, 3).backward())
    run(reference, 3).backward()
    average_gradients(reference)
    clip = torch.nn.utils.clip_grad_norm_
    assert_close(clip(model.parameters(), 0.01), clip(reference.parameters(), 0.01))
    assert_same_gradients(model, reference)
    if count == 4 == dist.get_world_size():
        predicted = shardpass.explain(model).timeline.bytes_moved
        assert moved == (predicted["all_gather"], predicted["reduce_scatter"])


@pytest.mark.slow
@on_ranks(4)
def test_on_a_hybrid_mesh_with_microbatches():
    model, reference = pair(Mixture(), mesh=hybrid_mesh(), expert_parallel=2)

    def run(each, step):
        with each.no_sync() if each is model else nullcontext():
            loss_of(each, step + 10).backward()
        return loss_of(each, step)

    assert_trains_alike(model, reference, run)


@pytest.mark.parametrize("how", ["budget", *map(slow, ["recompute", "cheap", "checkpoint"])])
@on_ranks(2)
def test_with_recompute(how):
    options = {
        "recompute": {"recompute": True},
        "cheap": {"recompute": "cheap"},
        "budget": {"memory_budget": "1GiB"},
    }.get(how, {})
    model, reference = pair(Mixture(), expert_parallel=2, **options)

    def run(each, step):
        return loss_of(each, step, rows=6 + step + rank(), is_checkpointed=how == "checkpoint")

    assert_trains_alike(model, reference, run)
    again = exchanges(model)[1].count("dispatch") > 2
    assert again == (how in ("recompute", "checkpoint"))


@pytest.mark.slow
@on_ranks(2)
def test_a_deep_checkpointed_model_and_generate():
    model = mixture(num_hidden_layers=6)
    model.gradient_checkpointing_enable()
    model, reference = pair(model, expert_parallel=2)
    assert_trains_alike(model, reference, language_loss)
    assert exchanges(model)[0].count("dispatch") == 6
    prompt, options = tokens(VOCABULARY, 1, 3), {"max_new_tokens": 2 + rank(), "do_sample": False}
    assert torch.equal(*(each.eval().generate(prompt, **options) for each in (model, reference)))


@pytest.mark.parametrize("offload", [False, slow(True)])
@on_ranks(2)
def test_in_bf16_as_with_gathered_experts(offload):
    options = {"mixed_precision": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    model, other = pair(Mixture(1), expert_parallel=2, offload=offload, **options)
    shardpass.shard_compile(other, **options)
    losses = [loss_of(each) for each in (model, other)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        # A sum over both ranks' tokens is rounded to bf16 once, and there once on each rank.
        expected = whole(theirs.grad)
        assert (whole(ours.grad) - expected).abs().max() <= 2**-7 * expected.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["skips", "no backward", "two calls"])
@on_ranks(2)
def test_ranks_that_differ_gather_instead(difference):
    model, reference = pair(Mixture(), expert_parallel=2)

    def run(each, step):
        is_odd = step == 2 and rank() == 1
        loss = loss_of(each, step, skip=(0,) if is_odd and difference == "skips" else ())
        if difference == "two calls":  # whose backwards come in another order on each rank
            losses = [loss, loss_of(each, step + 10)]
            losses[is_odd].backward()
            return losses[not is_odd]
        if difference == "no backward":
            other = each(data(3, WIDTH), skip=(0,)).sum()
            return other if is_odd else loss + other
        return loss

    assert_trains_alike(model, reference, run, steps=4)
    assert token_bytes(model, lambda: loss_of(model).backward())


@on_ranks(2)
def test_an_error_between_two_exchanges_reaches_the_other_rank():
    def fail_in_the_middle(graph, context):
        for node in [n for n in graph.nodes if n.target is ir.all_to_all][1:2]:
            with graph.inserting_after(node):
                graph.call_function(check, ())

    def check():
        if is_armed and rank():
            raise ValueError("out of luck")

    is_armed = False
    model, reference = pair(Mixture(), expert_parallel=2, passes=[fail_in_the_middle])
    assert_trains_alike(model, reference, loss_of, steps=1)
    is_armed = True
    with pytest.raises(ValueError if rank() else shardpass.ShardpassError, match="out of luck"):
        loss_of(model)
    is_armed = False
    assert_trains_alike(model, reference, loss_of, steps=1)


@on_ranks(2)
def test_auto_compares_bytes():
    model, reference = pair(Mixture(1), expert_parallel="auto")
    for rows, travel in ((4, True), (512, False), (5, True)):
        assert_trains_alike(model, reference, lambda m, s, r=rows: loss_of(m, s, r), steps=1)
        assert bool(exchanges(model)[0]) == travel


@on_ranks(2)
def test_the_peak_and_the_traffic_are_predicted():
    def run(each, step=0):
        return loss_of(each, step, rows=2048, width=128)

    model = shardpass.shard_compile(Mixture(count=16, width=128), expert_parallel=2)
    dry = shardpass.explain(model, (data(2048, 128),))
    measured = measure_training(model, run)
    assert shardpass.explain(model).peak_bytes == pytest.approx(measured, rel=0.1)
    sent = token_bytes(model, lambda: run(model).backward())
    assert dry.timeline.bytes_moved["all_to_all"] == pytest.approx(sent, rel=0.15)
    assert "all_to_all     layers.0[experts]  [dispatch]" in str(dry)


@pytest.mark.slow
@on_ranks(2)
def test_under_a_tight_budget():
    def run(each, step=0):
        ids = tokens(VOCABULARY, 4, 128, step=step)
        return each(ids, labels=ids).loss

    source = mixture(num_hidden_layers=5, moe_intermediate_size=64)
    ample = measure_training(shardpass.shard_compile(copy.deepcopy(source), expert_parallel=2), run)
    budget = int(0.6 * averaged(torch.tensor(float(ample)), None))
    model, reference = pair(source, expert_parallel=2, memory_budget=budget)
    assert_trains_alike(model, reference, run)
    assert exchanges(model)[0].count("dispatch") == 5
    assert measure_training(model, run) <= budget
    report = shardpass.explain(model)
    assert "the same" in str(report)
    assert "all_to_all" in report.to_dot() and "all_to_all" in report._repr_html_()


@pytest.mark.slow
@on_ranks(2)
def test_with_the_grouped_product_of_pytorch_itself():
    model, reference = pair(mixture(moe_intermediate_size=16).bfloat16(), expert_parallel=2)
    losses = [language_loss(each, 0) for each in (model, reference)]
    for loss in losses:
        loss.backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=2**-7)
    graphs = shardpass.explain(model).graphs
    assert "_grouped_mm" in "".join(region.code for region in graphs[0].children())
    average_gradients(reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).abs().max() <= 2**-5 * theirs.grad.abs().max()


def normalized_over_tokens(hidden):
    return hidden - hidden.mean(0)


@pytest.mark.parametrize(
    ("between", "reason"),
    [(normalized_over_tokens, "mean, between"), (nn.Dropout(), "random numbers")],
)
@on_ranks(2)
def test_experts_that_cannot_be_converted(between, reason):
    model = shardpass.shard_compile(Mixture(between=between), expert_parallel=2)
    with raises(f"module 'layers.0'.*{reason}"):
        loss_of(model)
    model, reference = pair(Mixture(between=between), expert_parallel="auto")
    assert_trains_alike(model, reference, loss_of, steps=1)
    assert reason in shardpass.explain(model).experts["layers.0"]


@on_ranks(2)
def test_bad_options_and_models_are_refused():
    for model, value, pattern in [
        (Mixture(), 3, r"does not divide the 2 ranks.*\[1, 2\]"),
        (Mixture(), 0, "must be a number of ranks"),
        (Mixture(), 1 + rank(), "ranks differ.*expert_parallel"),
        (nn.Linear(2, 2), 2, "stacked in one weight"),
    ]:
        with raises(pattern):
            shardpass.shard_compile(model, expert_parallel=value)
    model = mixture(num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")
    with raises("'model.layers.0.mlp.experts'.*experts_implementation"):
        language_loss(shardpass.shard_compile(model, expert_parallel=2), 0)


@cache
def expert_mesh(parts):
    return init_device_mesh(DEVICE, (4 // parts, parts), mesh_dim_names=("rest", "ep"))["ep"]


class ByHand(nn.Module):
    """Each expert takes an equal share of the rows, and users send them there themselves."""

    def __init__(self):
        super().__init__()
        self.first, self.experts = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(4, WIDTH, 3))

    def forward(self, x):
        x = self.first(x).view(4, -1, WIDTH)
        if not isinstance(self.experts, DTensor):
            return (x @ self.experts).tanh()
        group, own = self.experts.device_mesh.get_group(), self.experts.to_local()
        arrived = exchanged(x, group).view(-1, len(own), *x.shape[1:])
        return exchanged((arrived @ own).flatten(0, 1), group).tanh()


@torch.compiler.disable
def exchanged(rows, group):
    return differentiable.all_to_all_single(torch.empty_like(rows), rows, group=group)


@pytest.mark.parametrize("parts", [2, 4])
@on_ranks(4)
def test_experts_that_the_user_has_placed(parts, tmp_path):
    def placed(model):
        model.experts = nn.Parameter(
            distribute_tensor(model.experts, expert_mesh(parts), [Shard(0)])
        )
        return shardpass.shard_compile(model)

    def run(each, step):
        return loss_of(each, step, rows=8)

    reference = ByHand()
    model = placed(copy.deepcopy(reference))
    assert_trains_alike(model, reference, run, optimizer=adam)
    for each in (model, reference):
        run(each, 5).backward()
    average_gradients(reference)
    clip = torch.nn.utils.clip_grad_norm_
    assert_close(clip(model.parameters(), 0.01), clip(reference.parameters(), 0.01))

    with shardpass.gathered(model, writeback=True), torch.no_grad():
        model.experts.to_local().mul_(2)
        reference.experts.mul_(2)
    assert_same_weights(model, reference)
    shardpass.save(tmp_path, model)
    for other in (placed(ByHand()), shardpass.shard_compile(ByHand())):
        shardpass.load(tmp_path, other)
        assert_same(snapshot(other), snapshot(model))


class OwnExperts(Experts):
    """With PyTorch's grouped matmul itself, and a norm that has no value for a row of zeros."""

    def forward(self, x, bias):
        ids, order = (self.router(x) + bias).argmax(-1).sort(stable=True)
        offsets = (ids[:, None] <= torch.arange(len(self.up))).sum(0).int()
        hidden = F.grouped_mm(x[order], self.up, offs=offsets)
        return F.grouped_mm(hidden / hidden.norm(dim=1, keepdim=True), self.down, offs=offsets)


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@on_ranks(2)
def test_own_experts_in_float32_of_which_a_rank_gets_no_token_or_one(backend):
    def run(each, step):
        bias = torch.zeros(6, 4)
        bias[:, 0], bias[0, 3] = 50, 100 * step * rank()
        return each(data(6, WIDTH, step=step), bias).sin().mean()

    model, reference = pair(OwnExperts(), expert_parallel=2, backend=backend)
    assert "tokens travel" in str(shardpass.explain(model, (data(6, WIDTH), torch.zeros(6, 4))))
    assert_trains_alike(model, reference, run, steps=2)
    assert token_bytes(model, lambda: run(model, 1).backward())


@pytest.mark.slow
@on_ranks(2)
def test_adapters_on_the_stacked_weights():
    import peft

    names = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=names, init_lora_weights=False
    )
    model, reference = pair(
        peft.get_peft_model(mixture(num_hidden_layers=1), config), memory_budget="auto"
    )
    assert_trains_alike(model, reference, language_loss, steps=3)
    assert all(isinstance(param, DTensor) for param in model.parameters())


@on_ranks(2)
def test_a_forward_that_parametrizes_a_trainable_weight():
    class Squashing(nn.Linear):
        def forward(self, x):
            parametrize.register_parametrization(self, "weight", nn.Tanh())
            try:
                return super().forward(x)
            finally:
                parametrize.remove_parametrizations(self, "weight", leave_parametrized=False)

    model, reference = pair(nn.Sequential(Squashing(WIDTH, 3, bias=False)))
    shardpass.explain(model, (data(6, WIDTH),))
    assert_trains_alike(model, reference, loss_of)
    with torch.compiler.set_stance("fail_on_recompile"):
        loss_of(model)
