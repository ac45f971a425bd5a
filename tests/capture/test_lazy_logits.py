"""A loss on lazy logits runs in tiles, and gives what it gives on ordinary ones."""

import random
import weakref

import pytest
import torch
from grammar import Writer, assert_alike, assert_same_gradients, seeds
from logit_rules import METRICS, TERMS, TERMS_IN_TWO_SUMS, WIDE, batch, labels
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shardpass.capture.deferred import Origin, head

CLASSES = 40


def both(loss, dtype=torch.float32, shape=(3, 13), **given):
    """Compares values and gradients, and returns the operators that made the lazy logits."""
    x, y, _ = batch(random.Random(0), shape, dtype)
    tensors = x, torch.randn(CLASSES, 4, dtype=dtype), torch.randn(CLASSES, dtype=dtype)
    origin, outcomes = Origin(skips_rows=True), []
    for linear in (F.linear, lambda *operands: head(*operands, origin)):
        leaves = [each.detach().clone().requires_grad_() for each in tensors]
        torch.manual_seed(0)
        value = loss(linear(*(leaf.clone() for leaf in leaves)), y.clone(), **given)
        if value.requires_grad:
            (value * 3).backward()
        outcomes.append([value, *(leaf.grad for leaf in leaves)])
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4)
    return origin.made_by


def shifted(z, y, **options):
    return F.cross_entropy(z[:, :-1].flatten(0, 1).float(), y[:, 1:].flatten(), **options)


def preference(z, y):
    scores = z[:, :-1].log_softmax(-1).gather(-1, y[:, 1:, None].clamp(min=0)).sum((1, 2))
    return -F.logsigmoid(0.1 * (scores[0] - scores[1]))


