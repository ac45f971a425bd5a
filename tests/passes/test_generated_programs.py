"""The chunked loss, tiles and recompute, each alone on random programs, against eager code.

SHARDPASS_PROGRAMS sets how many each test draws, and SHARDPASS_FIRST_PROGRAM the first seed.
"""

import copy
import random

import pytest
import torch
from grammar import Writer, assert_alike, assert_same_gradients, module_with, seeds
from logit_rules import (
    ACROSS_ROWS,
    METRICS,
    ROW_WISE,
    SHIFTS,
    TERMS,
    TERMS_IN_TWO_SUMS,
    WIDE,
    WIDTH,
    WRITES,
    batch,
    labels,
)
from lone_passes import Rewritten
from torch import nn

from shardpass.passes.transforms.loss import chunk_loss
from shardpass.passes.transforms.prune import prune_backward
from shardpass.passes.transforms.recompute import recompute
from shardpass.passes.transforms.stretches import tile_stretches

DTYPES = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.bfloat16, torch.float16]

NARROW = [
    "{new} = F.layer_norm({a}, [4])",
    "{new} = {a} - self.center",
    "{new} = {a} / (1 + self.center.abs())",
    "{new} = {a} * self.center.expand_as({a}).cos()",
    "{new} = {a} + self.table[y.clamp(min=0)]",
    "{new} = {a} + self.frozen",
    "{new} = {a} * mask[..., None]",
    "{new} = {a} * (y[..., None] / 7).cos().to({a})",
    "{new} = {a}.tanh()",
    "{new} = {a} * {b}.sin()",
    "{new} = F.dropout({a}, 0.25)",
    "{new} = {a} + torch.rand_like({a})",
    "{new} = self.norm({a}.flatten(0, 1)).view_as({a})",
    "{new} = {a}.cumsum(1) / 4",
    "{new} = ({a} @ {b}.mT).softmax(-1) @ {b}",
    "{new} = F.scaled_dot_product_attention({a}[None], {b}[None], {b}[None], is_causal=True)[0]",
    "{a}.mul_(0.5)",
    "{a}[..., :2] += {b}[..., 2:].sin()",
    "self.center.add_(0.25)",
    "self.center.data.lerp_({a}.detach().sum((0, 1)).cos().to(self.center), 0.5)",
]


def members(classes):
    return {
        "up": nn.Linear(WIDTH, classes),
        "gate": nn.Linear(WIDTH, classes, bias=False),
        "down": nn.Linear(classes, WIDTH),
        "norm": nn.BatchNorm1d(WIDTH),
        "gain": nn.Parameter(torch.rand(classes) + 0.5),
        "frozen": nn.Parameter(torch.rand(WIDTH), requires_grad=False),
        "prior": torch.randn(classes),
        "center": torch.randn(WIDTH),
        "table": torch.randn(400, WIDTH),
    }


def generated(draw, write, example, classes):
    """A module whose forward is what `write` has written."""
    parts = nn.ModuleDict({"all": module_with(None, **members(classes))}).to(example[0].dtype).all
    given = {"self": copy.deepcopy(parts), **dict(zip(("x", "y", "mask"), example, strict=True))}
    writer = Writer(draw, given, {"labels": labels})
    type(parts).forward = writer.function(write(writer))
    return parts


def grown(writer, first, rules, most):
    writer.write(first)
    values = [first.partition(" ")[0]]
    for _ in range(writer.draw.randint(0, most)):
        values.append(writer.add(rules, values, lambda value: value.ndim > 1))
    return values


def write_a_loss(writer):
    draw = writer.draw
    rules = draw.choice([WIDE, 2 * ROW_WISE + SHIFTS[:6]])  # or few would be chunked
    hidden = grown(writer, "h = x * 1.5", NARROW, 1)[-1]
    wide = grown(writer, f"z = self.{draw.choice(['up', 'gate'])}({hidden})", rules, 3)
    terms = [writer.add(3 * TERMS + TERMS_IN_TWO_SUMS, wide) for _ in range(draw.choice([1, 1, 2]))]
    extras = [writer.add(METRICS, wide) for _ in range(draw.randint(0, 2))]
    if draw.random() < 0.15:
        writer.add(WRITES, wide)
    total = draw.choice([" + ", " + 0.5 * "] * 4 + [" * "]).join(terms)
    return ", ".join([total, *draw.choice([[], ["z"], ["z"]] * 3 + [terms[:1]]), *extras, ""])


def write_a_block(writer):
    draw = writer.draw
    narrow = grown(writer, "h = x + 0.5", NARROW, 3)
    wide = grown(writer, f"z = self.up({narrow[-1]})", 4 * ROW_WISE + WRITES * 2 + ACROSS_ROWS, 2)
    if draw.random() < 0.6:
        writer.write(f"g = self.gate({draw.choice(narrow)})")
        wide += ["g", writer.add(["{new} = F.silu(g) * {b}"], wide)]
    for _ in range(draw.randint(0, 2)):
        wide.append(writer.add(WIDE, wide, lambda value: value.ndim > 1))
    fitting = [name for name in wide if writer.values[name].shape == writer.values["z"].shape]
    last = grown(writer, f"o = self.down({fitting[-1]}.to(x.dtype))", NARROW, 2)
    extra = writer.add(METRICS, draw.choice([wide, narrow])) if draw.random() < 0.4 else "None"
    return f"(x + {last[-1]}).to(x.dtype), {extra}"


