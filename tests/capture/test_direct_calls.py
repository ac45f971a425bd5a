"""Regions call methods of tensors where those reach the same operator."""

import gc
import weakref

import pytest
import torch
from ranks import on_ranks
from reference import WIDTH, Stack, data, square_loss
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import shardpass
from shardpass.capture.direct_calls import METHODS, only_computes, with_direct_calls


def every_method(x):
    y = (x.t().mm(x) - 1).rsqrt().neg().tanh().clone().addmm(x, x, beta=2, alpha=3) / 2
    y = y.unsqueeze(0).expand(2, -1, -1).permute(0, 2, 1).transpose(1, 2)
    y = y.bmm(y).pow(2).add(x, alpha=2) * x
    return (y.sum([0], keepdim=True).squeeze(0).mean([1], dtype=torch.float64)[0].view([]),)


def targets(module):
    return [(node.target, str(node.args), node.kwargs) for node in module.graph.nodes]


def test_the_dispatcher_sees_the_same_operators():
    x = torch.rand(3, 3) + 1
    module = make_fx(every_method)(x)
    assert {node.target for node in module.graph.nodes} >= METHODS
    direct = with_direct_calls(module)
    assert targets(make_fx(lambda x: direct([x]))(x)) == targets(module)


def test_a_target_that_a_pass_has_made_dies_with_its_graph():
    def in_tiles():
        return 3

    graph, alive = fx.Graph(), weakref.ref(in_tiles)
    graph.output((graph.call_function(in_tiles),))
    assert with_direct_calls(fx.GraphModule({}, graph))([]) == (3,)
    del graph, in_tiles
    gc.collect()
    assert alive() is None


def test_a_write_to_an_input_has_to_be_tracked():
    assert only_computes(make_fx(lambda x: (x + 1).mul_(2))(torch.ones(2)).graph)
    assert not only_computes(make_fx(lambda x: x[0].mul_(2))(torch.ones(2)).graph)


@on_ranks(2)
def test_a_write_to_an_input_whose_view_was_saved_is_noticed():
    x = data(2, 3, WIDTH)
    loss = shardpass.shard_compile(nn.Linear(WIDTH, 2))(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@on_ranks(2)
def test_each_step_finds_its_weights_at_the_same_addresses():
    model, steps = shardpass.shard_compile(Stack(5)), []
    run_region = model._shardpass.runner.run_region

    def noting(call, region, arguments):
        given = zip(region.inputs, arguments, strict=True)
        steps[-1] += [value.data_ptr() for node, value in given if "weight" in node.meta]
        return run_region(call, region, arguments)

    model._shardpass.runner.run_region = noting
    for step in range(6):
        steps.append([])
        square_loss(model, step).backward()
    assert steps[3] and steps[3] == steps[4] == steps[5]
