import copy

import pytest
import torch
from ranks import DEVICE, on_ranks
from reference import (
    Stack,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    pair,
    rank,
    square_loss,
    whole,
)

import shardpass
from shardpass import ShardpassError


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
@on_ranks(3)
def test_adamw_with_groups(kind):
    def optimizer(model):
        groups = [
            {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((1, 0.0), (2, 0.3))
        ]
        return torch.optim.AdamW(groups, **kind)

    assert_trains_alike(*pair(Stack(depth=1)), square_loss, optimizer=optimizer)


@on_ranks(3)
def test_clipping_uses_the_global_norm():
    model, reference = pair(Stack(depth=1))
    square_loss(model, 0).backward()
    square_loss(reference, 0).backward()
    average_gradients(reference)
    stock = torch.nn.utils.clip_grad_norm_
    ours = shardpass.clip_grad_norm_
    for clip, limit, order in [
        (stock, 0.5, 2),
        (ours, 0.2, 2),
        (ours, 0.3, 1),
        (ours, 1e-3, "inf"),
    ]:
        norm = clip(model.parameters(), limit, order)
        assert_close(norm, stock(reference.parameters(), limit, order))
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("is_ignored", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(is_ignored):
    model = Stack(depth=1)
    model, reference = pair(model, ignore=[model.head] * is_ignored)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE)
    scaler.scale(square_loss(model, 0)).backward()
    if rank() == 0:
        grad = model.head.weight.grad
        (grad if is_ignored else grad.to_local()).fill_(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same_weights(model, reference)


@on_ranks(2)
def test_an_optimizer_built_before_sharding_trains_the_shards():
    model = Stack(depth=1)
    reference = copy.deepcopy(model)
    optimizers = {each: torch.optim.AdamW(each.parameters()) for each in (model, reference)}
    shardpass.shard_compile(model)
    assert_trains_alike(model, reference, square_loss, optimizer=optimizers.get)


@on_ranks(2)
def test_other_stale_references_raise():
    model = Stack(depth=1)
    old = list(model.parameters())
    used = torch.optim.AdamW(old)
    square_loss(model, 0).backward()
    used.step()
    shardpass.shard_compile(model)
    for optimizer in (used, torch.optim.SGD(old, 0.1)):
        with pytest.raises(ShardpassError, match="Build the optimizer after shard_compile"):
            optimizer.step()
    with pytest.raises(ShardpassError, match="as it was before shard_compile"):
        old[0].sum().backward()
    assert whole(next(model.parameters())).shape == old[0].shape