def through_blocks(self, x, y, mask):
    x, first = self.blocks[0](x, y, mask)
    x, second = self.blocks[1](x, y, mask)
    return x.square().mean(), *(each for each in (first, second) if each is not None)


def train(model, call, batches, seed):
    """Forwards, changes of state as scripts make them, and then one backward for all."""
    draw, results = random.Random(seed), []
    batches = [
        [each.detach().clone().requires_grad_(each.requires_grad) for each in b] for b in batches
    ]
    torch.manual_seed(seed)
    total, uses_all = 0, draw.random() < 0.2
    for x, y, mask in batches:
        if len(batches) > 1:
            for tensor in (x, y, mask):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        loss, *others = call(x, y, mask)
        results += [loss, *others]
        divisor = draw.choice([1, 1, 3, mask.sum()])
        total = total + loss / divisor
        if uses_all:
            total = total + sum(each.float().sin().mean() for each in others if each.requires_grad)
        for name, state in (*model.named_buffers(), *model.named_parameters()):
            # Autograd itself reads no other state, so only a rewrite can see these writes.
            if name.endswith(("center", "table", "frozen")) and draw.random() < 0.5:
                state.data.mul_(0.5)
    total.backward()
    gradients = {name: param.grad for name, param in model.named_parameters()}
    gradients |= {f"input {at}": each[0].grad for at, each in enumerate(batches)}
    return [*results, *model.buffers(), torch.rand(2)], gradients


def check(seed, build, rewrite):
    """Returns the nodes that ran."""
    draw = random.Random(seed)
    while True:
        torch.manual_seed(draw.getrandbits(32))
        shape, dtype = draw.choice([(1, 33), (2, 16), (3, 13), (4, 16)]), draw.choice(DTYPES)
        classes = draw.choice([9, 16, 19, shape[0] * shape[1]])
        batches = [batch(draw, shape, dtype, may_be_unlabelled=True)]
        if draw.random() < 0.15:  # the graph gets symbolic sizes, and maybe fewer rows than tiles
            batches.append(batch(draw, (shape[0], draw.choice([6, 7, 21])), dtype))
        try:
            model = build(draw, batch(draw, shape, dtype), classes)
            reference = copy.deepcopy(model)
            expected, expected_gradients = train(reference, reference, batches, seed)
        except (RuntimeError, ValueError):  # as for a write to what autograd has saved
            continue
        break
    source = "\n".join(getattr(m.forward, "source", "") for m in model.modules()).strip()
    is_narrow = dtype.itemsize == 2 or "bfloat16" in source
    tolerance = 3e-2 if is_narrow else 2e-5
    print(f"seed {seed}: {dtype}, {classes} wide, {[list(b[1].shape) for b in batches]}\n{source}")
    rewritten = rewrite(draw, model)
    results, gradients = train(model, rewritten, batches, seed)
    for at, pair in enumerate(zip(results, expected, strict=True)):
        assert_alike(*pair, f"result {at}", tolerance, floor=0.1)
    assert_same_gradients(gradients, expected_gradients, tolerance)
    return rewritten.nodes


def a_loss(draw, example, classes):
    return generated(draw, write_a_loss, example, classes)


def two_blocks(draw, example, classes):
    block = generated(draw, write_a_block, example, classes)
    return module_with(through_blocks, blocks=nn.ModuleList([block, copy.deepcopy(block)]))


def chunking(draw, model):
    return Rewritten(model, [chunk_loss, prune_backward], defers_above=draw.choice([None, 0]))


def recomputing(draw, model):
    options = tuple((f"blocks.{at}", draw.choice([True, True, "cheap"])) for at in range(2))
    return Rewritten(model, [recompute, prune_backward], recompute=options)


def tiling(draw, model):
    # Only what is made again in backward can run in tiles.
    passes, options = [recompute, prune_backward, tile_stretches], (("", True),)
    return Rewritten(model, passes, recompute=options, in_tiles=("",))


@pytest.mark.parametrize(
    "build, rewrite, count, mark",
    [
        pytest.param(a_loss, chunking, 40, "tiles", id="chunked loss", marks=pytest.mark.slow),
        pytest.param(two_blocks, tiling, 10, "tiles", id="tiles"),
        pytest.param(two_blocks, recomputing, 10, "is_repeated", id="recompute"),
    ],
)
def test_a_pass_changes_no_value_and_no_gradient(build, rewrite, count, mark):
    changed = [any(mark in n.meta for n in check(seed, build, rewrite)) for seed in seeds(count)]
    assert sum(changed) >= len(changed) // 5, "the grammar hardly reaches the pass"
