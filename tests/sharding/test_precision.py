"""Mixed precision and offload. The reference computes on a cast copy of its fp32 weights.

Each rank then runs the same kernels on the same bits as its reference, and a sum of two terms has
no order. On two ranks the results are therefore equal, with no tolerance.
"""

import copy
import inspect
from dataclasses import dataclass

import pytest
import torch
from meshes import hybrid_mesh
from ranks import DEVICE, on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_same_weights,
    assert_trains_alike,
    averaged,
    both_modes,
    capture,
    data,
    link_of,
    pair,
    rank,
    square_loss,
    whole,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import shardpass

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)


class EagerBlock(Block):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


class CheckpointedBlock(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def reference_backward(master, step, dtype=torch.bfloat16, reduce_dtype=torch.float32):
    """Add one microbatch's averaged gradients to the fp32 `master`."""
    cast = copy.deepcopy(master).to(dtype)
    cast.zero_grad()
    cast(data(4, WIDTH, step=step).to(dtype)).float().square().mean().backward()
    for param, used in zip(master.parameters(), cast.parameters(), strict=True):
        if used.grad is not None:
            grad = averaged(used.grad.to(reduce_dtype), used).to(param.dtype)
            param.grad = grad if param.grad is None else param.grad + grad


def assert_equal_parameters(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert ours.dtype == torch.float32
        assert torch.equal(whole(ours).cpu(), whole(theirs).cpu())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.0625)


@pytest.mark.parametrize("reduce_dtype", [torch.float32, None])
@on_ranks(2)
def test_bf16_equals_one_process_and_fsdp2_over_20_steps(reduce_dtype):
    precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype, torch.float32)
    model, master = pair(Stack(2), policy=["blocks.*", "blocks.0.up"], mixed_precision=precision)
    peer = copy.deepcopy(master)
    theirs = torch.bfloat16, reduce_dtype or torch.bfloat16  # its default changed in torch 2.15
    for inner in (peer.blocks[0].up, *peer.blocks):
        fully_shard(inner, mp_policy=MixedPrecisionPolicy(*theirs))
    fully_shard(peer, mp_policy=MixedPrecisionPolicy(*theirs, torch.float32))
    for step in range(20):
        square_loss(model, step).backward()
        square_loss(peer, step).backward()
        reference_backward(master, step, reduce_dtype=reduce_dtype or torch.bfloat16)
        for each in (model, master, peer):
            sgd(each).step()
            each.zero_grad()
    assert_equal_parameters(model, master)
    assert_equal_parameters(model, peer)
    report = shardpass.explain(model)
    assert report.eager_regions == []
    assert "cast_to = torch.bfloat16" in report.graphs[0].code
    assert "[2 weights, cast to bfloat16]" in str(report)


@pytest.mark.parametrize("block", [EagerBlock, BreakingBlock, CheckpointedBlock])
@on_ranks(2)
def test_bf16_with_accumulation_frozen_weights_and_offload(block):
    plain = Stack(2, block=block)
    plain.blocks[0].up.requires_grad_(False)
    model, master = pair(plain, policy=Block, mixed_precision=BF16, offload=True)
    with model.no_sync():
        square_loss(model, 0).backward()
    square_loss(model, 1).backward()
    for step in range(2):
        reference_backward(master, step)
    for each in (model, master):
        sgd(each).step()
    assert_equal_parameters(model, master)


