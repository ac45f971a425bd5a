"""PyTorch's elementwise optimizers step on plain local shards, and nobody can tell."""

import pytest
import torch
from ranks import on_ranks
from reference import (
    Stack,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    capture,
    pair,
    square_loss,
)
from torch.distributed.tensor import DTensor

from shardpass.torch_patches.local_steps import ELEMENTWISE, local_twin


@pytest.mark.parametrize("name", sorted(kind.__name__ for kind in ELEMENTWISE))
@on_ranks(3)
def test_each_trains_alike_and_keeps_sharded_state(name):
    model = Stack(depth=1)
    model, reference = pair(model, ignore=[model.blocks[0].up.bias.requires_grad_(False)])
    optimizers = {m: getattr(torch.optim, name)(m.parameters()) for m in (model, reference)}
    with capture("eager"):
        assert_trains_alike(model, reference, square_loss, optimizer=optimizers.get)
        square_loss(model, 0).backward()
    assert local_twin(optimizers[model]) is not optimizers[model]
    ours, theirs = (optimizer.state_dict() for optimizer in optimizers.values())
    assert ours["param_groups"] == theirs["param_groups"]
    for number, state in theirs["state"].items():
        for key, value in state.items():
            is_sharded = value.ndim > 0 and isinstance(list(model.parameters())[number], DTensor)
            assert isinstance(ours["state"][number][key], DTensor) == is_sharded
            assert_close(ours["state"][number][key], value)


@on_ranks(2)
def test_closures_hooks_and_schedulers():
    model, reference = pair(Stack(depth=1))
    for each in (model, reference):
        optimizer, seen = torch.optim.AdamW(each.parameters(), 0.1), []
        optimizer.register_step_post_hook(lambda stepped, *_, seen=seen: seen.append(stepped))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def closure(each=each):
            each.zero_grad()
            (loss := square_loss(each, 0)).backward()
            if each is reference:
                average_gradients(reference)
            return loss

        for _ in range(3):
            assert optimizer.step(closure).ndim == 0
            scheduler.step()
        assert seen == [optimizer] * 3
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_step_between_forward_and_backward_is_noticed():
    model, _ = pair(Stack(depth=1))
    optimizer = torch.optim.SGD(model.parameters())
    square_loss(model, 0).backward()
    loss = square_loss(model, 1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@on_ranks(2)
def test_a_step_leaves_the_gradients_as_the_unsharded_one_does():
    model, reference = pair(Stack(depth=1))
    settings = [(torch.optim.SGD, {"momentum": 0.9, "nesterov": True})]
    for kind in sorted(ELEMENTWISE, key=lambda kind: kind.__name__):
        settings += [(kind, {}), (kind, {"maximize": True})]
        if kind is not torch.optim.Rprop:
            settings.append((kind, {"weight_decay": 0.1}))
    for kind, options in settings:
        for each in (model, reference):
            optimizer = kind(each.parameters(), **options)
            for _ in range(2):
                for param in each.parameters():
                    param.grad = torch.ones_like(param)
                optimizer.step()
        assert_same_gradients(model, reference)
