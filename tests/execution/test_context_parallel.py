"""Groups of ranks that pass the same batch, and share its positions."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from ranks import on_ranks, on_simulated_device, slow
from reference import Stack, assert_close, assert_trains_alike, pair, rank, seeded
from saved import raises
from tensor_memory import measure_training
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass
from shardpass import ir

WORDS, WIDTH = 61, 12
SIZES = {"vocab_size": WORDS, "hidden_size": 24, "intermediate_size": 48, "use_cache": False}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}


def ids(step=0, length=21, rows=2, ranks=2):
    return torch.randint(3, WORDS, (rows, length), generator=seeded(10 * step + rank() // ranks))


def llama(kind=hf.LlamaConfig, **changes):
    return hf.AutoModelForCausalLM.from_config(kind(**SIZES | changes)).train()


def labelled(model, step, **sizes):
    torch.manual_seed(step + rank() // 2)
    return model(ids(step, **sizes), labels=ids(step, **sizes)).loss


def gathered_for(model):
    return {line.split()[0] for line in shardpass.explain(model).savings if "needs all" in line}


def exchanges(model):
    graphs = shardpass.explain(model).graphs
    return [sum(node.target is ir.all_to_all for node in each.graph.nodes) for each in graphs]


def assert_alike_in_bfloat16(model, unsplit, loss):
    losses = [loss(each) for each in (model, unsplit)]
    sum(losses).backward()
    assert abs(losses[0] - losses[1]) <= 0.01 * losses[1]
    for ours, theirs in zip(model.parameters(), unsplit.parameters(), strict=True):
        if theirs.grad is not None:
            ours, theirs = ours.grad.to_local(), theirs.grad.to_local()
            assert (ours - theirs).norm() <= 0.02 * theirs.norm()


class Mixer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(30, WIDTH))
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.causal = nn.Conv1d(WIDTH, WIDTH, 4, padding=3, groups=WIDTH)
        self.plain = nn.Conv1d(WIDTH, WIDTH, 3, dilation=2)
        self.head, self.mix = nn.Linear(WIDTH, WORDS), mix

    def forward(self, ids):
        x = self.up(self.norm(self.embed(ids) + self.places[: ids.shape[1]]))
        logits = self.head(x + MIXES[self.mix][0](self, x))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + grad.square().sum())


def written(model, x):
    x = x.tanh() * 1
    x[:, 3] = 0
    x[:, -4:].mul_(2)
    return x.add_(1)


def convolved(model, x):
    x = model.causal(x.mT)[..., : x.shape[1]]
    return model.plain(F.pad(x, (4, 0))).mT


def written_out(model, x):
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    return (x @ x.tanh().mT).masked_fill(later, -torch.inf).softmax(-1) @ x


def one_key_head(model, x):
    """Repeated for each query head, it has a stride of zero."""
    query = x.unflatten(-1, (4, -1)).transpose(1, 2)
    key = x[:, None, :, : WIDTH // 4].tanh().expand_as(query)
    return F.scaled_dot_product_attention(query, key, key).transpose(1, 2).flatten(2)


def on_the_host(model, x):
    x = (x.float().cpu() * 1j).imag.flip(1).to(x)
    return convolved(model, x)


#: With the operators for which positions have to be gathered.
MIXES = {
    "convolutions": (convolved, set()),
    "running sum": (lambda m, x: x.tanh().cumsum(1) / 9, {"cumsum", "flip"}),
    "pooling": (lambda m, x: x.mean(1, keepdim=True) * x.sum((0, 1)).tanh(), set()),
    "shifts": (lambda m, x: F.pad(x[:, 2:] * x[:, :-2], (0, 0, 1, 1)), set()),
    "writes": (written, None),
    "written-out attention": (written_out, set()),
    "one key head": (one_key_head, set()),
    "on the host": (on_the_host, None),
    "dropout": (lambda m, x: F.dropout(x, 0.3) * torch.rand(2, 1, 1, device=x.device), set()),
    "fused dropout": (lambda m, x: torch.native_dropout(x, 0.3, True)[0], set()),
    "custom backward": (lambda m, x: Clipped.apply(x), set()),
}
QUICK = ("convolutions", "writes", "one key head")


@pytest.mark.parametrize("mix", [m if m in QUICK else slow(m) for m in MIXES])
@on_ranks(2)
def test_operators_that_mix_positions(mix):
    def loss(model, step):
        torch.manual_seed(step)
        return model(ids(step))

    model, reference = pair(Mixer(mix), context_parallel=2)
    assert_trains_alike(model, reference, loss, steps=2)
    assert all(exchanges(model))
    assert MIXES[mix][1] in (None, gathered_for(model)), gathered_for(model)


@pytest.mark.slow
@on_ranks(3)
def test_lengths_that_change_and_do_not_divide():
    model, reference = pair(Mixer("convolutions"), context_parallel=3, recompute="cheap")
    assert_trains_alike(model, reference, lambda m, i: m(ids(i, (20, 25, 29)[i], 8, ranks=3)))
    assert all(exchanges(model))
    assert "tiles of rows" in "\n".join(shardpass.explain(model).savings)


@on_ranks(2)
def test_a_rank_does_half_the_work_of_a_transformer():
    model, reference = pair(llama(num_attention_heads=6, num_key_value_heads=3), context_parallel=2)
    mask = (torch.arange(20) >= torch.tensor([[0], [5]])).long()

    def loss(model, step):
        labels = ids(step, 20).masked_fill(torch.arange(20) < 12, -100)
        return model(ids(step, 20), attention_mask=mask, labels=labels).loss

    assert_trains_alike(model, reference, loss, steps=2)
    batch = {"input_ids": ids(0, 20), "attention_mask": mask, "labels": ids(0, 20)}
    whole = shardpass.explain(shardpass.shard_compile(reference), kwargs=batch).model_flops
    assert shardpass.explain(model).model_flops <= 0.51 * whole
    assert not gathered_for(model)


TRANSFORMERS = {
    "heads of uneven groups": ({"num_attention_heads": 6, "num_key_value_heads": 3}, {}),
    "deep": ({"num_hidden_layers": 17, "num_key_value_heads": 1}, {"recompute": True}),
    "dropout": ({"attention_dropout": 0.2, "use_cache": True}, {"recompute": "cheap"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMERS)
@on_ranks(2)
def test_transformers(name):
    changes, options = TRANSFORMERS[name]
    model, reference = pair(llama(**changes), context_parallel=2, **options)
    assert_trains_alike(model, reference, labelled, steps=2)
    assert all(exchanges(model))


@pytest.mark.slow
@on_ranks(2)
def test_the_loss_runs_in_chunks_and_logits_are_made_when_read():
    model, reference = pair(llama(vocab_size=512), context_parallel=2, recompute="cheap")

    def loss(model, step):
        output = model(ids(step, 75), labels=ids(step, 75))
        return output.loss + (output.logits.square().mean() if step else 0)

    assert_trains_alike(model, reference, loss, steps=2)
    savings = "\n".join(shardpass.explain(model).savings)
    assert "tiles of rows" in savings and "only when it is read" in savings


@pytest.mark.slow
@on_ranks(2)
def test_blocks_keep_only_their_shares_within_a_budget():
    def peak(**options):
        model = shardpass.shard_compile(Stack(17, 32), recompute=True, **options)
        rows = torch.randn(1, 2048, 32, generator=seeded(0))
        return measure_training(model, lambda model: model(rows).square().mean())

    budget = peak() * 4 // 5
    assert peak(context_parallel=2, memory_budget=budget) <= budget


@pytest.mark.slow
@on_ranks(4)
def test_groups_on_a_hybrid_mesh_may_differ():
    mesh = init_device_mesh(torch.empty(0).device.type, (2, 2))
    model, reference = pair(
        Mixer("running sum" if rank() < 2 else "shifts"), mesh=mesh, context_parallel=2
    )
    assert_trains_alike(model, reference, lambda m, i: m(ids(i, 16 + rank() // 2)))
    assert all(exchanges(model))


@pytest.mark.slow
@on_ranks(2)
def test_with_experts_whose_tokens_travel():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    model, reference = pair(
        llama(hf.MixtralConfig, **experts), context_parallel=2, expert_parallel=2
    )
    assert_trains_alike(model, reference, labelled, steps=2)
    assert all(word in str(shardpass.explain(model)) for word in ("[dispatch]", "[trade]"))


@pytest.mark.slow
@on_ranks(2)
def test_gathered_experts_share_their_rows():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    model, reference = pair(llama(hf.MixtralConfig, **experts).bfloat16(), context_parallel=2)
    assert_alike_in_bfloat16(model, shardpass.shard_compile(reference), lambda m: labelled(m, 0))
    flops = [shardpass.explain(each).model_flops for each in (model, reference)]
    assert flops[0] <= 0.51 * flops[1]


@pytest.mark.slow
@on_simulated_device(2)
def test_on_a_device_in_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, reference = pair(
        Mixer("on the host").to("sim"), context_parallel=2, mixed_precision=policy
    )
    shardpass.shard_compile(reference, mixed_precision=policy)
    assert_alike_in_bfloat16(model, reference, lambda m: m(ids().to("sim")))
    assert all(exchanges(model))


@on_ranks(2)
def test_ranks_with_other_seeds_batches_or_losses():
    model = shardpass.shard_compile(Mixer("dropout"), context_parallel=2)
    with raises("share one batch, but they have different inputs"):
        model(ids(rank()))
    with raises("their gradients differ"):
        (model(ids()) * (1 + rank())).backward()
    assert all(param.grad is None for param in model.parameters())
    torch.manual_seed(rank())
    loss = model(ids())
    loss.backward()
    first = loss.detach().clone()
    dist.broadcast(first, 0)
    assert_close(loss.detach(), first)


class Scaled(nn.Linear):
    def forward(self, x, factor):
        return super().forward(x) * factor


@on_ranks(2)
def test_ranks_that_pass_other_integers_do_not_share():
    model, reference = pair(Scaled(4, 4), context_parallel=2)
    x = torch.randn(1, 8, 4, generator=seeded(0))
    with torch.no_grad():
        for factor in (2, 3, 4 + rank()):
            assert_close(model(x, factor), reference(x, factor))


@on_ranks(2)
def test_bad_options():
    with raises("context_parallel=3 does not divide the 2 ranks"):
        shardpass.shard_compile(Mixer("shifts"), context_parallel=3)
    with raises("must be a number of ranks"):
        shardpass.shard_compile(Mixer("shifts"), context_parallel=True)
    with raises("The ranks differ"):
        shardpass.shard_compile(Mixer("shifts"), context_parallel=1 + rank())
