"""Where a traced backward could differ from eager autograd's."""

from functools import partial

import pytest
import torch
from ranks import on_ranks, slow
from reference import (
    WIDTH,
    Stack,
    assert_trains_alike,
    data,
    operators,
    pair,
    square_loss,
)
from torch import nn
from torch.distributed._composable import checkpoint as mark_checkpointed
from torch.utils.checkpoint import checkpoint

import shardpass
from shardpass import ShardpassError


class Around(Stack):
    """Hands the features of its blocks to a function, which gives the model's output."""

    def __init__(self, function):
        super().__init__(depth=2)
        self.function, self.other, self.factor = function, nn.Linear(WIDTH, WIDTH), 1.0

    def forward(self, x):
        return self.function(self, self.blocks[1](self.blocks[0](x)))


class AddsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


class Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ignored):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def distances(points):
    return (points[:, None] - points[None]).square().sum(-1).sqrt()


def split_rows(model, h):
    used, points = h.chunk(2)
    return model.head(used), distances(points)


def repeated_eigenvalues(model, h):
    values, vectors = torch.linalg.eigh(torch.eye(3) * model.other(h).square().mean())
    return model.head(h) * values.sum(), vectors


def blocked_branch(model, h):
    side = distances(model.other(h))
    return Blocks.apply(model.head(h), side), side


def balanced(model, h):
    scores = model.other(h)
    return AddsGradient.apply(model.head(h), scores.square().mean()), scores


UNUSED = {
    "an infinite derivative": lambda m, h: (m.head(h), distances(m.other(h) + h)),
    "beside used rows": split_rows,
    "under a checkpoint": lambda m, h: checkpoint(partial(split_rows, m), h, use_reentrant=False),
    "a Function that adds": lambda m, h: (m.head(h), AddsGradient.apply(h, m.other(h).sum())),
    "a used Function that adds": balanced,
    "behind a Function that blocks": blocked_branch,
    "one result of eigh": repeated_eigenvalues,
}


def first_output(model, step):
    return model(data(4, WIDTH, step=step))[0].square().mean()


@pytest.mark.parametrize("kind", UNUSED)
@on_ranks(2)
def test_an_unused_output_runs_no_backward(kind):
    model, reference = pair(Around(UNUSED[kind]))
    assert_trains_alike(model, reference, first_output, steps=2)
    assert not shardpass.explain(model).eager_regions


@on_ranks(2)
def test_the_graph_has_no_work_for_an_unused_output():
    model = shardpass.shard_compile(Around(split_rows))
    for _ in range(2):
        first_output(model, 0).backward()
    assert "aten.div.Tensor" not in operators(shardpass.explain(model).graphs[1])


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.add_(1)
        return grad, None


@on_ranks(2)
def test_the_backward_of_an_unused_output_has_no_effect():
    model = Around(lambda m, h: (m.head(h), Counts.apply(h, m.calls)))
    model.register_buffer("calls", torch.zeros(()))
    assert_trains_alike(*pair(model), first_output, steps=2)
    assert not model.calls


SCALES = {"now": 1.0}
SCALE = 1.0


def current_scale():
    return SCALES["now"]


def scaled_by(read):
    class Scaled(torch.autograd.Function):
        factor = 1.0

        @staticmethod
        def forward(ctx, x, owner):
            ctx.owner = owner
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * read(ctx), None

    return Scaled


class ByClass(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x, _):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ByClass.factor, None


BY_DICT, BY_HELPER = scaled_by(lambda _: SCALES["now"]), scaled_by(lambda _: current_scale())
BY_GLOBAL, BY_OWNER = scaled_by(lambda _: SCALE), scaled_by(lambda ctx: ctx.owner.factor)


BY_NAME = scaled_by(lambda _: vars(ByClass)["factor"])
BY_DEFAULT = scaled_by(lambda _, scales=SCALES: scales["now"])


def hooked(model, h):
    h.register_hook(lambda grad: grad * model.factor)
    return model.head(h)


