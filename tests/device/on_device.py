"""Train on the simulated device beside an unsharded copy. Any race fails the test by itself."""

import copy
from contextlib import nullcontext

import pytest
import torch
from architectures import VOCABULARY
from reference import (
    assert_close,
    assert_no_buffer_is_held,
    assert_same_gradients,
    assert_same_weights,
    average_gradients,
    data,
    rank,
    tokens,
)
from simulated_device import device, watch

import shardpass


def pair(model, **options):
    """The model sharded from the host, and an unsharded copy on the device."""
    reference = copy.deepcopy(model).to("sim")
    return shardpass.shard_compile(model, **options), reference


def rows(*shape):
    return lambda step: {"x": data(*shape, step=step).to("sim")}


def text(*lengths, padding=0):
    def batch(step):
        ids = tokens(VOCABULARY, 2, lengths[step % len(lengths)], step=step)
        inputs = {"input_ids": ids, "labels": ids}
        if padding:
            inputs["attention_mask"] = torch.ones_like(ids)
            inputs["attention_mask"][rank(), -padding:] = 0
        return {name: value.to("sim") for name, value in inputs.items()}

    return batch


def loss_of(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def train(model, reference, batch, steps=3, context=nullcontext):
    """Asserts the same numbers. Returns where the last step made the host wait, in shardpass."""
    models = model, reference
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in models]
    for step in range(steps):
        inputs, losses = batch(step), []
        for each in reversed(models):
            torch.manual_seed(100 * step + rank())
            with watch(device.synchronizations) as waits:
                with context():
                    losses.append(loss_of(each, inputs))
                losses[-1].backward()
        assert_close(losses[1], losses[0], f"loss at step {step}")
        average_gradients(reference)
        assert_same_gradients(model, reference)
        with watch(device.synchronizations) as later:
            for each, optimizer in zip(models, optimizers, strict=True):
                torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    assert_same_weights(model, reference)
    assert_no_buffer_is_held(model)
    assert shardpass.explain(model).ran_as_planned
    return waits + later


def smallest_budget(build, batch, **options):
    model = shardpass.shard_compile(build(), memory_budget=1, **options)
    with pytest.raises(shardpass.ShardpassError, match="too small") as refusal:
        for step in range(2):
            loss_of(model, batch(step)).backward()
    return refusal.value.smallest
