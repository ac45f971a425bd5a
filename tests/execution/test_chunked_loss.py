"""A wide projection and its loss, a few rows at a time."""

import copy
import gc
import pickle

import pytest
import torch
from architectures import gpt2, llama, text
from ranks import on_ranks, slow
from reference import (
    Block,
    assert_close,
    assert_same_gradients,
    assert_trains_alike,
    average_gradients,
    pair,
    rank,
    seeded,
    tokens,
    whole,
)
from tensor_memory import measure_training
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.functional import cross_entropy

import shardpass
from shardpass.execution.forwards import Forward, Forwards
from shardpass.passes.ir.listing import op_name, operators_of
from shardpass.passes.ir.recording import Conditions

WIDTH, CLASSES = 6, 51


def plain(logits, labels, **options):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def focal(logits, labels):
    scores = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return -((1 - scores.exp()).detach() * scores).mean()


def soft(labels):
    return (labels[:, None] * torch.arange(CLASSES)).sin().softmax(-1)


def masked(logits, labels):
    mask = (labels > 9).flatten()
    return (plain(logits, labels, reduction="none") * mask).sum() / mask.sum()


LOSSES = {
    "plain": plain,
    "a shift": lambda z, y: plain(z[:, :-1].contiguous(), y[:, 1:]),
    "a later shift": lambda z, y: plain(z[:, 3:-2].double(), y[:, 5:], reduction="sum").float(),
    "a scale and a soft cap": lambda z, y: plain((z / 3).tanh() * 3, y),
    "smoothing": lambda z, y: plain(z[:, 1:], y[:, 1:], label_smoothing=0.2),
    "class weights": lambda z, y: plain(z, y, weight=torch.linspace(1, 2, CLASSES)),
    "padded classes": lambda z, y: plain(z[..., :-1], y.clamp(max=CLASSES - 2)),
    "a z-loss": lambda z, y: plain(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "a mask": masked,
    "a detached weight": focal,
    "soft labels": lambda z, y: cross_entropy(z.flatten(0, 1), soft(y.flatten())),
    "squares": lambda z, y: (z - y[..., None] / 99).square().mean(),
    "a softmax over positions": lambda z, y: plain(z.softmax(1), y),
    "a root": lambda z, y: plain(z, y).sqrt(),
}


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.002, 0.002)


NOT_BY_ROWS = {
    "a softmax over all rows": lambda z, y: plain(z.flatten(0, 1).softmax(0).view_as(z), y),
    "a centred batch": lambda z, y: plain(z - z.mean((0, 1)), y),
    "a product of two sums": lambda z, y: plain(z, y) * z.square().mean(),
    "a Function that clips": lambda z, y: plain(Clipped.apply(z), y),
    "dropout": lambda z, y: plain(nn.functional.dropout(z, 0.2), y),
}


class Tagger(nn.Module):
    def __init__(self, loss=plain, is_tied=False, classes=CLASSES):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(classes, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, classes, bias=not is_tied), loss
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, labels):
        logits = self.head(self.mix(self.embedding(labels.roll(1).abs() % 50)).tanh())
        return self.loss(logits, labels), logits


def labels(step, length=17):
    drawn = torch.randint(CLASSES, (3, length), generator=seeded(100 * step + rank()))
    return drawn.masked_fill(drawn < 5, -100)


def scaled_loss(model, step):
    return model(labels(step, 17 + 2 * step))[0] * 3