def sequence_by_sequence(z, y):
    z = z[:, 1:, :] / 0.7
    picked = torch.gather(z, -1, y[:, 1:].clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return (picked - torch.stack([torch.logsumexp(each, dim=-1) for each in z])).mean()


@torch.no_grad()
def metrics(z, y):
    parts = [part.log_softmax(-1) for part in z.reshape(-1, CLASSES).split(16)]
    entropy = torch.cat([-(part.exp() * part).sum(-1) for part in parts]).mean()
    accuracy = (z[..., :-1, :].contiguous().argmax(-1) == y[:, 1:]).float().mean()
    return entropy + accuracy + z.topk(3).values.mean() + z.new_ones(())


def with_changed_labels(z, y):
    masked = z * (y >= 0)[..., None].float().mul_(0.5)
    y.fill_(1)
    return masked.square().mean()


def under_autocast(z, y):
    with torch.autocast("cpu", torch.bfloat16):
        return shifted(z, y)


IN_TILES = [
    shifted,
    lambda z, y: shifted(z, y, label_smoothing=0.1, weight=torch.linspace(1, 2, CLASSES)),
    lambda z, y: shifted(z, y, reduction="none").square().mean(),
    lambda z, y: shifted(z, y) + 1e-2 * z.logsumexp(-1).square().mean(),
    lambda z, y: F.cross_entropy((z / 5).tanh()[y >= 0] * 5, y[y >= 0]),
    lambda z, y: checkpoint(shifted, z, y, use_reentrant=False).detach(),
    preference,
    sequence_by_sequence,
    metrics,
    lambda z, y: torch.inference_mode()(shifted)(z, y),
    with_changed_labels,
    under_autocast,
]


@pytest.mark.parametrize("loss", IN_TILES)
def test_these_never_make_the_logits(loss):
    assert not both(loss)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        with torch.enable_grad():
            return z * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.mark_dirty(z)
        return z

    @staticmethod
    def backward(ctx, grad):
        return grad / 10


def hooked_afterwards(z, y):
    scaled = z * 2
    loss = shifted(scaled, y)
    scaled.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return loss


def hooked_at_its_node(z, y):
    z.grad_fn.register_prehook(lambda grads: (grads[0] * 2,))
    return shifted(z, y)


def with_a_retained_gradient(z, y):
    z.retain_grad()
    shifted(z, y).backward(retain_graph=True)
    return (z * z.grad).sum()


def with_a_penalty(z, y):
    loss = shifted(z, y)
    return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()


def twice(z, y):
    (loss := shifted(z, y)).backward(retain_graph=True)
    return loss


def written_through_a_view(z, y):
    early, view = z.sum(-1).mean(), z[:, 1:]
    z[:, 2:] /= 2
    return early + view.square().mean()


def cut_off(z, y):
    leaf = z.detach().requires_grad_()
    shifted(leaf, y).backward()
    return (z * leaf.grad).sum()


OTHERS = [
    lambda z, y: shifted(Reversed.apply(z), y),
    lambda z, y: shifted(z - z.logsumexp(-1, keepdim=True) / 2, y),
    lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    lambda z, y: checkpoint(shifted, z, y, use_reentrant=False),
    lambda z, y: checkpoint(shifted, z, y, use_reentrant=True),
    lambda z, y: z[0, -1].softmax(-1)[3] + shifted(z, y),
    lambda z, y: z.sum(-1).mul_(2).square().mean(),
    lambda z, y: shifted(Dirty.apply(z), y),
    lambda z, y: ((y >= 0).flatten().float() @ z.flatten(0, 1).softmax(-1)).square().sum(),
    lambda z, y: torch.bmm(z, torch.ones(3, CLASSES, 2)).square().mean(),
    hooked_afterwards,
    hooked_at_its_node,
    with_a_retained_gradient,
    with_a_penalty,
    twice,
    written_through_a_view,
    cut_off,
]


@pytest.mark.parametrize("loss", OTHERS)
def test_any_other_use_gives_the_same_numbers(loss):
    both(loss)


def test_the_operator_that_made_the_logits_is_named():
    assert both(lambda z, y: z.flip(1).square().mean()) == ["aten.flip.default"]


def test_a_loss_that_is_kept_does_not_keep_the_weight():
    x, y, _ = batch(random.Random(0), (3, 13), torch.float32)
    weight = torch.randn(CLASSES, 4, requires_grad=True).clone()
    loss = shifted(head(x, weight, None, Origin([weight.detach()])), y)
    storage = weakref.ref(weight.untyped_storage())
    del weight
    loss.backward()
    assert storage() is None


def stays_lazy(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([torch.float32] * 3 + [torch.float64])
    x, y, mask = batch(draw, draw.choice([(1, 33), (2, 16), (16, 1), (3, 13)]), dtype, True)
    tensors = {"x": x, "weight": torch.randn(19, 4, dtype=dtype)}
    tensors |= {name: torch.rand(19, dtype=dtype) + 0.5 for name in ("bias", "gain", "prior")}

    def run(linear, function=None):
        leaves = {k: v.detach().clone().requires_grad_(k != "prior") for k, v in tensors.items()}
        z = linear(*(leaves[name].clone() for name in ("x", "weight", "bias")))
        given = {"self": type("Self", (), leaves), "z": z, "y": y, "mask": mask}
        if function is None:
            return given
        torch.manual_seed(0)
        results = function(**given)
        results[0].backward()
        return results, {name: leaf.grad for name, leaf in leaves.items()}

    writer, wide = Writer(draw, run(F.linear), {"labels": labels}), ["z"]
    for _ in range(draw.randint(0, 4)):
        wide.append(writer.add(WIDE, wide, lambda value: value.ndim > 1))
    terms = [writer.add(3 * TERMS + TERMS_IN_TWO_SUMS, wide) for _ in range(draw.randint(1, 2))]
    extras = [writer.add(METRICS[3:], wide) for _ in range(draw.randint(0, 1))]
    function = writer.function(", ".join([draw.choice([" + ", " * "]).join(terms), *extras, ""]))
    try:
        expected, gradients = run(F.linear, function)
    except RuntimeError:  # as for a write to what autograd has saved
        return False
    print(f"seed {seed}\n{function.source}")
    origin, tolerance = Origin(), 3e-2 if "bfloat16" in function.source else 2e-5
    results, ours = run(lambda *operands: head(*operands, origin), function)
    for at, pair in enumerate(zip(results, expected, strict=True)):
        assert_alike(*pair, f"result {at}", tolerance, floor=0.1)
    assert_same_gradients(ours, gradients, tolerance)
    return not origin.made_by


@pytest.mark.slow
def test_random_losses():
    lazy = list(map(stays_lazy, seeds(150)))
    assert sum(lazy) > len(lazy) // 3
