"""Optimizers from other libraries, against an unsharded run that never stops."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import dp_tp_mesh, hybrid_mesh
from ranks import on_ranks, pool, slow
from reference import rank, seeded, whole
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardpass
from shardpass import ShardpassError
from shardpass.checkpoint.optimizers import with_dtypes
from shardpass.integrations import splitting, states


def make(name, model):
    library, _, kind = name.partition(".")
    params = list(model.parameters())
    if library == "torchao":
        import torchao.optim

        return getattr(torchao.optim, kind)(params, 0.01)
    if library == "transformers":
        from transformers import Adafactor

        return Adafactor(params, 0.01, relative_step=False, beta1=0.9)
    if library == "prodigyopt":
        from prodigyopt import Prodigy

        return Prodigy(params, d0=0.01)
    if library == "schedulefree":
        import schedulefree

        return getattr(schedulefree, kind)(params, 0.01)
    if library == "torch":
        return getattr(torch.optim, kind)(params)
    import pytorch_optimizer

    if kind == "Lookahead":
        return pytorch_optimizer.Lookahead(torch.optim.AdamW(params), k=3)
    more = {"SOAP": {"eps": 1e-3}, "Ranger21": {"num_iterations": 9}}.get(kind, {})
    return getattr(pytorch_optimizer, kind)(params, **more)


def build(name, dtype):
    """For torchao: small shards, blocks across shards, a rank without rows, and plain state."""
    torch.manual_seed(0)
    shapes = [(256, 24), (64, 65 * 4), (2048, 2), (5, 7)] if "torchao" in name else [(5, 5), (2, 2)]
    return nn.Sequential(*(nn.Linear(*shape) for shape in shapes)).to(dtype)


def steps(model, optimizer, numbers):
    """With given gradients. torchao's step runs uncompiled, which saves a minute."""
    getattr(optimizer, "train", lambda: None)()
    for number in numbers:
        for at, param in enumerate(model.parameters()):
            noise = torch.randn(param.shape, generator=seeded(100 * number + at))
            param.grad = (1 + noise).to(param.dtype)
        with mock.patch("torch.compile", lambda function, **_: function):
            optimizer.step()
    getattr(optimizer, "eval", lambda: None)()


def assert_alike(name, model, reference):
    exact = {"atol": 0, "rtol": 0} if name.startswith(("torchao", "transformers")) else {}
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours), theirs, **exact)


def start(name, dtype, folder):
    model = shardpass.shard_compile(build(name, dtype))
    steps(model, optimizer := make(name, model), (0, 1))
    shardpass.save(folder / "own", model, optimizer)
    state = {"optimizer": with_dtypes(optimizer, optimizer.state_dict())}
    states.save_state(folder / "framework", model, state, None, dict(model.named_parameters()))


def resume(name, dtype, folder):
    reference = build(name, dtype)
    optimizer = make(name, reference)
    steps(reference, optimizer, (0, 1))
    steps(reference, optimizer, (2, 3))
    for way in ("own", "framework"):
        model = shardpass.shard_compile(build(name, dtype))
        optimizer = make(name, model)
        shardpass.load(folder / "own", model, optimizer if way == "own" else None)
        if way == "framework":
            saved = states.load_state(folder / way, model, dict(model.named_parameters()))
            splitting.load_optimizer(optimizer, saved["optimizer"])
        steps(model, optimizer, (2, 3))
        assert_alike(name, model, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("prodigyopt.Prodigy", torch.float64),
        ("pytorch_optimizer.SOAP", torch.float64),
        ("pytorch_optimizer.Lookahead", torch.float64),
        ("torchao.AdamW8bit", torch.bfloat16),
        ("transformers.Adafactor", torch.bfloat16),
        slow("torch.NAdam", torch.bfloat16),
        slow("schedulefree.AdamWScheduleFree", torch.float64),
        *(slow(f"torchao.{kind}", torch.float32) for kind in ("Adam8bit", "AdamW4bit", "AdamFp8")),
        *(
            slow(f"pytorch_optimizer.{kind}", torch.float64)
            for kind in ("Lamb", "MADGRAD", "DAdaptAdam", "CAME", "Ranger21", "AggMo")
        ),
    ],
    ids=str,
)
def test_a_run_resumes_on_other_ranks(name, dtype, tmp_path):
    pool(3).run(start, name=name, dtype=dtype, folder=tmp_path)
    pool(2).run(resume, name=name, dtype=dtype, folder=tmp_path)


@on_ranks(2)
def test_state_follows_the_weights_into_another_dtype(tmp_path):
    start("torch.AdamW", torch.float32, tmp_path)
    model = shardpass.shard_compile(build("torch.AdamW", torch.bfloat16))
    shardpass.load(tmp_path / "own", model, optimizer := make("torch.AdamW", model))
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.bfloat16


@on_ranks(2)
def test_torchao_keeps_8_bit_shards_also_after_reading_an_unsharded_run(tmp_path):
    name = "torchao.AdamW8bit"
    reference = build(name, torch.bfloat16)
    steps(reference, theirs := make(name, reference), (0, 1))
    model = shardpass.shard_compile(copy.deepcopy(reference))
    torch.save(theirs.state_dict(), file := tmp_path / f"{rank()}.pt")
    splitting.load_optimizer(ours := make(name, model), torch.load(file))
    steps(reference, theirs, (2, 3))
    steps(model, ours, (2, 3))
    assert_alike(name, model, reference)
    assert ours.state[model[0].weight]["exp_avg"].to_local().codes.shape == (12, 256)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["columns", "tensor parallel"])
@on_ranks(4)
def test_torchao_on_other_layouts(layout):
    name = "torchao.AdamW8bit"
    model = nn.Sequential(nn.Linear(1024, 8), nn.Linear(1024, 8), nn.Linear(256, 32))
    reference, options = copy.deepcopy(model), {}
    if layout == "columns":
        options["shard_placement_fn"] = lambda param: Shard(param.ndim - 1)
    else:
        mesh = dp_tp_mesh()
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan)
        options["mesh"] = mesh["dp"]
    shardpass.shard_compile(model, **options)
    for each in (model, reference):
        steps(each, make(name, each), range(3))
    assert_alike(name, model, reference)


@on_ranks(4)
def test_stochastic_rounding_keeps_replicas_equal():
    import torchao.optim

    model = shardpass.shard_compile(nn.Linear(256, 32).bfloat16(), mesh=hybrid_mesh())
    torch.manual_seed(rank())
    steps(model, torchao.optim.AdamW8bit(model.parameters(), bf16_stochastic_round=True), (0, 1))
    weights = [None] * 4
    dist.all_gather_object(weights, whole(model.weight).detach())
    assert all(torch.equal(each, weights[0]) for each in weights)


class Projector:
    pass


@on_ranks(2)
def test_a_shard_inside_an_object_of_the_state_is_refused(tmp_path):
    model = shardpass.shard_compile(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["projector"] = projector = Projector()
    projector.basis = torch.zeros_like(model.weight)
    with (
        torch.serialization.safe_globals([Projector]),
        pytest.raises(ShardpassError, match=r"weight\.projector holds a DTensor"),
    ):
        shardpass.save(tmp_path, model, optimizer)


@on_ranks(2)
def test_zero_redundancy_is_refused_before_it_steps():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    reference = nn.Linear(4, 4)
    model = shardpass.shard_compile(copy.deepcopy(reference))
    with pytest.raises(ShardpassError, match="Use its optimizer_class directly"):
        steps(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), [0])
    assert_alike("torch", model, reference)