@on_ranks(4)
def test_bf16_on_a_hybrid_mesh():
    model, master = pair(Stack(1), mesh=hybrid_mesh(), mixed_precision=BF16, offload=True)
    with model.no_sync():
        square_loss(model, 0).backward()
    square_loss(model, 1).backward()
    for step in range(2):
        reference_backward(master, step)
    # Eight fp32 terms in another order: float32's default tolerance, 1/3000 of a bf16 step.
    for ours, theirs in zip(model.parameters(), master.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@on_ranks(2)
def test_half_the_bytes_are_gathered():
    moved = []
    for precision in (None, BF16):
        model = shardpass.shard_compile(EagerBlock(8), mixed_precision=precision)
        before = link_of(model).bytes_gathered
        model(data(4, 8))
        moved.append(link_of(model).bytes_gathered - before)
    assert moved[0] == 2 * moved[1] == sum(p.numel() for p in model.parameters()) * 4 // 2


@on_ranks(2)
def test_microbatches_of_bf16_shards_are_summed_in_the_reduce_dtype():
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    model = shardpass.shard_compile(nn.Linear(1, 2).bfloat16(), mixed_precision=precision)
    with model.no_sync():
        for value in (256.0, 1.0, 1.0, 1.0):  # in bf16, 256 + 1 is 256
            model(torch.tensor([value]).bfloat16()).sum().backward()
    model(torch.ones(1).bfloat16()).sum().backward()
    assert whole(model.weight.grad).tolist() == [[260.0], [260.0]]


@on_ranks(2)
def test_gathered_has_the_stored_values_and_no_casts():
    model, reference = pair(Block(), mixed_precision=BF16)
    twin = copy.deepcopy(model)
    with shardpass.gathered(model, writeback=True), torch.no_grad():
        assert torch.equal(model(data(4, WIDTH)), reference(data(4, WIDTH)))
        for each in (model, reference):
            each.up.weight.add_(1e-5)
    assert_equal_parameters(model, reference)
    assert twin(data(4, WIDTH)).dtype == torch.float32
    assert list(inspect.signature(model.forward).parameters) == ["x"]


@pytest.mark.parametrize("is_explicit", [False, True])
@on_ranks(2)
def test_batch_norm_stays_in_fp32_unless_a_policy_chooses(is_explicit):
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

    def policy(module):
        return is_explicit and isinstance(module, nn.BatchNorm1d) and {"mixed_precision": precision}

    plain = nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model, reference = pair(plain, policy=policy, mixed_precision=precision)
    for index in (0, 1, 2) if is_explicit else (0, 2):
        reference[index].bfloat16()
    outputs = model(data(4, WIDTH)), reference(data(4, WIDTH).bfloat16())
    for output in outputs:
        output[0].sum().backward()

    assert torch.equal(*outputs)
    assert model[1].running_mean.dtype == torch.float32
    assert torch.equal(model[1].running_var, reference[1].running_var.float())
    expected = averaged(reference[1].weight.grad.float(), None)
    assert torch.equal(whole(model[1].weight.grad), expected)
    report = shardpass.explain(model)
    (unit,) = (unit for unit in report.units if unit.name == "1")
    assert unit.options["mixed_precision"] == (precision if is_explicit else None)
    assert ("BatchNorm stays in fp32" in str(report)) != is_explicit
    assert report.eager_regions == []


@dataclass
class Extras:
    shift: torch.Tensor


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * self.weight


class Collector(nn.Module):
    """Records the dtypes that its layers return."""

    def __init__(self):
        super().__init__()
        self.first, self.wide = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = Scale()

    def forward(self, batch, extras, dtypes):
        hidden = self.first(batch["x"][0] + extras.shift)
        batch["seen"] = True
        results = hidden, self.wide(hidden), self.scale(hidden.float())
        dtypes += [result.dtype for result in results]
        return {"results": results}


@on_ranks(2)
def test_casts_are_at_the_root_and_explicit_units_and_keep_containers():
    def policy(name, module):
        wide = MixedPrecisionPolicy(torch.float32, output_dtype=torch.float16)
        return {"wide": {"mixed_precision": wide}, "scale": True}.get(name)

    model = shardpass.shard_compile(
        Collector(), policy=policy, mixed_precision=BF16, fullgraph=True
    )
    x, shift = (data(4, WIDTH), 3), data(WIDTH)
    batch, extras, dtypes = {"x": x}, Extras(shift), []
    output = model(batch, extras, dtypes=dtypes)
    assert dtypes == [torch.bfloat16, torch.float16, torch.float32]
    assert {result.dtype for result in output["results"]} == {torch.float32}
    assert batch["seen"] and batch["x"] is x and extras.shift is shift


class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x.float())


@pytest.mark.parametrize(("mode", "is_ignored"), [("graph", False), ("eager", True)])
@on_ranks(2)
def test_an_fp32_module_between_bf16_units_equals_fsdp2(mode, is_ignored):
    bf16, fp32 = (MixedPrecisionPolicy(dtype, dtype) for dtype in (torch.bfloat16, torch.float32))
    model = nn.Sequential(Block(), Widening(WIDTH, WIDTH), Block())
    peer = copy.deepcopy(model)
    if is_ignored:
        shardpass.shard_compile(model, policy=Block, mixed_precision=bf16, ignore=model[1])
    else:
        policy = [Block, lambda name, _: name == "1" and {"mixed_precision": fp32}]
        shardpass.shard_compile(model, policy=policy, mixed_precision=bf16, fullgraph=True)
        fully_shard(peer[1], mp_policy=fp32)
    for module in (peer[0], peer[2]):
        fully_shard(module, mp_policy=bf16)
    fully_shard(peer, mp_policy=bf16, ignored_params=set(peer[1].parameters()))
    for each in (model, peer):
        with capture(mode):
            square_loss(each, 0).backward()
        sgd(each).step()
    assert_equal_parameters(model, peer)


