"""Kernels that bypass the dispatcher: Triton's, operators of torch.library, and extensions."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from ranks import DEVICE, on_ranks, slow
from reference import (
    WIDTH,
    Block,
    Stack,
    assert_trains_alike,
    both_modes,
    capture,
    data,
    operators,
    pair,
    square_loss,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardpass
from shardpass.capture.loans import LOANS

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton_on_cpu import LAUNCHES, kernels_run  # noqa: E402

on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="its extension reads the host's memory")


@triton.jit
def multiply(a, b, out):
    at = tl.program_id(0)
    tl.store(out + at, tl.load(a + at) * tl.load(b + at))


@triton.jit
def add_one(counter):
    tl.store(counter, tl.load(counter) + 1)


def product(a, b):
    out = torch.empty_like(a)
    multiply[(a.numel(),)](a, b, out)
    return out


@torch.library.custom_op("own_kernels::product", mutates_args=())
def product_operator(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return product(a, b)


product_operator.register_fake(lambda a, b: torch.empty_like(a))


def through(address_of):
    """A product that knows its operands only by their addresses."""

    def at(tensor):
        values = (ctypes.c_float * tensor.numel()).from_address(address_of(tensor))
        return torch.frombuffer(values, dtype=torch.float32).view(tensor.shape)

    return lambda a, b: at(a) * at(b)


def function_of(extension):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return extension(a, b)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return extension(grad.contiguous(), b), extension(grad.contiguous(), a)

    return Product


# As C++ does, this takes the address without asking the tensor's class.
NATIVE = SimpleNamespace(product=torch.compiler.disable(through(torch._C.TensorBase.data_ptr)))
PRODUCTS = {
    "triton": function_of(product),
    "operator": function_of(torch.ops.own_kernels.product),
    "data_ptr": function_of(through(lambda tensor: tensor.data_ptr())),
    "storage": function_of(through(lambda tensor: tensor.untyped_storage().data_ptr())),
    "dlpack": function_of(lambda *both: torch.mul(*(torch.from_dlpack(t.detach()) for t in both))),
    "native": function_of(lambda a, b: NATIVE.product(a, b)),
}


class Reusing(torch.autograd.Function):
    """Backward leaves its results in what forward saved, as fused kernels do."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        for saved in (a, b):
            multiply[(a.numel(),)](grad.contiguous(), saved, saved)
        return b, a


class Scaled(Block):
    def __init__(self, width, function=PRODUCTS["triton"]):
        super().__init__(width)
        self.scale, self.function = nn.Parameter(torch.rand(4, width)), function

    def forward(self, x):
        hidden = self.up(self.function.apply(self.scale, x.sin()))
        return x + self.down(self.function.apply(hidden.tanh(), hidden.sigmoid()))


class Gated(Block):
    def forward(self, x):
        return x + self.down(Reusing.apply(self.up(x), self.up(x.sin())))


class Counting(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        add_one[(1,)](self.calls)
        return x + self.down((self.up(x) + self.calls).tanh())


class Checkpointed(Scaled):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def stack(block, *args):
    return Stack(depth=2, block=lambda width: block(width, *args))


def train(model, recompute=False):
    model, reference = pair(model, policy=Block, recompute=recompute)
    assert_trains_alike(model, reference, square_loss)
    assert not LOANS
    return model


def launches_in_a_step(model):
    LAUNCHES.clear()
    square_loss(model, 0).backward()
    return len(LAUNCHES)


@pytest.mark.parametrize(
    ("block", "recompute", "launches"),
    [
        (Scaled, True, 16),
        slow(Scaled, "cheap", 16),
        slow(Scaled, False, 12),
        slow(Gated, True, 8),
        slow(Gated, "cheap", 8),
        slow(Checkpointed, False, 16),
        slow(Counting, True, 2),
    ],
)
@on_ranks(2)
def test_a_block_with_kernels_is_captured_and_recomputes(block, recompute, launches):
    with kernels_run():
        model = train(stack(block), recompute)
        assert shardpass.explain(model).is_fully_captured
        assert DEVICE != "cpu" or launches_in_a_step(model) == launches


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"recompute": True}, {"backend": "inductor"}])
@on_ranks(2)
def test_a_kernel_follows_sizes_that_change(options):
    with kernels_run():
        model, reference = pair(stack(Gated), policy=Block, **options)
        assert_trains_alike(model, reference, lambda m, step: m(data(2 + step, WIDTH)).sum())
    assert shardpass.explain(model).is_fully_captured


@pytest.mark.slow
@both_modes
@on_ranks(2)
def test_a_dry_run_launches_no_kernel(mode):
    with kernels_run(), capture(mode):
        model = shardpass.shard_compile(stack(Scaled))
        LAUNCHES.clear()
        assert shardpass.explain(model, args=(data(4, WIDTH),)).peak_bytes and not LAUNCHES


@pytest.mark.parametrize("block", [Gated, slow(Scaled), slow(Counting)])
@on_ranks(2)
def test_a_kernel_of_unknown_effects_runs_once(block):
    with kernels_run(are_analysed=False):
        model = train(stack(block), recompute=True)
        assert launches_in_a_step(model) == launches_in_a_step(stack(block))


@pytest.mark.slow
@on_ranks(2)
def test_a_block_recomputes_around_an_operator_of_a_library():
    with kernels_run():
        model = train(stack(Scaled, PRODUCTS["operator"]), recompute=True)
        assert launches_in_a_step(model) == 12
    assert "aten.sigmoid.default" in operators(shardpass.explain(model).graphs[1])


@on_the_host
@pytest.mark.parametrize("kind", [slow(k) if k != "native" else k for k in PRODUCTS])
@pytest.mark.parametrize("block", [Scaled, slow(Checkpointed)])
@both_modes
@on_ranks(2)
def test_a_weight_that_reaches_a_kernel_has_memory(mode, block, kind):
    with kernels_run(), capture(mode):
        train(stack(block, PRODUCTS[kind]))


class Calling(Scaled):
    def forward(self, x):
        return Block.forward(self, x + self.function(self.scale, x.detach()).tanh())


@on_the_host
@on_ranks(2)
def test_native_code_outside_a_function_is_refused_and_gets_no_null_pointer():
    with pytest.raises(shardpass.ShardpassError, match=r"asked for the address.*clone"):
        square_loss(shardpass.shard_compile(stack(Calling, NATIVE.product)), 0)
    train(stack(Calling, lambda weight, x: NATIVE.product(weight.detach().clone(), x)))


@on_the_host
@both_modes
@on_ranks(2)
def test_a_kernel_that_writes_to_a_weight_is_refused(mode):
    def writing(weight, x):
        add_one[(1,)](weight)
        return x

    with kernels_run(), capture(mode), pytest.raises(RuntimeError, match=r"wrote to 'blocks\.0\."):
        square_loss(shardpass.shard_compile(stack(Calling, writing)), 0)
    assert not LOANS


@on_the_host
@pytest.mark.slow
@on_ranks(2)
def test_only_the_running_modules_weights_have_memory():
    def looking(weight, x):
        assert weight.data_ptr() and len(LOANS) <= 1
        return x

    with capture("eager"):
        train(Stack(depth=3, width=WIDTH, block=lambda width: Calling(width, looking)))
