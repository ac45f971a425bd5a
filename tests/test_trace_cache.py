"""Traces are kept between runs. A new model stands for a new run: it shares nothing in memory."""

import gzip
import os
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from ranks import close_pools, on_ranks
from reference import WIDTH, Block, assert_trains_alike, data, pair, rank, square_loss
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardpass
from shardpass.capture import compat, trace_key


@pytest.fixture(autouse=True, scope="module")
def _fresh_ranks():
    """Earlier tests may have used vmap on the shared ranks, after which nothing is cached."""
    close_pools()


@contextmanager
def own_cache():
    """A folder for this rank alone, and a function that counts the traces since its last call."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder),
        mock.patch.object(compat, "make_fx", wraps=compat.make_fx) as make_fx,
    ):

        def traces():
            count = make_fx.call_count
            make_fx.reset_mock()
            return count

        yield Path(folder), traces


def entries(folder):
    return sorted(folder.glob("shardpass-*/*"))


class Varied(nn.Module):
    """Constants, writes to buffers, random numbers in a checkpoint, and results that are views."""

    def __init__(self):
        super().__init__()
        self.norm, self.block = nn.BatchNorm1d(WIDTH), Block()
        self.inner = nn.Sequential(Block(), nn.Dropout(0.5))

    def forward(self, x):
        x = self.norm(x) * torch.tensor([0.1, -0.0, 1, 2, 3, 4, 1e-30])
        x = checkpoint(self.inner, x, use_reentrant=False).clamp(max=float("inf"))
        x = self.block(F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]).relu_()
        return x, x[..., 1::2], self.block.up.weight.t()


def train_varied():
    torch.manual_seed(0)
    model, reference = pair(Varied(), policy=Block, fullgraph=True)

    def loss(each, step):
        return sum(output.square().mean() for output in each(data(4, WIDTH, step=step)))

    with tempfile.TemporaryDirectory() as dump, mock.patch.dict(os.environ, SHARDPASS_DUMP=dump):
        assert_trains_alike(model, reference, loss, steps=2)
        texts = [path.read_text() for path in sorted(Path(dump).rglob("*.py"))]
    weights = [param.to_local().tolist() for param in model.parameters()]
    return texts, weights, shardpass.explain(model).format(full=True)


@on_ranks(2)
def test_a_hit_gives_the_numbers_dump_and_report_of_a_miss():
    with own_cache() as (folder, traces):
        missed = train_varied()
        assert traces() == 1 and missed[0]
        if rank() == 1:
            entries(folder)[0].unlink()
        assert train_varied() == missed
        assert traces() == rank()


class Apply(nn.Module):
    def __init__(self, function, name):
        super().__init__()
        self.function, self.name = function, name
        self.add_module(name, nn.Linear(3, 3))

    def forward(self, x, y):
        return self.function(getattr(self, self.name)(x)) + y


def call(function=torch.relu, x=None, y=None, name="a", change=None, context=nullcontext):
    model = Apply(function, name)
    if change:
        change(model)
    x = torch.ones(2, 3) if x is None else x
    y = torch.ones(2, 3) if y is None else y
    model = shardpass.shard_compile(model)
    with context():
        return model(x, y)


@contextmanager
def switched(setter, value, original):
    setter(value)
    try:
        yield
    finally:
        setter(original)


def checkpointed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


@on_ranks(2)
def test_all_that_a_trace_depends_on_is_in_the_key():
    shared = torch.ones(2, 3)
    contexts = [
        torch.no_grad,
        partial(torch.autocast, "cpu"),
        partial(torch.autocast, "cpu", torch.float16),
        partial(sdpa_kernel, SDPBackend.MATH),
        partial(switched, torch.use_deterministic_algorithms, True, False),
        partial(switched, torch.set_default_dtype, torch.float64, torch.float32),
        partial(switched, torch._C._set_mkldnn_enabled, False, True),
        partial(mock.patch.dict, os.environ, TORCH_LINEAR_FLATTEN_3D="0"),
        partial(mock.patch.object, torch.version, "git_version", "other"),
        partial(mock.patch.object, trace_key, "_SOURCE_DIGEST", "other"),
    ]
    variants = [
        {},
        {"function": torch.tanh},
        {"function": lambda x: x * 1},
        {"function": lambda x: x * 1.0},
        {"function": checkpointed(torch.relu)},
        {"function": checkpointed(torch.tanh)},
        {"name": "b"},
        {"x": torch.ones(1, 3)},
        {"x": torch.ones(3, 2).t()},
        {"x": torch.ones(3, 3)[1:]},
        {"x": torch.ones(2, 3, requires_grad=True)},
        {"y": torch.ones(2, 3, dtype=torch.int32)},
        {"x": shared, "y": shared.detach()},
        {"change": lambda model: model.a.bias.requires_grad_(False)},
        *({"context": context} for context in contexts),
    ]
    with own_cache() as (folder, traces):
        for count, variant in enumerate(variants, 1):
            call(**variant)
            assert traces() == 1 and len(entries(folder)) == count, variant
        call()
        assert traces() == 0


class Product(nn.Linear):
    def forward(self, x):
        return super().forward(x).prod(0).sum()  # backward has a case of its own for two rows


@on_ranks(2)
def test_a_hit_restores_the_guards_that_only_backward_needs():
    def loss(each, step):
        x = data((6, 5, 2)[step], WIDTH, step=step)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return each(x)

    with own_cache() as (_, traces):
        for expected in (2, 0):
            torch.manual_seed(0)
            model, reference = pair(Product(WIDTH, 3), fullgraph=True)
            assert_trains_alike(model, reference, loss)
            assert traces() == expected and model._shardpass.compiler.captures == 2


@torch.compiler.allow_in_graph
def opaque(x):
    return x.sin()


@torch.library.custom_op("trace_cache_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda ctx, grad: 2 * grad)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@contextmanager
def own_autograd_kernel():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("relu", lambda x: x.clamp(min=0), "AutogradCPU")
        yield


@on_ranks(2)
def test_what_the_key_cannot_describe_is_not_kept():
    variants = [
        {"function": opaque},
        {"function": checkpointed(opaque)},
        {"function": doubled},
        {"function": lambda x: Reversed.apply(x)},
        {"function": F.relu, "context": partial(mock.patch.object, torch, "relu", opaque)},
        {"context": own_autograd_kernel},
        {"context": partial(torch.compiler.config.patch, force_disable_caches=True)},
    ]
    with own_cache() as (folder, traces):
        for variant in variants:
            call(**variant)
            assert traces() == 1 and not entries(folder), variant


@on_ranks(2)
def test_a_cache_that_cannot_be_trusted_or_used_is_a_miss():
    def train():
        torch.manual_seed(0)
        model, reference = pair(nn.Linear(WIDTH, 2), fullgraph=True)
        assert_trains_alike(model, reference, square_loss, steps=1)

    with own_cache() as (folder, traces):
        call()
        (other,) = entries(folder)
        foreign = other.read_bytes()
        other.unlink()
        train()
        (entry,) = entries(folder)
        whole = entry.read_bytes()
        text = gzip.decompress(whole)
        assert traces() == 2
        for content in (
            whole[:-20],
            gzip.compress(text, compresslevel=0).replace(b"aten.addmm", b"aten.addmv"),
            gzip.compress(text.replace(b"aten.addmm.default", b"load_library")),
            foreign,
        ):
            entry.write_bytes(content)
            train()
            assert traces() == 1 and gzip.decompress(entry.read_bytes()) == text
        for path in (entry, entry.parent):
            path.chmod(0o777)
            train()
            assert traces() == 1
        entry.parent.chmod(0o700)
        entry.unlink()
        entry.mkdir()
        train()
        assert traces() == 1 and entries(folder) == [entry]
        shutil.rmtree(entry.parent)
        entry.parent.touch()
        train()