STATE = {
    "a dict": lambda m, h: m.head(BY_DICT.apply(h, None)),
    "a helper": lambda m, h: m.head(BY_HELPER.apply(h, None)),
    "a global": lambda m, h: m.head(BY_GLOBAL.apply(h, None)),
    "its class": lambda m, h: m.head(ByClass.apply(h, None)),
    "its module": lambda m, h: m.head(BY_OWNER.apply(h, m)),
    "a name": lambda m, h: m.head(BY_NAME.apply(h, None)),
    "a default": lambda m, h: m.head(BY_DEFAULT.apply(h, None)),
    "a hook": hooked,
}


def set_scale(model, scale):
    global SCALE
    SCALE = SCALES["now"] = ByClass.factor = model.factor = scale


@pytest.mark.parametrize("kind", STATE)
@on_ranks(2)
def test_backward_reads_state_that_was_set_after_forward(kind):
    def run(model, step):
        set_scale(model, 1.0)
        loss = square_loss(model, step)
        set_scale(model, 0.25)
        return loss

    model, reference = pair(Around(STATE[kind]))
    assert_trains_alike(model, reference, run, steps=2)
    assert ("autograd.Function" in str(shardpass.explain(model))) == (kind != "a hook")


@on_ranks(2)
def test_fullgraph_trusts_a_constant_and_refuses_other_state():
    assert_trains_alike(*pair(Around(STATE["a global"]), fullgraph=True), square_loss, steps=1)
    with pytest.raises(ShardpassError, match=r"(?s)reads SCALES in backward.*Pass what backward"):
        square_loss(shardpass.shard_compile(Around(STATE["a dict"]), fullgraph=True), 0)


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


TRANSFORMS = {
    "grad": lambda m, h: m.head(torch.func.grad(lambda h: (Rounded.apply(h) * h).sum())(h)),
    "vmap": lambda m, h: m.head(torch.vmap(Rounded.apply)(h)),
    "vjp": lambda m, h: m.head(torch.func.vjp(lambda h: Rounded.apply(h) * h, h)[1](h)[0]),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
@on_ranks(2)
def test_a_function_under_a_transform(kind):
    assert_trains_alike(*pair(Around(TRANSFORMS[kind])), square_loss, steps=2)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def gradient_penalty(model, step):
    x = data(4, WIDTH, step=step).requires_grad_()
    output = model(x).sum()
    return output + torch.autograd.grad(output, x, create_graph=True)[0].square().mean()


@on_ranks(2)
def test_the_second_derivative_of_a_function():
    model = Around(lambda m, h: m.head(Cubed.apply(h.tanh()) + Exp.apply(h.tanh())))
    assert_trains_alike(*pair(model), gradient_penalty, steps=2)


@on_ranks(2)
def test_that_of_a_function_which_adds_a_gradient_is_refused_with_a_way_out():
    def first(model, h):
        return balanced(model, h)[0]

    with pytest.raises(ShardpassError, match=r"not linear.*torch\.compiler\.disable"):
        gradient_penalty(shardpass.shard_compile(Around(first)), 0)
    assert_trains_alike(*pair(Around(torch.compiler.disable(first))), gradient_penalty, steps=2)


class Square(nn.Module):
    """Its saved tensors all have one shape, so a recompute that mixes them up raises nothing."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.second(self.first(x).tanh()).tanh()


@pytest.mark.parametrize("depth, marks", [(2, "pairs"), (2, "blocks"), slow(18, "blocks")])
@on_ranks(2)
def test_composable_checkpoints(depth, marks):
    def build():
        torch.manual_seed(0)
        block = Square if marks == "blocks" else lambda w: nn.Sequential(Square(w), Square(w))
        model = Stack(depth, block=block)
        for each in model.blocks:
            mark_checkpointed(each)
        return model

    def run(model, step):
        return (
            (model(data(WIDTH, WIDTH, step=step)) + model(data(WIDTH, WIDTH, step=9))).sin().mean()
        )

    assert_trains_alike(shardpass.shard_compile(build()), build(), run, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@on_ranks(2)
def test_compiled_autograd(backend):
    def run(model, step):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
            for turn in range(2):
                first_output(model, step + 5 * turn).backward()
        return torch.zeros(())

    model, reference = pair(Around(UNUSED["an infinite derivative"]))
    assert_trains_alike(model, reference, run, steps=2)
    assert_trains_alike(model, reference, first_output, steps=1)