def names(model, phase):
    graph = shardpass.explain(model).graphs[phase].graph
    return [op_name(each) for node in graph.nodes for each in operators_of(node)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
@on_ranks(2)
def test_losses_of_changing_lengths_with_no_product_repeated(kind):
    model, reference = pair(Tagger(LOSSES[kind], is_tied=kind == "plain"), recompute="cheap")
    assert_trains_alike(model, reference, scaled_loss, steps=2)
    forward, backward = names(model, 0), names(model, 1)
    assert "in_tiles" in forward
    assert sum(name.endswith("mm") for name in forward + backward) == 6


@pytest.mark.parametrize("kind", NOT_BY_ROWS)
@on_ranks(2)
def test_other_losses_stay_whole(kind):
    model, reference = pair(Tagger(NOT_BY_ROWS[kind]), recompute="cheap")
    assert_trains_alike(model, reference, scaled_loss, steps=1)
    assert "in_tiles" not in names(model, 0)


def tight(model, run):
    """The smallest budget that `model` takes, with its reference."""
    with pytest.raises(shardpass.ShardpassError) as refusal:
        run(shardpass.shard_compile(copy.deepcopy(model), memory_budget=1), 0)
    return pair(model, memory_budget=refusal.value.smallest)


def loss_and_logits(model, step):
    loss, logits = model(labels(step))
    return loss + logits.sin().mean()


def twice(model, step):
    loss = model(labels(step))[0]
    loss.backward(retain_graph=True)
    model(labels(step + 5))  # never used
    return loss * 2


def logits_alone(model, step):
    return model(labels(step))[1].mean()


@pytest.mark.parametrize("run", [loss_and_logits, logits_alone, twice])
@on_ranks(2)
def test_any_use_of_the_outputs(run):
    model = Tagger(LOSSES["a scale and a soft cap"])
    assert_trains_alike(*pair(model, recompute="cheap"), run, steps=2)


@on_ranks(2)
def test_logits_that_are_made_when_read_are_right_at_any_time_and_on_one_rank():
    def run(model, step=0):
        return model(labels(step, 200))[0]

    model, reference = tight(Tagger(classes=400), run)
    budget = shardpass.explain(model).memory_budget
    assert_trains_alike(model, reference, run, steps=1)
    logits, expected = (each(labels(0, 200))[1].detach() for each in (model, reference))
    assert "when_read" in names(model, 0) and logits.shape == expected.shape
    assert measure_training(model, run) <= budget < expected.nbytes
    if rank():
        assert_close(logits.argmax(-1), expected.argmax(-1))
        assert_close(torch.tensor(logits.tolist()), expected)
        assert_close(torch.as_tensor(logits.detach().cpu().numpy()), expected)
        assert_close(pickle.loads(pickle.dumps(logits.detach())), expected)
        assert_close(logits.detach().mul_(2) + logits, 4 * expected)


@on_ranks(2)
def test_logits_that_are_made_when_read_can_be_trained_on():
    model, reference = tight(Tagger(classes=400), lambda m, step: m(labels(step, 200))[0])
    loss, logits = model(labels(0, 200))
    (loss + logits.sin().mean()).backward()
    loss, logits = reference(labels(0, 200))
    (loss + logits.sin().mean()).backward()
    average_gradients(reference)
    assert_close(model.head.weight.grad, reference.head.weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build, backend", [(llama, "eager"), (gpt2, "eager"), slow(llama, "inductor")]
)
@on_ranks(2)
def test_language_models(build, backend):
    def run(model, step):
        batch = {key: value.repeat(4, 1) for key, value in text(step).items()}
        return model(**batch).loss

    model, reference = pair(build(), recompute="cheap", backend=backend)
    assert_trains_alike(model, reference, run, steps=2)
    assert "in_tiles" in names(model, 0)


@on_ranks(2)
def test_bfloat16_is_as_close_to_float32_as_without_chunks():
    errors, exact = [], Tagger()
    for recompute in (None, "cheap"):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model, reference = pair(copy.deepcopy(exact), mixed_precision=policy, recompute=recompute)
        for each in (model, reference):
            each(labels(0, 200))[0].backward()
        average_gradients(reference)
        pairs = zip(model.parameters(), reference.parameters(), strict=True)
        errors.append(max((whole(a.grad) - b.grad).norm() / b.grad.norm() for a, b in pairs))
    assert errors[1] < 2 * errors[0] < 0.05


@on_ranks(2)
def test_the_heads_gradient_loses_no_precision_to_its_tiles():
    def gradient(model):
        model(torch.arange(2048).view(2, -1) % 397)[0].backward()
        return whole(model.head.weight.grad).float()

    low = Tagger(lambda z, y: plain(z.float(), y), classes=400).bfloat16()
    exact = gradient(copy.deepcopy(low).float())
    chunked, unchunked = ((gradient(each) - exact).norm() for each in pair(low, recompute="cheap"))
    assert "in_tiles" in names(low, 0) and chunked < 1.25 * unchunked


@pytest.mark.parametrize("divides", ["inside", "outside"])
@on_ranks(2)
def test_a_rank_without_labels_adds_no_gradient(divides):
    def loss(logits, labels):
        total = plain(logits, labels, reduction="sum")
        return total / (labels >= 0).sum() if divides == "inside" else total

    model, reference = pair(Tagger(loss), recompute="cheap")
    given = labels(0) if rank() else torch.full_like(labels(0), -100)
    for each in (model, reference):
        (each(given)[0] / (1 if divides == "inside" else (given >= 0).sum())).backward()
    average_gradients(reference)
    assert_same_gradients(model, reference)
    assert "in_tiles" in names(model, 0)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(400, 8), nn.Linear(8, 400)
        self.blocks, self.head.weight = nn.Sequential(Block(8), Block(8)), self.table.weight

    def forward(self, ids):
        return (self.head(self.blocks(self.table(ids))) / 9).tanh() * 9


def ids_of(step, length=200):
    return tokens(400, 4, length, step=step)


def outside(model, step=0, length=200):
    ids = ids_of(step, length)
    return nn.functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def two_forwards(model, step=0):
    halves = ids_of(step).chunk(2)
    scores = [model(ids).log_softmax(-1).gather(-1, ids[..., None]).mean((1, 2)) for ids in halves]
    return -nn.functional.logsigmoid(scores[0] - scores[1]).mean()


@pytest.mark.parametrize("run", [outside, slow(two_forwards)])
@on_ranks(2)
def test_a_budget_holds_for_a_loss_outside_the_model(run):
    budget = 4 * 200 * 400 * 4 * 3 // 4  # three quarters of one copy of the logits
    model, reference = pair(Language(), memory_budget=budget)
    assert_trains_alike(model, reference, run, steps=2)
    assert measure_training(model, run) <= budget
    assert "the logits are lazy" in str(shardpass.explain(model))
    shardpass.check(model, lambda: run(model))


@pytest.mark.slow
@on_ranks(2)
def test_lazy_logits_at_any_length_and_for_any_use():
    model, reference = pair(Language(), memory_budget="1MiB")
    lengths = [200, 150, 2, 170]
    assert_trains_alike(model, reference, lambda m, step: outside(m, step, lengths[step]), steps=4)
    with pytest.warns(UserWarning, match="had to make the logits for aten.flip"):
        assert_trains_alike(model, reference, lambda m, _: m(ids_of(0)).flip(1)[:, 0].mean(), 1)
    assert "were made by aten.flip" in str(shardpass.explain(model))


@pytest.mark.slow
@on_ranks(2)
def test_metrics_do_not_make_the_logits_of_a_loss_inside():
    model, reference = tight(Tagger(classes=400), lambda m, step: m(labels(step, 200))[0])
    logits, expected = (each(labels(0, 200))[1] for each in (model, reference))
    with torch.no_grad():
        assert_close(logits.float().logsumexp(-1), expected.logsumexp(-1))
    assert "were made by" not in str(shardpass.explain(model))


@pytest.mark.slow
@on_ranks(2)
def test_a_budget_counts_the_forwards_that_wait_for_one_backward():
    model, _ = tight(Tagger(classes=400), lambda m, step: m(labels(step, 200))[0])
    with pytest.raises(shardpass.ShardpassError, match="forwards before one backward"):
        [model(labels(0, 200))[0] for _ in range(20)]
    gc.collect()
    model(labels(0, 200))[0].backward()


@on_ranks(2)
def test_a_weight_that_eager_code_applies_to_lazy_logits_gets_its_gradient():
    class Twice(Language):
        def forward(self, ids):
            logits = self.last(self.table(ids))
            torch._dynamo.graph_break()
            return self.scaled(logits)

        def last(self, x):
            torch._dynamo.graph_break()
            return self.head(x)

        @torch.compiler.disable
        def scaled(self, logits):
            return (logits * self.head.bias).square().mean() + (logits @ self.table.weight).mean()

    model, reference = pair(Twice(), memory_budget="8MiB")
    assert_trains_alike(model, reference, lambda m, step: m(ids_of(step)), steps=1)
    assert "the logits are lazy" in str(shardpass.explain(model))


def test_forwards_are_weighed_by_their_inputs():
    forwards, output = Forwards(), torch.ones((), requires_grad=True)

    def count(kind, size):
        return forwards.around(Forward(kind, size, True), Conditions(frozenset()), 1).forwards

    kept = [output * 2 for _ in range(12)]
    for each in kept:
        forwards.add(Forward("kind", 20, True), each)
    assert [count("kind", 20), count("kind", 3200), count("other", 20)] == [13, 1.125, 1]
    forwards.end_step()
    assert [count("kind", size) for size in (20, 3200)] == [12, 1]
