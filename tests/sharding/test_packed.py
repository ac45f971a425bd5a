"""float8 through torchao, and other tensor subclasses with FSDP2's all-gather protocol."""

import copy

import pytest
import torch
from meshes import hybrid_mesh
from ranks import on_ranks
from reference import (
    Block,
    Stack,
    assert_same_gradients,
    assert_trains_alike,
    average_gradients,
    averaged,
    bytes_moved,
    capture,
    data,
    link_of,
    rank,
    whole,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import shardpass

WIDTH = 16


class EagerBlock(Block):
    @torch.compiler.disable
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def float8(model, packed):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=packed)
    return convert_to_float8_training(
        copy.deepcopy(model), config=config, module_filter_fn=lambda _, name: name != "head"
    )


def loss(model, step):
    return model(data(8, WIDTH, step=step)).square().mean()


@pytest.mark.parametrize("packed", [False, True])
@on_ranks(2)
def test_float8_matches_one_process_and_fsdp2_over_20_steps(packed):
    """A scale may differ in its last bit, so float32's default tolerance holds.

    One step of float8 is 6%, and so is the error from scaling by one shard's largest value.
    """
    plain = Stack(1, WIDTH)
    model, peer = float8(plain, packed), float8(plain, packed)
    shardpass.shard_compile(model, policy=["blocks.*", "blocks.0.up"], fullgraph=True)
    for module in (peer.blocks[0].up, peer.blocks[0], peer):
        fully_shard(module)
    reference = float8(plain, packed=False)
    assert_trains_alike(model, reference, loss, steps=20)
    assert ("packed by" in str(shardpass.explain(model))) == packed
    gathered, _ = bytes_moved(model, lambda: loss(model, 0).backward())
    assert shardpass.explain(model).timeline.bytes_moved["all_gather"] == gathered

    optimizer = torch.optim.SGD(peer.parameters(), lr=0.05, momentum=0.9)
    for step in range(20):
        loss(peer, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
        torch.testing.assert_close(whole(ours), whole(theirs))


@on_ranks(2)
def test_float8_weights_travel_as_one_byte_with_one_message_for_the_scales():
    plain = nn.Sequential(EagerBlock(WIDTH))
    plain[0].up.bias = plain[0].down.bias = None
    model = shardpass.shard_compile(float8(plain, packed=True), policy=Block)
    link, calls = link_of(model), []
    before, all_gather = link.bytes_gathered, link.transport.all_gather
    link.transport.all_gather = lambda tables: calls.append(tables) or all_gather(tables)
    try:
        model(data(8, WIDTH))
    finally:
        del link.transport.all_gather
    assert [[table.dtype for table in tables] for tables in calls if tables] == [
        [torch.float32],
        [torch.float8_e4m3fn] * 2,
    ]
    assert link.bytes_gathered - before == sum(p.numel() for p in model.parameters()) // 2 + 2 * 4


@pytest.mark.slow
@on_ranks(4)
def test_float8_with_bf16_hybrid_accumulation_checkpointing_and_frozen_weights():
    plain = Stack(2, WIDTH - 1, EagerBlock)  # uneven shards
    plain.blocks[0].down.requires_grad_(False)
    model = float8(plain, packed=True)
    model.blocks[0].down.requires_grad_(False)
    reference = float8(plain, packed=False).bfloat16()
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    shardpass.shard_compile(model, mesh=hybrid_mesh(), policy=Block, mixed_precision=precision)
    x = data(8, WIDTH - 1)
    with model.no_sync():
        model(x).square().mean().backward()
    model(x).square().mean().backward()
    reference(x.bfloat16()).square().mean().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            torch.testing.assert_close(whole(ours.grad), 2 * averaged(theirs.grad.float(), None))


@on_ranks(2)
def test_float8_shards_start_from_the_first_rank_and_gather_exactly():
    reference = Block(WIDTH)
    model = float8(reference, packed=True)
    with torch.no_grad():
        model.up.weight.add_(rank())
    shardpass.shard_compile(model)
    with shardpass.gathered(model, writeback=True), torch.no_grad():
        assert torch.equal(model.up.weight, reference.up.weight)
        model.up.weight.mul_(2)
    assert torch.equal(whole(model.up.weight), 2 * reference.up.weight)
    assert hasattr(model.up.weight.to_local(), "fsdp_pre_all_gather")
    assert "_tensor" not in vars(model.up.weight)


class Halves(torch.Tensor):
    """Travels as its positive and its negative part."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        kind = {"dtype": values.dtype, "device": values.device}
        wrapper = cls._make_wrapper_subclass(cls, values.shape, values.stride(), **kind)
        wrapper.values_ = values
        return wrapper

    def __tensor_flatten__(self):
        return ["values_"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.values_, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))

    def fsdp_pre_all_gather(self, mesh):
        assert mesh.size() == 2
        return (self.values_.clamp(min=0), self.values_.clamp(max=0).double()), "metadata"

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        assert metadata == "metadata"
        return (outputs[0] + outputs[1]).to(param_dtype), ()


class HalvesWithContext(Halves):
    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert outer_size == (module.out_features, module.in_features)
        assert outer_stride == (module.in_features, 1) and mp_policy.param_dtype is None
        return super().fsdp_pre_all_gather(mesh)


class Unknown(torch.Tensor):
    pass


@on_ranks(2)
def test_other_subclasses_in_both_signatures():
    reference = Block(WIDTH - 1)
    model = copy.deepcopy(reference)
    for layer, subclass in ((model.up, Halves), (model.down, HalvesWithContext)):
        layer.weight = nn.Parameter(subclass(layer.weight.detach()))
    shardpass.shard_compile(model, fullgraph=True)
    for each in (model, reference):
        each(data(8, WIDTH - 1)).square().mean().backward()
    average_gradients(reference)
    assert_same_gradients(model, reference)
    assert isinstance(model.up.weight._local_tensor, Halves)


@on_ranks(2)
def test_a_subclass_without_the_protocol_is_refused_by_name():
    model = Block()
    model.down.weight = nn.Parameter(model.down.weight.detach().as_subclass(Unknown))
    with pytest.raises(shardpass.ShardpassError, match=r"'down\.weight' is a Unknown.*ignore="):
        shardpass.shard_compile(model)


class Packing(nn.Parameter):
    fsdp_pre_all_gather = Halves.fsdp_pre_all_gather
    fsdp_post_all_gather = Halves.fsdp_post_all_gather


@on_ranks(2)
def test_all_gather_methods_that_shards_would_lose_are_refused():
    def with_methods(tensor):
        tensor.fsdp_pre_all_gather = tensor.fsdp_post_all_gather = lambda mesh: None
        return tensor

    model = nn.Linear(2, 2)
    for weight, message in (
        (Packing(torch.ones(2, 2)), "is a Packing.* no wrapper subclass"),
        (with_methods(nn.Parameter(torch.ones(2, 2))), "set on the instance"),
        (with_methods(nn.Parameter(Halves(torch.ones(2, 2)))), "set on the instance"),
    ):
        model.weight = weight
        with pytest.raises(shardpass.ShardpassError, match=f"'weight' .*{message}"):
            shardpass.shard_compile(model)
    model = shardpass.shard_compile(nn.Linear(2, 2))
    with_methods(model.weight._local_tensor)
    with capture("eager"), pytest.raises(shardpass.ShardpassError, match=r"shard of .* 'weight'"):
        model(data(2, 2))


@on_ranks(2)
def test_float8_with_bf16_and_offload_resumes_exactly(tmp_path):
    def build():
        model = float8(Stack(1, WIDTH, EagerBlock), packed=True)
        precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        shardpass.shard_compile(model, mixed_precision=precision, offload=True)
        return model, torch.optim.AdamW(model.parameters())

    def train(model, optimizer, step):
        with torch.compiler.set_stance("force_eager"):
            loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = build(), build()
    train(*first, step=0)
    shardpass.save(tmp_path / "checkpoint", *first)
    shardpass.load(tmp_path / "checkpoint", *second)
    for each in (first, second):
        train(*each, step=1)
    states = shardpass.full_state_dict(first[0]), shardpass.full_state_dict(second[0])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert all(type(v) is torch.Tensor and v.dtype == torch.float32 for v in states[0].values())