@both_modes
@on_ranks(2)
def test_a_child_that_is_called_directly_casts_its_inputs(mode):
    model, master = pair(Stack(1), policy=Block, mixed_precision=BF16)
    x, reference = data(4, WIDTH), master.bfloat16()
    with capture(mode):
        assert torch.equal(model.head(x), reference.head(x.bfloat16()))
        checkpoint(model.blocks[0], x, use_reentrant=False).sum().backward()
    reference.blocks[0](x.bfloat16()).sum().backward()
    expected = averaged(reference.blocks[0].up.weight.grad.float(), None)
    assert torch.equal(whole(model.blocks[0].up.weight.grad), expected)


@pytest.mark.parametrize("block", [Block, EagerBlock])
@on_ranks(2)
def test_autocast(block):
    def run(model, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(data(4, WIDTH, step=step)).float().square().mean()

    assert_trains_alike(*pair(Stack(1, block=block), policy=Block), run, steps=2)


@pytest.mark.parametrize("starts_with_scalar", [False, True])
@on_ranks(2)
def test_one_ranks_overflow_skips_the_step_on_all(starts_with_scalar):
    precision = MixedPrecisionPolicy(torch.float16, output_dtype=torch.float32)
    plain = nn.Sequential(nn.Linear(WIDTH, 2))
    if starts_with_scalar:  # which every rank has whole
        plain.offset = nn.Parameter(torch.zeros(()))
    model, reference = pair(plain, mixed_precision=precision)
    optimizer, scaler = sgd(model), torch.amp.GradScaler(DEVICE, init_scale=1024.0)
    for overflows in (True, False):
        # Only the first row overflows, and rank 0 owns that.
        weights = torch.tensor([1e3 if overflows and rank() == 1 else 1.0, 1.0])
        scaler.scale((model(data(4, WIDTH)) * weights).mean()).backward()
        if starts_with_scalar:
            model.offset.grad = torch.zeros_like(model.offset)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 512.0
        assert torch.equal(whole(model[0].weight)[1], reference[0].weight[1]) == overflows


@on_ranks(2)
def test_offload_copies_are_prefetched_with_their_gathers():
    def policy(name, module):
        return isinstance(module, Block) and {"offload": name == "blocks.1", "prefetch": 1}

    model, reference = pair(Stack(2), policy=policy)
    assert_trains_alike(model, reference, square_loss, steps=2)
    forward, backward = shardpass.explain(model).graphs
    (fetch,) = (node for node in forward.graph.nodes if node.kwargs.get("from_host"))
    assert (fetch.prev.name, fetch.name) == ("wait_blocks_0", "all_gather_blocks_1")
    stores = [node.name for node in backward.graph.nodes if node.kwargs.get("to_host")]
    assert stores == ["reduce_scatter_blocks_1"]


@on_ranks(2)
def test_unsupported_dtypes_are_refused_by_name():
    model = Block()
    reference = copy.deepcopy(model)
    for precision in (
        MixedPrecisionPolicy(torch.float8_e4m3fn),
        MixedPrecisionPolicy(None, torch.int8),
    ):
        with pytest.raises(shardpass.ShardpassError, match=r"parameter 'up\.weight'"):
            shardpass.shard_compile(model, mixed_precision=precision)
    assert "forward" not in vars(model)
    assert_same_weights(model, reference)
    with pytest.raises(shardpass.ShardpassError, match=r"'up\.weight' is torch\.float8"):
        shardpass.shard_compile(model.to(torch.float8_e4m3fn))


@on_ranks(1)
def test_the_casts_leave_no_trace_in_the_names_of_modules():
    model = shardpass.shard_compile(Stack(depth=1), mixed_precision=BF16)
    forward, _ = shardpass.explain(model, args=(data(2, WIDTH),)).graphs
    names = {
        n.meta["module"]
        for call in forward.graph.find_nodes(op="call_module")
        for n in call.meta["stop"].region.nodes
    }
    assert names - {""} == {"blocks.0", "blocks.0.up", "blocks.0.down", "head"}


@on_ranks(2)
def test_a_dtype_for_each_parameter_is_refused():
    precision = copy.copy(BF16)
    vars(precision)["param_dtype_override_fn"] = lambda param: None  # a field of newer releases
    with pytest.raises(shardpass.ShardpassError, match="sets param_dtype_override_fn"):
        shardpass.shard_compile(Stack(1), mixed_precision=precision)
