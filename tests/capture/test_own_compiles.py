"""Functions that the model gives to torch.compile itself."""

from unittest import mock

import pytest
import torch
from architectures import llama, text
from ranks import on_ranks, slow
from reference import (
    Block,
    Stack,
    assert_close,
    assert_trains_alike,
    operators,
    pair,
    square_loss,
)
from torch._dynamo import lookup_backend
from torch.nn.attention import flex_attention as flex

import shardpass
from shardpass.torch_patches import own_compiles

RUNS = []


def counting(name):
    def backend(module, inputs):
        compiled = lookup_backend(name)(module, inputs)
        return lambda *args: RUNS.append(1) or compiled(*args)

    return backend


def gate(hidden, bias):
    with torch.no_grad():
        bias.clamp_(-0.1, 0.1)
    return (hidden + bias).sin().tanh()


def stack(function, is_eager=False):
    class Compiling(Block):
        def forward(self, x):
            return x + self.down(function(self.up(x), self.up.bias))

    if is_eager:
        Compiling.forward = torch.compiler.disable(Compiling.forward)
    return Stack(depth=2, block=Compiling)


@pytest.mark.parametrize(
    ("backend", "is_eager"), [("aot_eager", False), slow("aot_eager", True), slow("inductor", True)]
)
@on_ranks(2)
def test_it_runs_with_its_own_backend_and_may_take_a_weight(backend, is_eager):
    model, reference = pair(stack(torch.compile(gate, backend=counting(backend)), is_eager))
    assert_trains_alike(model, reference, square_loss)
    RUNS.clear()
    square_loss(model, 0)
    assert len(RUNS) == 2


@pytest.mark.slow
@on_ranks(2)
def test_inductor_compiles_it_within_the_graph():
    compiled = torch.compile(lambda hidden, bias: (hidden + bias).sin().tanh())
    model, reference = pair(stack(compiled), policy=Block, recompute=True)
    assert_trains_alike(model, reference, square_loss)
    report = shardpass.explain(model)
    assert report.is_fully_captured
    for targets in map(operators, report.graphs):
        assert "inductor" in str(targets) and "aten.sin.default" not in targets
        assert "aten.addmm.default" in targets


def attending(attend):
    def function(hidden, bias):
        query = hidden.repeat(1, 2)[None, None, :, :16].contiguous()
        return hidden + attend(query, query, query)[0, 0, :, :11]

    return function


@pytest.mark.slow
@on_ranks(2)
def test_flex_attention_stays_compiled():
    model, reference = pair(stack(attending(torch.compile(flex.flex_attention))))
    with torch.no_grad():
        expected = square_loss(reference, 0)
        square_loss(model, 0)
        with torch.profiler.profile() as profile:
            assert_close(square_loss(model, 0), expected)
    assert not any("softmax" in event.name for event in profile.events())


@pytest.mark.slow
@on_ranks(2)
def test_flex_attention_that_counts_on_an_outer_compile_gets_a_backend():
    model, reference = pair(stack(attending(flex.flex_attention)))
    RUNS.clear()
    with torch.no_grad(), mock.patch.object(own_compiles, "_fusing", counting("aot_eager")):
        assert_close(square_loss(model, 0), square_loss(reference, 0))
    assert len(RUNS) == 2


@pytest.mark.slow
@on_ranks(2)
def test_transformers_flex_attention_stays_compiled():
    attend = torch.compile(flex.flex_attention, backend=counting("eager"))
    wrapper = "transformers.integrations.flex_attention.WrappedFlexAttention.__call__"
    with (
        mock.patch.object(
            flex, "_validate_device", lambda *_: None
        ),  # the CPU refuses its backward
        mock.patch(wrapper, lambda _: attend),
    ):
        model, reference = pair(llama(attn_implementation="flex_attention", num_hidden_layers=1))
        assert_trains_alike(model, reference, lambda m, step: m(**text(step)).loss, steps=1)
        RUNS.clear()
        model(**text(0))
    assert len(RUNS) == 1
